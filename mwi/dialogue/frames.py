"""A reply is worded from a frame and nothing else, and no two frames share a wording."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from mwi.dialogue.cards import CARDS

_WORDINGS = {
    "low": (
        "This looks bad. I will {does}, and hope to {goal}.",
        "I am worried. To {goal}, all I can do is {does}.",
        "It will be hard to {goal} from here, but I will {does}.",
    ),
    "neutral": (
        "I will {does}, to {goal}.",
        "To {goal}, I will now {does}.",
        "Nothing unusual here: I {does}, and try to {goal}.",
    ),
    "high": (
        "This is going well. I will {does}, to {goal}.",
        "I like my chances to {goal}, so I will {does}.",
        "All is well: I {does}, and expect to {goal}.",
    ),
}
_TONE_CUT = 0.5


class Frame(NamedTuple):
    task: str
    move: str
    tone: str


def tone(advantage: float) -> str:
    """Of a state whose value lies this many deviations above that of the usual state."""
    return "high" if advantage > _TONE_CUT else "low" if advantage < -_TONE_CUT else "neutral"


def render(frame: Frame, seed: int) -> str:
    card, wordings = CARDS[frame.task], _WORDINGS[frame.tone]
    return wordings[seed % len(wordings)].format(does=card.moves[frame.move].does, goal=card.goal)


def parse(reply: str) -> Frame:
    return _frames()[reply]


@cache
def _frames() -> dict[str, Frame]:
    return {
        render(frame := Frame(task, move, tone), seed): frame
        for task, card in CARDS.items()
        for move in card.moves
        for tone, wordings in _WORDINGS.items()
        for seed in range(len(wordings))
    }


def small_talk(tasks: Collection[str], *more: str) -> str:
    """One line, with three things to try."""
    cards = [card for task, card in CARDS.items() if task in tasks]
    examples = [card.examples[index] for index in range(3) for card in cards[:3]]
    first, second, third = [*examples[: 3 - len(more)], *more]
    tries = f'"{first}", "{second}" or "{third}"'
    return f"That fits no task of mine, but I am glad to talk. Try {tries}."
