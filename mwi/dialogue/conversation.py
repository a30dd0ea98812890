"""A conversation: it keeps a task, a state and any knock-outs from one message to the next.

A move has four steps: route the message to a task, read what it says of the state, design such a
state, and let the agent act there.
"""

from __future__ import annotations

import html
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mwi.choices import only_match, require_one_of
from mwi.dialogue import designing, experiments, frames, requests, routing, states
from mwi.dialogue.cards import CARDS
from mwi.dialogue.frames import Frame
from mwi.dialogue.reading import Reading
from mwi.dialogue.routing import Route
from mwi.dialogue.scenes import DESCRIBED, scene
from mwi.dialogue.server import MalformedError, Server
from mwi.dialogue.speakers import Speaker, agents_of, respond
from mwi.dialogue.trace import Turn
from mwi.dialogue.words import checked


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
        kind = self._kind(message := checked(message))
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
        lines = (f"> {turn.message}\n{turn._spoken()}" for turn in self.turns)
        return "\n\n".join(lines) or "<a conversation that has not begun>"

    def _repr_html_(self) -> str:
        said = ((html.escape(turn.message), html.escape(turn._spoken())) for turn in self.turns)
        shown = '<p style="max-width: 48em"><b>{}</b><br>{}</p>'
        return "".join(shown.format(a, b.replace("\n", "<br>")) for a, b in said)

    def _kind(self, message: str) -> str | None:
        """What the message asks for, or None for a move.

        A description may use a request's words, as in "the cart was knocked down the track". It is
        a description unless the request also makes sense: it names a gene, or follows a move.
        """
        kind = requests.kind_of(message)
        if kind == "restore" and self.knocked_out:
            return kind
        removal = kind == "knock out" or (kind is None and requests.removes(message))
        genes = removal and requests.genes_in(message, *self._names())
        if genes and kind:
            return kind
        if kind == "restore" or not (kind or genes):
            return None
        router = routing.router(self._router)
        route = router(message, self._loaders, forced=self._forced, last=self._at)
        wishes = router.read(message, route.task).wishes if route.task else {}
        if self._last and kind in ("why", "other way") and not any(w.side for w in wishes.values()):
            return kind
        if wishes or (kind == "knock out" and (route.score or 0) > routing.CLEAR_FIT):
            return None
        return kind or "knock out"

    @property
    def _at(self) -> str | None:
        """The task of the latest move."""
        return self._last.task if self._last else None

    @property
    def _turn_seed(self) -> int:
        return self._seed + len(self.turns)

    def _move(self, message: str, state: ArrayLike | None = None) -> Turn:
        notes: list[str] = []
        route = self._route(message, self._forced or state is not None, notes)
        if (task := route.task) is None:
            gene = next(iter(self._names()[0].values()))
            more = ["and then?", "why?"] if self._last else []
            reply = frames.small_talk(self._loaders, *more, f"what if I knock out {gene}?")
            return Turn(message, reply, route.by, route.score, tuple(notes), kind="small talk")
        if state is not None:
            return self._acted(message, route, state, "yours", notes)

        (wishes, unread), reader = self._read(message, task, notes)
        understood = {}
        if wishes:
            quantities = scene(task).quantities
            seen, granted, refused = designing.design(scene(task), wishes, self._turn_seed)
            understood = {name: quantities[name].worded(wish) for name, wish in granted.items()}
            notes += [
                f'No state of {task} has "{name}: {quantities[name].worded(wish)}"'
                f"{' together with the rest' if granted else ''}, so that was left out."
                for name, wish in refused.items()
            ]
        if understood:
            source = "the server's" if reader == "server" else "designed from the message"
            route = route if reader == "server" else route._replace(move=None)
        else:
            bank = states.bank(task)
            seen, made = bank.draw(route.move, self._turn_seed)
            source = f"where {bank.reference} chooses {made}"
            if route.move not in (None, made):
                notes.append(
                    f"No recorded state calls for {route.move}: the reference never chooses it."
                )
            if route.move:
                unread = []
        turn = self._acted(message, route, seen, source, notes)
        self._last = replace(
            turn,
            intended=route.move if understood else route.move or made,
            understood=understood,
            not_understood=tuple(unread),
        )
        return self._last

    def _route(self, message: str, forced: bool, notes: list[str]) -> Route:
        if self._server:
            with _noted(notes, "the message was routed locally"):
                return self._server.route(message, self._loaders, forced=forced, last=self._at)
        return self._local(notes)(message, self._loaders, forced=forced, last=self._at)

    def _read(self, message: str, task: str, notes: list[str]) -> tuple[Reading, str]:
        """What the message says of the state, and who read it."""
        if self._server and task in DESCRIBED:
            with _noted(notes, "the message was read locally"):
                return self._server.read(message, task), "server"
        if task not in DESCRIBED:
            return Reading({}, [message]), "nobody"
        return self._local(notes).read(message, task), self._router

    def _local(self, notes: list[str]) -> routing.Router:
        router = routing.router(self._router)
        if router.note and router.note not in notes:
            notes.append(router.note)
        return router

    def _acted(
        self,
        message: str,
        route: Route,
        seen: ArrayLike,
        source: str,
        notes: list[str],
        opening: str = "",
    ) -> Turn:
        task = self._task = str(route.task)
        self._ended, card, situation, paraphrase = False, CARDS[task], None, None
        with self._edits():
            answer = respond(self._agent(), seen)
        reply = frames.render(Frame(task, answer["move"], answer["tone"]), self._turn_seed)
        if self._server:
            with _noted(notes, "there is no paraphrase"):
                paraphrase = self._server.paraphrase(reply)
        if _playable(task):
            situation = scene(task).described(np.array(answer["state"]))
            opening += f"{situation}. "
        self._last = Turn(
            message,
            opening[:1].upper() + opening[1:] + reply,
            route.by,
            route.score,
            tuple(notes),
            task,
            goal=card.goal if route.move is None else card.moves[route.move].does,
            intended=route.move,
            state_from=source,
            paraphrase=paraphrase,
            situation=situation,
            **answer,
        )
        return self._last

    def _again(self, message: str, seen: np.ndarray, source: str, opening: str) -> Turn:
        route = Route(self._task, None, None, "memory")
        return self._acted(message, route, seen, source, [], opening)

    def _plain(self, message: str, reply: str, evidence: dict[str, float] | None = None) -> Turn:
        return Turn(message, reply, "memory", None, task=self._task, evidence=evidence)

    def _play_on(self, message: str, last: Turn) -> Turn:
        if not _playable(self._task):
            return self._plain(message, f"I cannot set {self._task} to that state, to play it on.")
        if self._ended:
            return self._plain(message, "That episode is over. Tell me a new situation.")
        with self._edits():
            seen, steps, self._ended = experiments.played_on(self._agent(), np.array(last.state))
        if self._ended:
            ending = scene(self._task).ending
            return self._plain(message, f"I played on, and at step {steps} {ending}.")
        return self._again(message, seen, f"{steps} steps on", f"I played {steps} steps, and now ")

    def _other_way(self, message: str, last: Turn) -> Turn:
        if not _playable(self._task):
            return self._plain(message, f"I know no left and right in {self._task}.")
        seen = designing.other_way(scene(self._task), np.array(last.state), self._turn_seed)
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


