"""A message as text: its checks, its words, and the move that a command names."""

from __future__ import annotations

import re
import unicodedata

from mwi.dialogue.cards import Card

Span = tuple[int, int]
"""Where a piece of a text starts and stops."""

MAX_MESSAGE = 2000

_NEGATIONS = {"no", "not", "never", "dont", "avoid", "stop", "quit", "without", "cant", "mustnt"}
_NEGATING_PHRASES = r"\b(instead of|rather than|away from|anything but|anywhere but)\b"
_CLAUSE_ENDS = r"[,.;:!?]| - |\b(?:but|and|so|then|because|just|instead)\b"
_NOT_A_DIRECTION = r"\b(all right|right (now|away|here|there))\b"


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


def normal(message: str) -> str:
    """In lower case, with one kind of space, of apostrophe and of minus sign."""
    text = unicodedata.normalize("NFKC", message).lower().replace("\u2019", "'")
    return " ".join(re.sub(r"[\u2212\u2013](?=[\d.])", "-", text).split())


def plain(message: str) -> str:
    return normal(message).replace("'", "")


def stems(text: str) -> list[str]:
    """Lower-case words, with their commonest endings off."""
    text = re.sub(r"\b(counter|anti)[- ]?clockwise|\bccw\b", "anticlockwise", plain(text))
    return [_stem(word) for word in re.findall(r"[^\W_]+", text)]


def _stem(word: str) -> str:
    word = re.sub(r"(?<=^left)wards?$|(?<=^right)wards?$|(?<=th)wards?$|(?<=st)wards?$", "", word)
    word = re.sub(r"(?<=...)(ing|ed|(?<!s)s)$", "", word)
    return re.sub(r"(?<=..)([^aeiou])\1$", r"\1", re.sub(r"(?<=...)e$", "", word))


def cued(message: str, card: Card) -> str | None:
    """The move whose cue comes first. A negated cue counts last, and asks for the opposite."""
    moves = {cue: name for name, move in card.moves.items() for cue in stems(move.cues)}
    text = re.sub(_NOT_A_DIRECTION, "", re.sub(_NEGATING_PHRASES, ", not", message.lower()))
    opposite = None
    for clause in re.split(_CLAUSE_ENDS, text):
        negated = False
        for word in stems(clause):
            if word in moves and not negated:
                return moves[word]
            if word in moves:
                opposite = opposite or card.moves[moves[word]].opposite
            negated |= word in _NEGATIONS
    return opposite
