"""Rules on single words. Embeddings confuse left with right, and miss a negation."""

from __future__ import annotations

import re
import unicodedata

from mwi.dialogue.cards import Card

_NEGATIONS = {"no", "not", "never", "dont", "avoid", "stop", "quit", "without", "cant", "mustnt"}
_NEGATING_PHRASES = r"\b(instead of|rather than|away from|anything but|anywhere but)\b"
_CLAUSE_ENDS = r"[,.;:!?]| - |\b(?:but|and|so|then|because|just|instead)\b"
_NOT_A_DIRECTION = r"\b(all right|right (now|away|here|there))\b"


def stems(text: str) -> list[str]:
    """Lower-case words, with their commonest endings off."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).lower())
    text = re.sub(r"\b(counter|anti)[- ]?clockwise|\bccw\b", "anticlockwise", text)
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
