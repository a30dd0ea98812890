"""The record of one turn, and how it is shown."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mwi.dialogue.cards import CARDS
from mwi.dialogue.frames import Frame

if TYPE_CHECKING:
    import pandas as pd


_SHOWN_FIELDS = 11


@dataclass(frozen=True, repr=False)
class Turn:
    """One message and its reply, with the steps between them. `talk` and `say` return it.

    If the message fits no task, `task` and all that follows from it are None.

    Attributes:
        message: What was said.
        reply: The agent's move, in words.
        router: What picked the task.
        score: How like the task's nearest example the message is.
        notes: Anything that was done otherwise than asked, and why.
        task: The task's gymnasium id.
        goal: The task's goal, or the move that the message asks for, in words.
        intended: The move that was asked for, or else the reference player's in a recorded state.
            It is None where the message describes the state.
        state: The observation that the agent was given.
        state_from: Where that came from.
        action: The agent's action, as the task takes it.
        move: The name of that action.
        value: The critic's estimate of the return to come.
        advantage: How many standard deviations `value` lies above its usual level.
        tone: The mood of the reply, which follows from `advantage`.
        paraphrase: The reply in a language model's words, if a server was given.
        kind: What the message was taken for: a situation to `"move"` in, `"play on"`,
            `"other way"`, `"why"`, `"knock out"`, `"restore"` or `"small talk"`.
        situation: The state in words.
        evidence: The numbers behind the answer to "why?", or behind a knock-out.
        understood: For each quantity that the message set, what it was set to, as in
            `{"cart position": "far to the left"}`.
        not_understood: The parts of the message that set nothing in the state.
    """

    message: str
    reply: str
    router: str
    score: float | None
    notes: tuple[str, ...] = ()
    task: str | None = None
    goal: str | None = None
    intended: str | None = None
    state: list[float] | None = None
    state_from: str | None = None
    action: int | list[float] | None = None
    move: str | None = None
    value: float | None = None
    advantage: float | None = None
    tone: str | None = None
    paraphrase: str | None = None
    kind: str = "move"
    situation: str | None = None
    evidence: dict[str, float] | None = None
    understood: dict[str, str] = field(default_factory=dict)
    not_understood: tuple[str, ...] = ()

    @property
    def frame(self) -> Frame | None:
        """The task, the move and the tone, which are all that the reply is worded from."""
        return (
            Frame(self.task, self.move, self.tone)
            if self.task and self.move and self.tone
            else None
        )

    @property
    def agrees(self) -> bool | None:
        """Whether the agent made the intended move."""
        return None if self.intended is None else self.move == self.intended

    @property
    def df(self) -> pd.DataFrame:
        """The trace, a row for each step."""
        import pandas as pd

        return pd.DataFrame(self._trace(), columns=["step", "result"])

    def _plain(self) -> dict[str, Any]:
        return {**asdict(self), "agrees": self.agrees}

    def _remarks(self) -> list[str]:
        parts = " or ".join(f'"{part}"' for part in self.not_understood)
        return (
            [*self.notes, f"Nothing in the state was set by {parts}."] if parts else [*self.notes]
        )

    def _spoken(self) -> str:
        """The reply, and under it whatever was done otherwise than asked."""
        return "\n".join([self.reply, *(f"({remark})" for remark in self._remarks())])

    def _trace(self) -> Iterator[tuple[str, str]]:
        score = "" if self.score is None else f", similarity {self.score:.2f}"
        yield "task", f"{self.task or 'none fits'} (by {self.router}{score})"
        if self.task and self.state:
            names = CARDS[self.task].fields[:_SHOWN_FIELDS]
            shown = [f"{name} {x:.3g}" for name, x in zip(names, self.state, strict=False)]
            if len(names) < len(self.state):
                shown.append(f"{len(self.state)} numbers in all")
            verdict = {None: "", True: ", as intended", False: f", and not {self.intended}"}
            yield "goal", str(self.goal)
            if self.understood:
                yield "understood", "; ".join(f"{k}: {v}" for k, v in self.understood.items())
            yield "state", f"{', '.join(shown)} ({self.state_from})"
            yield "action", f"{np.round(np.array(self.action), 3).tolist()}"
            yield "move", f"{self.move}{verdict[self.agrees]}"
            yield "value", f"{self.value:.2f}, {self.advantage:+.2f} deviations: {self.tone}"
        if self.evidence:
            yield "evidence", ", ".join(f"{key} {x:.3g}" for key, x in self.evidence.items())
        yield from (("note", note) for note in self._remarks())
        yield "reply", self.reply
        if self.paraphrase:
            yield "paraphrase", f"{self.paraphrase} (the server's words)"

    def __repr__(self) -> str:
        return "\n".join(f"{step:<11}{result}" for step, result in self._trace())

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align: left; white-space: normal">{}</td></tr>'
        rows = (row.format(step, html.escape(result)) for step, result in self._trace())
        return f"<table>{''.join(rows)}</table>"
