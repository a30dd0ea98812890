"""A conversation: it keeps a task, a state and any knock-outs from one message to the next."""

from __future__ import annotations

import html
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from mwi.choices import only_match, require_one_of
from mwi.dialogue import experiments, frames, requests, routing, situations
from mwi.dialogue.cards import CARDS
from mwi.dialogue.routing import Route
from mwi.dialogue.scenes import SCENES
from mwi.dialogue.server import Server
from mwi.dialogue.turns import Speaker, Turn, acted, agents_of, checked, require_seed, routed

_LOYALTY = 0.12
"""How much better another task must fit a message, in similarity, for the talk to leave its own."""


class Conversation:
    """What `conversation` returns. `turns` has all that has been said, and a notebook shows it."""

    def __init__(
        self,
        speaker: Speaker,
        task: str | None,
        knock_out: Sequence[str],
        seed: int,
        router: str,
        server: Server | None,
    ) -> None:
        self._loaders, self._forced = agents_of(speaker, task), task is not None
        self._seed, self._router, self._server = seed, router, server
        self._task = next(task for task in CARDS if task in self._loaders)
        self._agents: dict[tuple[str, bool], Any] = {}
        self._last: Turn | None = None
        """The latest move."""
        self._ended = False
        self.turns: list[Turn] = []
        self.knocked_out: list[str] = []
        self.knocked_out = [only_match(name, *self._names()) for name in knock_out]

    def say(self, message: str) -> Turn:
        """Say something, and return the `Turn`, whose `reply` is the answer.

        Args:
            message: Up to 2,000 characters.
        """
        kind = requests.kind_of(message := checked(message))
        if (
            kind is None
            and requests.removes(message)
            and requests.genes_in(message, *self._names())
        ):
            kind = "knock out"
        if kind == "restore" and not self.knocked_out:
            kind = None
        if kind == "knock out":
            turn = self._knock_out(message)
        elif kind == "restore":
            turn = self._restore(message)
        elif kind is None:
            turn = self._move(message)
        elif self._last is None:
            example = CARDS[self._task].examples[0]
            turn = self._plain(message, f'I have made no move yet. Start with "{example}".')
        else:
            answers = {"why": self._why, "play on": self._play_on, "other way": self._other_way}
            turn = answers[kind](message, self._last)
        self.turns.append(turn := replace(turn, kind=kind) if kind else turn)
        return turn

    def __repr__(self) -> str:
        lines = (f"> {turn.message}\n{turn.reply}" for turn in self.turns)
        return "\n\n".join(lines) or "<a conversation that has not begun>"

    def _repr_html_(self) -> str:
        said = ((html.escape(turn.message), html.escape(turn.reply)) for turn in self.turns)
        return "".join(f'<p style="max-width: 48em"><b>{a}</b><br>{b}</p>' for a, b in said)

    def _move(self, message: str) -> Turn:
        notes: list[str] = []
        route = self._route(message, notes)
        if route.task is None:
            gene = next(iter(self._names()[0].values()))
            more = ["and then?", "why?"] if self._last else []
            reply = frames.small_talk(self._loaders, *more, f"what if I knock out {gene}?")
            return Turn(message, reply, route.by, route.score, tuple(notes), kind="small talk")
        if self._server or not (wanted := self._wanted(message, route.task)):
            return self._acted(message, route, None, notes=notes)
        seen, dropped = SCENES[route.task].design(wanted, self._seed + len(self.turns))
        notes += [f"No state is also {SCENES[route.task].words[value]}." for value in dropped]
        source = f"designed to be {', '.join(v for v in wanted.values() if v not in dropped)}"
        return self._acted(message, route._replace(move=None), seen, source, notes=notes)

    def _route(self, message: str, notes: list[str]) -> Route:
        """A situation that could be of several tasks is taken to be of the one at hand."""
        route = routed(message, self._loaders, self._forced, self._router, self._server, notes)
        if (
            route.by == "server"
            or route.task == self._task
            or not self._wanted(message, self._task)
        ):
            return route
        own = routing.router(self._router)(message, [self._task], forced=True)
        lead = (route.score or 0) - (own.score or 0)
        return own if self._last and (route.task is None or lead < _LOYALTY) else route

    def _wanted(self, message: str, task: str) -> dict[str, str]:
        described = task in SCENES and not situations.is_command(message)
        return situations.read(message, task) if described else {}

    def _acted(
        self,
        message: str,
        route: Route,
        seen: np.ndarray | None,
        source: str | None = None,
        *,
        notes: Sequence[str] = (),
        opening: str = "",
    ) -> Turn:
        self._task, self._ended = str(route.task), False
        with self._edits():
            seed = self._seed + len(self.turns)
            turn = acted(message, self._agent(), route, seen, seed, self._server, [*notes])
        if scene := SCENES.get(self._task):
            turn = replace(turn, situation=scene.described(np.array(turn.state)))
            opening += f"{turn.situation}. "
        reply = opening[:1].upper() + opening[1:] + turn.reply
        self._last = replace(turn, reply=reply, state_from=source or turn.state_from)
        return self._last

    def _again(self, message: str, seen: np.ndarray, source: str, opening: str) -> Turn:
        route = Route(self._task, None, None, "memory")
        return self._acted(message, route, seen, source, opening=opening)

    def _plain(self, message: str, reply: str, evidence: dict[str, float] | None = None) -> Turn:
        return Turn(message, reply, "memory", None, task=self._task, evidence=evidence)

    def _play_on(self, message: str, last: Turn) -> Turn:
        if self._task not in SCENES:
            return self._plain(message, f"I cannot set {self._task} to that state, to play it on.")
        if self._ended:
            return self._plain(message, "That episode is over. Tell me a new situation.")
        with self._edits():
            seen, steps, self._ended = experiments.played_on(self._agent(), np.array(last.state))
        if self._ended:
            ending = SCENES[self._task].ending
            return self._plain(message, f"I played on, and at step {steps} {ending}.")
        return self._again(message, seen, f"{steps} steps on", f"I played {steps} steps, and now ")

    def _other_way(self, message: str, last: Turn) -> Turn:
        if self._task not in SCENES:
            return self._plain(message, f"I know no left and right in {self._task}.")
        seen, _ = SCENES[self._task].other_way(np.array(last.state), self._seed + len(self.turns))
        return self._again(message, seen, "the last one, the other way", "Then ")

    def _why(self, message: str, last: Turn) -> Turn:
        moves = CARDS[self._task].moves
        with self._edits():
            found = experiments.why(self._agent(hooked=True), np.array(last.state))
        if found is None:
            reply = (
                f"No gene carries that choice: I {moves[str(last.move)].does} in any state I know."
            )
            return self._plain(message, reply)
        other, shares = found
        most = (f"{self._called(key)} {share:.0%}" for key, share in [*shares.items()][:3])
        reply = (
            f"I compared that state with one where I would {moves[other].does}, and patched my "
            f"species' rates from one into the other. Of the difference, these carry most: "
            f"{', '.join(most)}."
        )
        if sum([*shares.values()][:3]) > 1.05:
            reply += " Others pull the opposite way."
        return self._plain(message, reply, shares)

    def _knock_out(self, message: str) -> Turn:
        if not (genes := requests.genes_in(message, *self._names())):
            known = ", ".join(map(self._called, [*self._names()[0]][:12]))
            return self._plain(message, f"Which one? I have {known}.")
        genes = [*dict.fromkeys(self.knocked_out + genes)] if requests.adds(message) else genes
        found = experiments.returns_without(self._agent(hooked=True), genes)
        self.knocked_out = genes
        reply = (
            f"Without {' and '.join(map(self._called, genes))}, my mean return over "
            f"{found['episodes']:.0f} episodes of {self._task} goes from {found['intact']:,.0f} to "
            f"{found['knocked out']:,.0f}, a change of {found['low']:z,.0f} to "
            f"{found['high']:z,.0f}. "
            'It stays out until you say "put it back".'
        )
        return self._reconsidered(message, reply, found)

    def _restore(self, message: str) -> Turn:
        self.knocked_out = []
        return self._reconsidered(message, "My network is whole again.")

    def _reconsidered(
        self, message: str, reply: str, evidence: dict[str, float] | None = None
    ) -> Turn:
        if self._last is None:
            return self._plain(message, reply, evidence)
        before = self._last.move
        turn = self._again(message, np.array(self._last.state), "the last one", "")
        word = "still" if turn.move == before else "now"
        reply += (
            f" In the last state I would {word} {CARDS[self._task].moves[str(turn.move)].does}."
        )
        return replace(turn, reply=reply, evidence=evidence, paraphrase=None)

    def _agent(self, *, hooked: bool = False) -> Any:
        """Hook points need TransformerLens, which takes seconds to import, so they wait."""
        if (key := (self._task, hooked or bool(self.knocked_out))) not in self._agents:
            options = {}
            if key[1]:
                from mwi.models.agent import Agent

                options["kind"] = Agent
            self._agents[key] = self._loaders[self._task](**options)
        return self._agents[key]

    def _edits(self) -> AbstractContextManager[None]:
        if not self.knocked_out:
            return nullcontext()
        from mwi.hooks.steering.knockouts import knock_out

        return knock_out(self._agent(), self.knocked_out)

    def _names(self) -> tuple[dict[str, str], dict[str, str]]:
        system = self._agent().reservoir
        return dict(zip(system.species, system.species_names, strict=True)), system.reactions

    def _called(self, key: str) -> str:
        species, reactions = self._names()
        name = {**reactions, **species}[key]
        return key if name == key else f"{name} ({key})"


