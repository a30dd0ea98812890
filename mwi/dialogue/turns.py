"""One turn: route the message, design a state, let the agent act, and word what it did."""

from __future__ import annotations

import html
import operator
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from mwi.dialogue import frames, routing, states
from mwi.dialogue.cards import CARDS
from mwi.dialogue.frames import Frame
from mwi.dialogue.server import MalformedError, Server
from mwi.models import agent_file
from mwi.models.catalogue import shipped_agents
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.envs import as_given

if TYPE_CHECKING:
    import pandas as pd

Speaker: TypeAlias = str | os.PathLike[str] | Policy

MAX_MESSAGE = 2000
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
        intended: The move that was asked for, or else the reference player's in this state.
        state: The observation that the agent was given.
        state_from: Where that came from.
        action: The agent's action, as the task takes it.
        move: The name of that action.
        value: The critic's estimate of the return to come.
        advantage: How many standard deviations `value` lies above its usual level.
        tone: The mood of the reply, which follows from `advantage`.
        paraphrase: The reply in a language model's words, if a server was given.
        kind: In a conversation, what the message was taken for: a situation to `"move"` in, `"play
            on"`, `"other way"`, `"why"`, `"knock out"`, `"restore"` or `"small talk"`.
        situation: In a conversation, the state in words.
        evidence: The numbers behind the answer to "why?", or behind a knock-out.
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
            yield "state", f"{', '.join(shown)} ({self.state_from})"
            yield "action", f"{np.round(np.array(self.action), 3).tolist()}"
            yield "move", f"{self.move}{verdict[self.agrees]}"
            yield "value", f"{self.value:.2f}, {self.advantage:+.2f} deviations: {self.tone}"
        if self.evidence:
            yield "evidence", ", ".join(f"{key} {x:.3g}" for key, x in self.evidence.items())
        yield from (("note", note) for note in self.notes)
        yield "reply", self.reply
        if self.paraphrase:
            yield "paraphrase", f"{self.paraphrase} (the server's words)"

    def __repr__(self) -> str:
        return "\n".join(f"{step:<11}{result}" for step, result in self._trace())

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align: left">{}</td></tr>'
        rows = (row.format(step, html.escape(result)) for step, result in self._trace())
        return f"<table>{''.join(rows)}</table>"


@torch.no_grad()
def talk(
    agent: Speaker,
    message: str,
    *,
    task: str | None = None,
    state: ArrayLike | None = None,
    seed: int = 0,
    router: str = "embedding",
    base_url: str | None = None,
    model: str = "gpt-4o-mini",
    timeout: float = 30,
) -> Turn:
    """Say something to an agent, and get its next move back in words.

    The message picks a task and a state in it. The agent acts on that state, and the reply is
    worded from its move. The agent never sees the message.

    Args:
        agent: A reservoir's name, which stands for all its shipped agents; a run's folder; or a
            loaded agent, with any edits that are in force on it.
        message: Up to 2,000 characters.
        task: The task's gymnasium id, in place of the one that the message suggests.
        state: The observation to act on, in place of a recorded one.
        seed: Of the recorded state that is drawn, and of the wording.
        router: How the task is picked: by a sentence `"embedding"`, which is downloaded once, or by
            shared `"words"`.
        base_url: The address of an OpenAI-compatible server. Its language model then picks the
            task, proposes the state and adds a paraphrase.
        model: The name of that language model.
        timeout: The seconds to wait for each of the server's answers.

    Returns:
        A `Turn`, with the `reply` and every step that led to it.

    Examples:
        >>> turn = mwi.talk("weimann2004", "keep the pole balanced", router="words")
        >>> turn.task
        'CartPole-v1'

    Guide: [talk](talk.md).
    """
    message, agents = checked(message), agents_of(agent, task)
    require_seed(seed)
    if state is not None and len(agents) > 1:
        raise ValueError("a state belongs to one task; name it with task=")
    server = None if base_url is None else Server(base_url, model, timeout)
    notes: list[str] = []
    route = routed(message, agents, task is not None or state is not None, router, server, notes)
    if route.task is None:
        reply = frames.small_talk(agents)
        return Turn(message, reply, route.by, route.score, tuple(notes), kind="small talk")
    return acted(message, agents[route.task](), route, state, seed, server, notes)


