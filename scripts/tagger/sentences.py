"""Labelled sentences, drawn from `grammar.toml`. To see some: python scripts/tagger/sentences.py

A rule is a list of alternatives, one a line or with `|` between them. In an alternative:

    3* text      it is drawn three times as often as the others
    <name>       another rule. `digits` and `whole` are numbers, and `name` is the quantity's name
    (a|b|)       one of a, b and nothing
    _ [ ]        a space that is kept at an end, and round brackets
    item{...}    labels and settings for that rule or bracket, with `;` between them

    {-l}         its words give the present quantity a side (- +), a size (0 s m l) or a number (#)
    {cos:+l, sin:0}   likewise, for quantities that are named
    {@a&~b}      inside it the present quantities are a, and b with its sides exchanged
    {@a/b}       inside it a takes the sides, and b the sizes and numbers
    {@~}         inside it the sides are exchanged
    {@any rate}  the present quantity is one of the task's rates. Also `any place`, and `any`
    {go=tipping} inside it one rule stands for another; {$x=ball x} does so for a quantity
"""

from __future__ import annotations

import random
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mwi.dialogue.quantities import SIZES
from mwi.dialogue.scenes import DESCRIBED, scene

_GRAMMAR = tomllib.loads(Path(__file__).with_name("grammar.toml").read_text(encoding="utf-8"))
_MARKS: dict[str, tuple[str, Any]] = {"-": ("side", -1), "+": ("side", 1), "#": ("number", True)}
_MARKS |= {sign: ("size", size) for sign, size in zip("0sml", SIZES, strict=True)}
_LONGEST = 170


class Label(NamedTuple):
    quantity: str
    mark: str
    value: Any


Word = tuple[str, frozenset[Label]]


class Sentence(NamedTuple):
    text: str
    task: str | None
    """None if it describes nothing."""
    labels: list[tuple[int, int, Label]]
    """Each with where its words start and stop."""


def sentence(task: str | None, rng: random.Random) -> Sentence:
    while True:
        drawn = _Draw(task, rng).expand("<message>" if task else "<nothing>", {}, frozenset())
        words = _roughened(_words(drawn), rng)
        text, labels = "", []
        for word, found in words:
            labels += [(len(text), len(text) + len(word.strip()), label) for label in found]
            text += word
        if len(text) <= _LONGEST and _consistent({label for *_, label in labels}):
            return Sentence(text.strip(), task, labels)


class _Draw:
    def __init__(self, task: str | None, rng: random.Random) -> None:
        self._rules, self._rng = _GRAMMAR["any"] | _GRAMMAR.get(task or "", {}), rng
        self._quantities = scene(task).quantities if task else {}

    def expand(
        self, rule: str, scope: dict[str, str], labels: frozenset[Label], bracket: bool = False
    ) -> Iterator[Word]:
        weights, alternatives = _alternatives(rule, bracket)
        for body, settings in self._rng.choices(alternatives, weights)[0]:
            inner, found = dict(scope), labels
            for setting in filter(None, map(str.strip, settings.split(";"))):
                if "=" in setting:
                    inner.update([setting.split("=")])
                elif setting.startswith("@"):
                    inner["@"] = self._bound(setting[1:], scope)
                else:
                    found |= {*self._labels(setting, inner)}
            if body.startswith("<"):
                yield from self.expand(self._rule(body[1:-1], inner), inner, found)
            elif body.startswith("("):
                yield from self.expand(body[1:-1], inner, found, bracket=True)
            else:
                yield re.sub(r"_(?!dot)", " ", body).replace("[", "(").replace("]", ")"), found

    def _rule(self, name: str, scope: dict[str, str]) -> str:
        if name == "digits":
            return f"{10 ** self._rng.uniform(-2, 1):.{self._rng.choice([1, 1, 2, 3])}f}"
        if name == "whole":
            return str(self._rng.choice([*range(1, 10), self._rng.randrange(10, 181, 5)] * 2))
        if name == "name":
            return self._rules.get("names", {}).get(scope["@"]) or self._name(scope["@"])
        return self._rules[scope.get(name, name)]

    def _name(self, quantity: str) -> str:
        """The ways to say a name that the grammar does not list."""
        name = quantity.replace(" spin", " (2* spin|angular velocity|rotation speed)")
        name = name.replace("velocity", "(2* velocity|speed)", "spin" not in quantity)
        name = name.replace("hind", "(2* hind|back|rear)").replace(" cos", " (cos|cosine)")
        name = re.sub(r" sin$", " (sin|sine)", name)
        if re.search("(thigh|shin|foot|knee|elbow|wrist|joint|knuckle|pitch)$", quantity):
            name += "(|| angle)"
        return f"(2* |<owner>('s|) ){name}"

    def _bound(self, binding: str, scope: dict[str, str]) -> str:
        if binding == "~":
            return re.sub("(^|&)(~?)", lambda m: m[1] + "~" * (not m[2]), scope["@"])
        if binding.startswith("any"):
            rates = {"any": (True, False), "any rate": (True,), "any place": (False,)}[binding]
            names = self._rules.get("names", self._quantities)
            fit = [name for name in names if self._quantities[name].is_rate in rates]
            return self._rng.choice(fit or [*names])
        return scope.get(binding, binding)

    def _labels(self, setting: str, scope: dict[str, str]) -> Iterator[Label]:
        for part in setting.split(","):
            binding, _, signs = part.strip().rpartition(":")
            halves = (scope.get(binding, binding) or scope["@"]).split("/")
            for mark, value in map(_MARKS.__getitem__, signs):
                for name in halves[0 if mark == "side" else -1].split("&"):
                    if name.lstrip("~") not in self._quantities:
                        raise ValueError(f"the grammar labels an unknown quantity {name!r}")
                    exchanged = mark == "side" and name.startswith("~")
                    yield Label(name.lstrip("~"), mark, -value if exchanged else value)