def conversation(
    agent: Speaker,
    *,
    task: str | None = None,
    knock_out: str | Sequence[str] = (),
    seed: int = 0,
    router: str = "embedding",
    base_url: str | None = None,
    model: str = "gpt-4o-mini",
    timeout: float = 30,
) -> Conversation:
    """Start a conversation with an agent, which remembers what was said. It needs no key.

    Describe a situation, and the agent says what it would do there. Then ask "and then?", "what if
    it leans the other way?", "why?" or "what if I knock out Bmal1?". The agent never sees your
    words: they choose a state or an experiment, and the reply is worded from what the agent does.

    Args:
        agent: A reservoir's name, which stands for all its shipped agents; a run's folder; or a
            loaded agent, with any edits that are in force on it.
        task: The task's gymnasium id, in place of the one that each message suggests.
        knock_out: Genes or reactions that are knocked out from the start, by id or by name.
        seed: Of the states that are drawn, and of the wording.
        router: How the task is picked: by a sentence `"embedding"`, which is downloaded once, or by
            shared `"words"`.
        base_url: The address of an OpenAI-compatible server. Its language model then picks the
            task, proposes the state and adds a paraphrase.
        model: The name of that language model.
        timeout: The seconds to wait for each of the server's answers.

    Returns:
        A `Conversation`, with `say`, `turns` and `knocked_out`.

    Examples:
        >>> chat = mwi.conversation("weimann2004", router="words")
        >>> chat.say("the pole is about to fall to the left").move
        'left'
        >>> chat.say("and if it leans the other way?").move
        'right'

    Guide: [talk](talk.md).
    """
    require_seed(seed)
    require_one_of(router, routing.ROUTERS, "router")
    server = None if base_url is None else Server(base_url, model, timeout)
    genes = [knock_out] if isinstance(knock_out, str) else knock_out
    return Conversation(agent, task, genes, seed, router, server)