def require_seed(seed: int) -> None:
    if operator.index(seed) < 0:
        raise ValueError(f"the seed is {seed}; it must not be negative")


def routed(
    message: str,
    tasks: Collection[str],
    forced: bool,
    router: str,
    server: Server | None,
    notes: list[str],
) -> routing.Route:
    if server:
        with _noted(notes, "the message was routed locally"):
            return server.route(message, tasks, forced=forced)
    local = routing.router(router)
    notes += filter(None, [local.note])
    return local(message, tasks, forced=forced)


@torch.no_grad()
def acted(
    message: str,
    agent: Policy,
    route: routing.Route,
    state: ArrayLike | None,
    seed: int,
    server: Server | None,
    notes: list[str],
) -> Turn:
    assert route.task is not None
    card, bank, intended = CARDS[route.task], states.bank(route.task), route.move
    goal = card.goal if intended is None else card.moves[intended].does
    source = "yours"
    if state is None and server and len(card.fields) == bank.visited.shape[1]:
        with _noted(notes, "a recorded state was used"):
            state, source = server.state(route.task, goal, bank), "the server's"
    if state is None:
        state, made = bank.draw(intended, seed)
        source, intended = f"where {bank.reference} chooses {made}", intended or made
        if made != intended:
            notes.append(f"No recorded state calls for {intended}: the reference never chooses it.")

    answer = respond(agent, state)
    reply = frames.render(Frame(route.task, answer["move"], answer["tone"]), seed)
    turn = Turn(message, reply, route.by, route.score, (), route.task, goal, intended, **answer)
    if server:
        with _noted(notes, "there is no paraphrase"):
            turn = replace(turn, paraphrase=server.paraphrase(reply))
    return replace(turn, state_from=source, notes=tuple(notes))


def respond(agent: Policy, state: ArrayLike) -> dict[str, Any]:
    """The agent's whole part in a turn. It never sees the message."""
    task = agent.card["task"]
    given = as_given(task, agent.spaces.n_observations, state)
    if given.ndim != 1:
        raise ValueError(f"a turn takes one state, and this has shape {[*given.shape]}")
    action, value = agent.act(given), float(agent.value(torch.tensor(given)))
    usual = agent.value(torch.tensor(states.bank(task).visited))
    advantage = (value - float(usual.mean())) / (float(usual.std()) or 1)
    return {
        "state": given.tolist(),
        "action": np.asarray(action).tolist(),
        "move": CARDS[task].move(action, agent.spaces),
        "value": value,
        "advantage": advantage,
        "tone": frames.tone(advantage),
    }


def agents_of(speaker: Speaker, task: str | None) -> Mapping[str, Callable[..., Policy]]:
    """What loads the speaker's agent for each task, or for the one that is named, as a `kind`."""
    agents: dict[str, Callable[..., Policy]]
    if isinstance(speaker, Policy):
        agents = {speaker.card["task"]: lambda kind=None: speaker}
    else:
        shipped = shipped_agents().get(speaker, []) if isinstance(speaker, str) else []
        paths = [agent_file.locate(speaker, name) for name in shipped] or [
            agent_file.locate(speaker)
        ]
        agents = {
            agent_file.read_card(path)["task"]: partial(agent_file.read, path, kind=Policy)
            for path in paths
        }
    if task is not None and task not in agents:
        raise ValueError(f"there is no agent for {task!r}; this one plays {', '.join(agents)}")
    if unknown := agents.keys() - CARDS.keys():
        raise ValueError(f"there are no words for {unknown.pop()}, only for {', '.join(CARDS)}")
    return agents if task is None else {task: agents[task]}


def checked(message: str) -> str:
    if not isinstance(message, str):
        raise TypeError(f"a message is text, not a {type(message).__name__}")
    if len(message) > MAX_MESSAGE:
        raise ValueError(
            f"the message has {len(message):,} characters; the limit is {MAX_MESSAGE:,}"
        )
    # Bytes that a terminal could not decode arrive as surrogates, which no tokenizer takes.
    message = "".join(" " if unicodedata.category(c) == "Cs" else c for c in message).strip()
    if not message:
        raise ValueError("the message is empty")
    return message


@contextmanager
def _noted(notes: list[str], instead: str) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        notes.append(f"{error}, so {instead}.")