def _playable(task: str) -> bool:
    return task in DESCRIBED and bool(scene(task).told)


@contextmanager
def _noted(notes: list[str], instead: str) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        notes.append(f"{error}, so {instead}.")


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
        agent: A reservoir's name, which stands for its best shipped agent on each task; a run's
            folder; or a loaded agent, with any edits that are in force on it.
        task: The task's gymnasium id, in place of the one that each message suggests.
        knock_out: Genes or reactions that are knocked out from the start, by id or by name.
        seed: Of what messages leave open in the states, and of the wording.
        router: How a message is read: by its meaning, with an `"embedding"` model that is
            downloaded once, or by its `"words"` alone.
        base_url: The address of an OpenAI-compatible server. Its language model then picks the
            task, designs the state and adds a paraphrase. It needs the extra `llm`. OpenAI's key
            is read from `OPENAI_API_KEY`, and any other server's from `MWI_API_KEY`.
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
    if operator.index(seed) < 0:
        raise ValueError(f"the seed is {seed}; it must not be negative")
    require_one_of(router, routing.ROUTERS, "router")
    server = None if base_url is None else Server(base_url, model, timeout)
    genes = [knock_out] if isinstance(knock_out, str) else knock_out
    return Conversation(agent, task, genes, seed, router, server)