@cache
def _alternatives(rule: str, bracket: bool) -> tuple[list[int], list[list[tuple[str, str]]]]:
    """Their weights, and each one's items with what is in their braces."""
    texts, depth = [""], 0
    for character in rule.strip("\n"):
        depth += (character == "(") - (character == ")")
        if character in "|\n" and not depth:
            texts.append("")
        else:
            texts[-1] += character
    weights, alternatives = [], []
    for text in texts:
        weight, body = re.findall(r"^(?:(\d+)\* ?)?(.*)", text if bracket else text.strip())[0]
        weights.append(int(weight or 1))
        alternatives.append([*_items(body)])
    return weights, alternatives


def _items(text: str) -> Iterator[tuple[str, str]]:
    while text:
        if text[0] == "(":
            ends = (i + 1 for i, c in enumerate(text) if c == ")")
            stop = next(i for i in ends if text[:i].count("(") == text[:i].count(")"))
        elif plain := re.match(r"<\w+>|[^<({]+", text):
            stop = plain.end()
        else:
            raise ValueError(f"the grammar cannot be read at {text!r}")
        braces = re.match(r"\{(.*?)\}", text[stop:])
        yield text[:stop], braces[1] if braces else ""
        text = text[stop + (braces.end() if braces else 0) :]


def _words(pieces: Iterator[Word]) -> list[Word]:
    """A word keeps the one space that follows it."""
    words: list[Word] = []
    for text, labels in pieces:
        for word in re.findall(r"\S+|\s", text):
            if words and (word.isspace() or word[0] == ","):
                words[-1] = words[-1][0].rstrip() + " " * word.isspace(), words[-1][1]
            if not word.isspace():
                words.append((word, labels))
    return words


def _roughened(words: list[Word], rng: random.Random) -> list[Word]:
    """As people write: in another tense, in a telegram's style, with contractions or with slips."""
    tense, terse, short = rng.choice([*[""] * 7, "s", "s", "ed"]), rng.random() < 0.1, rng.random()
    found: list[Word] = []
    for word, labels in words:
        bare, before = word.strip(), found[-1][0] if found else ""
        if terse and bare in ("the", "is", "a", "are") and word != bare:
            continue
        if tense and before == "is " and re.fullmatch(r"[a-z]{3,}ing", bare):
            found.pop()
            word = word.replace(bare, _inflected(bare[:-3], tense))
        elif bare == "is" and short < 0.12 and before[:-1].isalpha():
            found[-1], word = (before.rstrip(), found[-1][1]), word.replace("is", "'s")
        elif len(bare) > 4 and bare.isalpha() and rng.random() < 0.012:
            i = rng.randrange(1, len(bare) - 1)
            word = word[:i] + rng.choice([word[i + 1] + word[i], word[i + 1]]) + word[i + 2 :]
        found.append((word, labels))
    return found


def _inflected(stem: str, tense: str) -> str:
    if tense == "ed":
        return f"{stem}ed"
    if re.search(r"([pnt])\1$", stem):
        return f"{stem[:-1]}s"
    silent_e = re.search(r"([cvzs]|[^n]g|[tdbpk]l|[sc]h|[^aeiou][aiou][tdnk])$", stem)
    return f"{stem}es" if silent_e else f"{stem}s"


def _consistent(labels: set[Label]) -> bool:
    """No quantity has two sides or two sizes, but "upright, a hair to the left" may be said."""
    values = {(name, mark, "small" if value == "zero" else value) for name, mark, value in labels}
    return len(values) == len({value[:2] for value in values})


if __name__ == "__main__":
    for task in [*DESCRIBED, None] * 3:
        drawn = sentence(task, random.Random())
        print(drawn.text, sorted({"{} {}: {}".format(*label) for *_, label in drawn.labels}))
