"""From a message to the wishes in it, and to the parts of it that set nothing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from mwi.dialogue.embedding import MODEL, Embedder, MiniLM
from mwi.dialogue.numerals import Numeral, numerals
from mwi.dialogue.quantities import Quantity, Wish
from mwi.dialogue.scenes import DESCRIBED, scene
from mwi.dialogue.tagger import FINGERPRINT_TEXT, MARKS, Tagger
from mwi.dialogue.words import Span, normal

_SURE = {"side": 0.3, "size": 0.3, "number": 0.05}
"""The least probability at which a token's mark counts, as chosen on the tuning descriptions. A
number needs less, because it must also be written as one, in a unit that fits."""
_CLAUSE_ENDS = r"[,.](?!\d)|[;:!?]| - |\b(?:and|but|while|though|although|because|yet|with)\b"


class Reading(NamedTuple):
    wishes: dict[str, Wish]
    """By quantity, the surest first."""
    unread: list[str]
    """The clauses, and the numbers, that gave no wish."""


class _Mark(NamedTuple):
    probability: float
    value: Any
    spans: list[Span]
    """Of the tokens that have it, the surest first."""


class Reader:
    """Reads by meaning with the embedding model, and without it by the words that it has seen."""

    def __init__(self, embed: Embedder) -> None:
        self._embed, self._tagger = embed, Tagger.load(embed.name)
        if isinstance(embed, MiniLM):
            ours, theirs = self._tagger.fingerprint.numpy(), embed([FINGERPRINT_TEXT])[0]
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=5e-3):
                raise ValueError(
                    f"the embedding model is not {MODEL}, the only one whose vectors can be read; "
                    "unset MWI_EMBEDDING_MODEL, or name a folder that holds that model"
                )

    def tasks(self, message: str) -> dict[str, float]:
        """The probability that the message describes a state of each task."""
        chances = self._tagger.tasks(self._encoded(normal(message))[0]).softmax(-1)[0]
        return dict(zip(self._tagger.quantities, chances[:-1].tolist(), strict=True))

    def __call__(self, message: str, task: str) -> Reading:
        """What `message` asks of a state of `task`."""
        if task not in DESCRIBED:
            return Reading({}, [])
        text = normal(message)
        numbers, marks = numerals(text), self._marks(_without_constants(text, task), task)
        wishes, sureness, used, taken = {}, {}, list[Span](), set[Numeral]()
        # A number goes to the one quantity that is surest of it.
        for name, found in sorted(marks.items(), key=lambda item: -_chance(item[1], "number")):
            quantity = scene(task).quantities[name]
            side, size = (found[mark].value if mark in found else None for mark in ("side", "size"))
            # "Low" after a name needs no guess, and a link that is low has a high cosine.
            if not quantity.is_rate and (said := re.search(rf"\b{name} (is )?(low|high)\b", text)):
                side = (1 if said[2] == "high" else -1) if quantity.signed else side
            spans = found.pop("number").spans if "number" in found else []
            if size == "zero" and quantity.centre:  # the word "zero" is then not the centre
                spans += found["size"].spans
            free = (n for span in spans for n in numbers if _meet(span, n[:2]) and n not in taken)
            if number := next((n for n in free if n.fits(quantity.unit)), None):
                taken.add(number)
                used.append((number.start, number.stop))
                wishes[name], sureness[name] = _numbered(quantity, number, side), 2.0
            elif found:
                wishes[name] = Wish(side or 0, "small" if side and size == "zero" else size)
                sureness[name] = max(mark.probability for mark in found.values())
            used += [span for mark in found.values() for span in mark.spans]
        ordered = {name: wishes[name] for name in sorted(wishes, key=lambda n: -sureness[n])}
        return Reading(ordered, [*_unread(text, used, [n for n in numbers if n not in taken])])

    def _marks(self, text: str, task: str) -> dict[str, dict[str, _Mark]]:
        """For each quantity, each mark as its surest token has it."""
        read, spans = self._encoded(text)
        found: dict[str, dict[str, _Mark]] = {}
        for (mark, values), logits in zip(
            MARKS.items(), self._tagger.marks(read, task), strict=True
        ):
            chances = logits[0].softmax(-1)[..., 1:].numpy()
            for index, name in enumerate(self._tagger.quantities[task]):
                any_value = chances[:, index].sum(1)
                if sure := [pos for pos in np.argsort(-any_value) if any_value[pos] > _SURE[mark]]:
                    value = values[chances[sure, index].max(0).argmax()]
                    where = [spans[pos] for pos in sure]
                    found.setdefault(name, {})[mark] = _Mark(any_value[sure[0]], value, where)
        return found

    @torch.no_grad()
    def _encoded(self, text: str) -> tuple[torch.Tensor, list[Span]]:
        if isinstance(self._embed, MiniLM):
            ((tokens, spans),) = self._embed.tokens([text])
        else:
            tokens, spans = self._tagger.words(text)
        return self._tagger(tokens[None]), spans


def _chance(found: dict[str, _Mark], mark: str) -> float:
    return found[mark].probability if mark in found else 0.0


def _meet(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def _numbered(quantity: Quantity, number: Numeral, side: int | None) -> Wish:
    """A number without a sign takes that of its side, as in "0.3 to the left"."""
    value, beyond = number.value, number.beyond
    if side and not number.signed and quantity.signed and quantity.centre == 0:
        value, beyond = side * value, side * beyond
    if quantity.unit == "rad" and quantity.cuts[-1] == math.pi and abs(value) <= 2 * math.pi:
        value = math.remainder(value, 2 * math.pi)
    return Wish(number=value, beyond=beyond)


def _clauses(text: str) -> Iterator[Span]:
    ends = [0, *(end for match in re.finditer(_CLAUSE_ENDS, text) for end in match.span())]
    return zip(ends[::2], [*ends[1::2], len(text)], strict=True)


def _without_constants(text: str, task: str) -> str:
    """The tagger knows no observation that never varies, and would take one for another."""
    for name in scene(task).constants:
        for start, stop in _clauses(text):
            if re.search(rf"\b{name}\b", text[start:stop]):
                text = text[:start] + " " * (stop - start) + text[stop:]
    return text


def _unread(text: str, used: list[Span], numbers: list[Numeral]) -> Iterator[str]:
    for clause in _clauses(text):
        words = text[slice(*clause)].strip()
        if not any(_meet(clause, span) for span in used):
            if any(map(str.isalnum, words)):
                yield words
            continue
        for number in numbers:
            written = text[number.start : number.stop]
            read = any(_meet(number, span) for span in used)
            # A bare 1 or 2 names a link more often than it is a value.
            is_value = number.unit or re.search(r"\d\.?\d|[3-9]", written)
            if _meet(clause, number) and is_value and not read:
                yield written
