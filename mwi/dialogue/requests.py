"""What a message asks of a conversation, where that is not a new situation."""

from __future__ import annotations

import re
from collections.abc import Mapping

from mwi.choices import matches
from mwi.dialogue.words import plain

_FILLER = r"(?:(?:and|so|but|ok|okay|now|well|hmm|wait|please|right|cool|great|nice|oh)\W+)*"
_KINDS = {
    "restore": r"\b(?:restore|undo|(?:put|bring|turn|switch) (?:\S+ ){0,3}back(?: on| in)?\W*$)",
    "knock out": r"\bknock\w*[- ]?(?:\S+ ){0,4}?(?:out|down)s?\b",
    "why": (
        rf"^{_FILLER}(?:(?:why|how come|how so|explain)\W*$|(?:why|how come)\b.*\b(?:you|that|"
        r"this|it|left|right|push|move)\b)|\b(?:explain (?:that|why|your|this)|tell me why|"
        r"what made you|how did you (?:decide|choose|know)|your reason|"
        r"(?:which|what) (?:genes?|species|proteins?)\b)"
    ),
    "other way": (
        r"\b(?:(?:other|opposite) (?:way|direction)|mirror|"
        r"(?:what if|and if|about)\b.*\b(?:other|opposite) side\W*$)"
    ),
    "play on": (
        rf"^{_FILLER}(?:then(?: what)?|next|now what|what now|what next|after that|go on|"
        r"carry on|keep (?:going|playing)|continue|play on|more|and(?: now)?|did (?:it|that) work)"
        r"(?: please)?\W*$|"
        r"\bwhat (?:happen(?:s|ed)|comes|will happen|do you do) (?:next|then|now|after)"
    ),
}
_REMOVING = (
    r"\b(?:remov|delet|silenc|disabl|block|inhibit|kill|lose|lost|without|ablat|stop|"
    r"(?:switch|turn|shut|take)\w* (?:\S+ ){0,3}?(?:off|out|away|down))"
)
_NO_NAMES = (
    r"(?i)a|an|and|or|of|the|to|in|by|i|it|if|is|me|my|you|what|out|gene|with|from|no|not|on"
)


def kind_of(message: str) -> str | None:
    text = plain(message)
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, text)), None)


def removes(message: str) -> bool:
    """Words that ask for a knock-out only if a gene's name goes with them."""
    return bool(re.search(_REMOVING, plain(message)))


def adds(message: str) -> bool:
    return bool(re.search(r"\b(?:also|too|as well)\b", plain(message)))


def genes_in(message: str, species: Mapping[str, str], reactions: Mapping[str, str]) -> list[str]:
    """The ids that its longest runs of words name. A gene of several forms stands for its mRNA."""
    words, found, start = re.findall(r"\w+", message), list[str](), 0
    while start < len(words):
        for stop in range(min(start + 8, len(words)), start, -1):
            run = words[start:stop]
            if any(re.fullmatch(_NO_NAMES, end) for end in (run[0], run[-1])) and not (
                len(run) == 1 and run[0] in species
            ):
                continue
            if named := matches(" ".join(run), species, reactions):
                found += [key for key in named if "mRNA" in species.get(key, "")] or named
                start = stop - 1
                break
        start += 1
    return [*dict.fromkeys(found)]
