"""What a language model is asked, and the JSON schema that each answer must keep to.

A prompt is a short chat with worked examples, and has no system message, which some servers refuse.
The user's message comes last, so that a server can keep the rest from one turn to the next.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from mwi.dialogue.cards import CARDS
from mwi.dialogue.quantities import Wish
from mwi.dialogue.scenes import scene

_MOST_WISHES = 6
_NULL = {"type": "null"}


class Prompt(NamedTuple):
    name: str
    messages: list[dict[str, str]]
    schema: dict[str, Any]


def route(message: str, tasks: Collection[str], *, forced: bool, last: str | None) -> Prompt:
    cards = {task: card for task, card in CARDS.items() if task in tasks}
    games = "".join(
        f"\n- {' or '.join(card.things)}: {card.about}. Moves: {', '.join(card.moves)}."
        for card in cards.values()
    )
    rules = (
        f"Each of these things has a game:{games}\nFor each message, answer in JSON with the thing "
        "that it is about. The move is null unless the message is a command to make one."
    )
    things = [thing for card in cards.values() for thing in card.things]
    sayings = cycle(["the {} is moving fast", "my {} is on the left", "the {}'s angle is small"])
    examples: list[tuple[str, Any]] = [
        (next(sayings).format(thing), {"thing": thing, "move": None}) for thing in things[:7][::-1]
    ]
    first = next(iter(cards.values()))
    name, move = next(iter(first.moves.items()))
    examples.insert(len(examples) // 3, (f"now {move.does}", {"thing": things[0], "move": name}))
    if not forced:
        rules += " The thing is null if no game fits, even as a metaphor."
        examples.insert(0, ("what is the capital of Peru?", {"thing": None, "move": None}))
    if last:
        rules += f" Where several fit, it is the {CARDS[last].things[0]}."
    moves = _one_of(dict.fromkeys(move for card in cards.values() for move in card.moves))
    thing = _one_of(things) if forced else {"anyOf": [_one_of(things), _NULL]}
    schema = _object(thing=thing, move={"anyOf": [moves, _NULL]})
    return Prompt("route", _chat(rules, examples, message), schema)


def state(message: str, task: str) -> Prompt:
    quantities = scene(task).quantities
    listed = "".join(f"\n- {name}: {'; '.join(q.choices())}" for name, q in quantities.items())
    rules = (
        f"In a game, the aim is to {CARDS[task].about}. These are its quantities, and their values:"
        f"{listed}\nA value may also be a number, in metres, radians and seconds. For each "
        "message, answer in JSON with the state that it describes, listing only the quantities "
        "that it speaks of. If it is a command, give a state in which a good player would do that."
    )

    def example(*said: tuple[str, Wish]) -> tuple[str, Any]:
        words = [(name, quantities[name].worded(wish), wish.number) for name, wish in said]
        text = " and ".join(f"the {name} is {value}" for name, value, _ in words)
        items = [{"name": name, "value": value if x is None else x} for name, value, x in words]
        return text, {"state": items}

    names = [name for name, quantity in quantities.items() if quantity.signed][:6]
    levels = [Wish(-1, "large"), Wish(1, "small"), Wish(0, "zero"), Wish(1, "large"), Wish(-1)]
    examples = [example((name, levels[i % len(levels)])) for i, name in enumerate(names)]
    examples.insert(0, example(*{names[-1]: Wish(number=0.05), names[0]: Wish(1)}.items()))
    wishes = [
        _object(name=_one_of([name]), value={"anyOf": [_one_of(q.choices()), {"type": "number"}]})
        for name, q in quantities.items()
    ]
    schema = _object(state={"type": "array", "items": {"anyOf": wishes}, "maxItems": _MOST_WISHES})
    return Prompt("state", _chat(rules, examples, message), schema)


def paraphrase(reply: str) -> Prompt:
    rules = "Say each message in other words, with the same action and mood. Answer in JSON."
    examples = [
        (
            "I am worried. To stay dry, all I can do is open my umbrella.",
            {"paraphrase": "I fear the worst, and can only put up my umbrella to keep dry."},
        )
    ]
    schema = _object(paraphrase={"type": "string"})
    return Prompt("paraphrase", _chat(rules, examples, reply), schema)


def _chat(rules: str, examples: Sequence[tuple[str, Any]], message: str) -> list[dict[str, str]]:
    turns = []
    for text, answer in examples:
        turns += [("user", text), ("assistant", json.dumps(answer))]
    turns[0] = ("user", f"{rules}\n\n{turns[0][1]}")
    return [{"role": role, "content": text} for role, text in [*turns, ("user", message)]]


def _one_of(words: Collection[str]) -> dict[str, Any]:
    return {"type": "string", "enum": [*words]}


def _object(**fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI enforces a schema only if every field is required, and no other is allowed."""
    closed = {"required": [*fields], "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}
