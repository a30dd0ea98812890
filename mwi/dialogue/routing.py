"""From a message to a task, and to the move that it asks for."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np

from mwi.choices import require_one_of
from mwi.dialogue.cards import CARDS
from mwi.dialogue.embedding import MODEL, Embedder, MiniLM, Words
from mwi.dialogue.reading import Reader
from mwi.dialogue.words import cued, plain

ROUTERS = ("embedding", "words")

CLEAR_FIT = 0.5
"""A similarity above which a message is about the task, though it has the words of a request."""

_DOUBT = 1e-3
"""The tagger's probability of a task counts as no less than this."""
_TRUST = 10.0
"""What a similarity of 1 to a task's example adds to that task's log probability."""
_LOYALTY = 3.0
"""What is added to it for the task that a conversation is at."""
_NAMED = 4.0
"""What is added to it for a task whose thing the message names, such as "the acrobot"."""

_ELSEWHERE = (
    "hello, how are you today?",
    "thank you, goodbye",
    "tell me a joke or a story",
    "what is the weather forecast?",
    "what is the capital of that country?",
    "give me a recipe for dinner",
    "help me write an email",
    "fix the bug in my computer program",
    "what is the interest rate on my bank account?",
    "recommend a book, a film or some music",
    "explain a fact of science or history",
    "book a flight and a hotel",
    "do this sum for me",
    "translate this into another language",
)
"""Messages that fit no task. One that is nearer to these than to any task's is told so."""


class Route(NamedTuple):
    task: str | None
    """None if no task fits."""
    move: str | None
    """None if the message asks only for the task's goal."""
    score: float | None
    by: str


class Intent(NamedTuple):
    task: str | None
    move: str | None
    example: str


INTENTS = [Intent(None, None, example) for example in _ELSEWHERE] + [
    Intent(task, move, example)
    for task, card in CARDS.items()
    for move, examples in [
        (None, [card.about, *card.examples]),
        *((name, move.examples) for name, move in card.moves.items()),
    ]
    for example in examples
]


class Router:
    """Picks a message's task. Its `read` then finds what the message says of that task's state."""

    def __init__(self, embed: Embedder, note: str | None = None) -> None:
        self.embed, self.note, self.read = embed, note, Reader(embed)
        self._examples = embed([intent.example for intent in INTENTS])

    def __call__(
        self, message: str, tasks: Collection[str], *, forced: bool = False, last: str | None = None
    ) -> Route:
        """The task that the message describes, or else that of the nearest example.

        Unless `forced`, no task may fit. A description that could be of several tasks, or a bare
        command such as "push it left", is taken to be of `last`, the one that a conversation is at.
        """
        allowed = [i.task in tasks or (i.task is None and not forced) for i in INTENTS]
        scores = np.where(allowed, self._examples @ self.embed([message])[0], -np.inf)
        nearest = {
            t: max(s for s, i in zip(scores, INTENTS, strict=True) if i.task == t) for t in tasks
        }
        words = re.findall(r"\w+", plain(message))
        named = {task for task in tasks if set(words) & set(CARDS[task].things)}
        if last and "it" in words[:3] and not named and self.read(message, last).wishes:
            return Route(last, None, float(nearest[last]), self.embed.name)
        if described := self._described(message, nearest, named, last):
            return Route(described, None, float(nearest[described]), self.embed.name)
        task, move, _ = INTENTS[scores.argmax()]
        score = float(max(nearest.values()))
        if task is None or (score < self.embed.threshold and not forced):
            return Route(None, None, score, self.embed.name)
        is_bare = named <= {last} and ("it" in words[:3] or len(words) <= 2)
        if last and is_bare and (own := cued(message, CARDS[last])):
            return Route(last, own, float(nearest[last]), self.embed.name)
        card = CARDS[task]
        # Only a cue may choose between a move and its opposite: their examples embed alike.
        is_alone = move is not None and card.moves[move].opposite is None
        move = move if is_alone and score >= self.embed.threshold else None
        return Route(task, cued(message, card) or move, score, self.embed.name)

    def _described(
        self, message: str, nearest: dict[str, float], named: set[str], last: str | None
    ) -> str | None:
        """The tagger knows how states are described, and the examples what each task is about."""
        chances = {task: p for task, p in self.read.tasks(message).items() if task in nearest}
        if sum(chances.values()) < 0.5:
            return None
        fits = {
            task: math.log(chance + _DOUBT)
            + _TRUST * nearest[task]
            + _LOYALTY * (task == last)
            + _NAMED * (task in named)
            for task, chance in chances.items()
        }
        task = max(fits, key=fits.__getitem__)
        return task if self.read(message, task).wishes else None


@cache
def router(kind: str = "embedding") -> Router:
    """Where the embedding model cannot be had, the router by words, with a note that says why."""
    require_one_of(kind, ROUTERS, "router")
    note = None
    if kind == "embedding":
        try:
            embed = MiniLM()
        except Exception as error:  # the hub, its HTTP client and the tokenizer share no base
            note = f"Routed by words alone: {MODEL} could not be loaded ({type(error).__name__})."
        else:
            return Router(embed)
    return Router(Words([intent.example for intent in INTENTS]), note)
