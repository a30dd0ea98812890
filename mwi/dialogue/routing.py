"""From a message to a task, and to the move that it asks for."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np

from mwi.choices import require_one_of
from mwi.dialogue.cards import CARDS
from mwi.dialogue.embedding import MODEL, Embedder, MiniLM, Words
from mwi.dialogue.words import cued

ROUTERS = ("embedding", "words")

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
    def __init__(self, embed: Embedder, note: str | None = None) -> None:
        self.embed, self.note = embed, note
        self._examples = embed([intent.example for intent in INTENTS])

    def __call__(self, message: str, tasks: Collection[str], *, forced: bool = False) -> Route:
        """The nearest intent among `tasks`. Unless `forced`, it has to be near enough."""
        allowed = [i.task in tasks or (i.task is None and not forced) for i in INTENTS]
        scores = np.where(allowed, self._examples @ self.embed([message])[0], -np.inf)
        task, move, _ = INTENTS[scores.argmax()]
        score = float(max(s for s, i in zip(scores, INTENTS, strict=True) if i.task))
        if task is None or (score < self.embed.threshold and not forced):
            return Route(None, None, score, self.embed.name)
        card = CARDS[task]
        # Only a cue may choose between a move and its opposite: their examples embed alike.
        plain = move is not None and card.moves[move].opposite is None
        move = move if plain and score >= self.embed.threshold else None
        return Route(task, cued(message, card) or move, score, self.embed.name)


@cache
def router(kind: str = "embedding") -> Router:
    """Where the embedding model cannot be had, the router by words, with a note that says why."""
    require_one_of(kind, ROUTERS, "router")
    note = None
    if kind == "embedding":
        try:
            return Router(MiniLM())
        except Exception as error:  # the hub, its HTTP client and the tokenizer share no base
            note = f"Routed by words alone: {MODEL} could not be loaded ({type(error).__name__})."
    return Router(Words([intent.example for intent in INTENTS]), note)
