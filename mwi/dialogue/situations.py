"""Which situation a sentence describes. Embeddings confuse opposites, so phrases settle it."""

from __future__ import annotations

import re
import tomllib
import unicodedata
from pathlib import Path

from mwi.dialogue.scenes import ASPECTS

_PHRASES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_CLAUSE_ENDS = r"[,.;:!?]| - |\b(?:but|and|because|though|while|yet)\b"
_NEGATION = (
    r"\b(?:no|not|never|nor|nowhere|barely|hardly|scarcely|without|lost|losing|zero|far from|"
    r"(?:is|are|was|were|do|does|did|ca|wo|has|have|ai)nt)\b"
)
_NOT_A_SIDE = (
    r"\b(?:all right|right (?:now|away|here|there|at|by|next|beside|near|up|down|in|on|over|under|"
    r"below|above|around|through|past|out|beneath|off)|(?:nothing|energy|speed|momentum) left|"
    r"left to go)\b"
)
_MISTYPED = ("left", "right", "fast", "slow", "slowly", "quickly", "bottom", "upright", "flag")
_COMMAND = (
    r"\W*(?:please |now |can you |could you )?(?:do not|dont|never|push|turn|apply|accelerate|"
    r"reverse|swing (?:your|the|it|up)|drive|steer|move|go|roll the|keep)\b"
)


def plain(message: str) -> str:
    return re.sub("['\u2019]", "", unicodedata.normalize("NFKC", message).lower())


def is_command(message: str) -> bool:
    """Such as "push the cart left", whose "left" is a move and not a place."""
    return bool(re.match(_COMMAND, plain(message)))


def _mended(word: re.Match[str]) -> str:
    """The commonest slip of the keys puts a word's letters in another order."""
    same = (w for w in _MISTYPED if w[0] == word[0][0] and sorted(w) == sorted(word[0]))
    return next(same, word[0])


def read(message: str, task: str) -> dict[str, str]:
    """For each aspect, the value whose phrase is longest. A negation turns it round."""
    found, text = {}, re.sub(r"[a-z]{4,}", _mended, plain(message))
    for aspect, values in ASPECTS.items():
        votes = []
        for clause in re.split(
            _CLAUSE_ENDS, re.sub(_NOT_A_SIDE, "", text) if aspect == "side" else text
        ):
            for value, opposite in (values, values[::-1]):
                phrases = [*_PHRASES["any"].get(value, ()), *_PHRASES[task].get(value, ())]
                for match in (m for p in phrases for m in re.finditer(rf"\b(?:{p})\b", clause)):
                    before = " ".join(clause[: match.start()].split()[-4:])
                    negated = bool(re.search(_NEGATION, before))
                    votes.append((len(match[0]) - 4 * negated, opposite if negated else value))
        if votes:
            found[aspect] = max(votes, key=lambda vote: vote[0])[1]
    return found
