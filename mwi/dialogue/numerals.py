"""The numbers in a message, in digits or in words, with their units."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())}
_WORDS |= {word: 20 + 10 * n for n, word in enumerate(_TENS.split())}
_WORD = rf"(?:{'|'.join(_WORDS)})\b"
_FRACTIONS = {"half": 1 / 2, "third": 1 / 3, "quarter": 1 / 4, "tenth": 1 / 10}
_PER_SECOND = r"(?: ?/ ?s(?:ec(?:ond)?)?| (?:per|a|every) sec(?:ond)?)"
_UNITS = {
    rf"(?:°|deg(?:ree)?s?\b){_PER_SECOND}?": ("rad", math.pi / 180),
    rf"rad(?:ian)?s?\b{_PER_SECOND}?": ("rad", 1.0),
    r"rpm\b|(?:revolutions?|turns?) (?:per|a) minute": ("rad/s", math.pi / 30),
    rf"(?:rev(?:olution)?s?|turns?|rotations?){_PER_SECOND}|hz\b": ("rad/s", 2 * math.pi),
    r"(?:revolutions?|turns?)\b": ("rad", 2 * math.pi),
    r"km/h|kph\b|kilomet(?:er|re)s? (?:per|an) hour": ("m", 1 / 3.6),
    r"mph\b|miles? (?:per|an) hour": ("m", 0.44704),
    r"cm\b|centimet(?:er|re)s?\b": ("m", 0.01),
    r"mm\b|millimet(?:er|re)s?\b": ("m", 0.001),
    r"inch(?:es)?\b": ("m", 0.0254),
    r"f(?:ee|oo)?t\b": ("m", 0.3048),
    r"m\b|met(?:er|re)s?\b": ("m", 1.0),
    r"%|per ?cent\b|km\b|miles?\b|yards?\b": ("no unit of ours", 1.0),
}
_NUMBER = re.compile(
    r"(?:(?P<more>(?:more|greater|higher|faster|larger|further) than|at least|above|beyond|"
    r"exceeds|(?<=is )over|>=?) ?|(?P<less>(?:less|smaller|lower|slower) than|at most|below|under|"
    r"within|<=?) ?)?"
    r"(?<![\w.])(?P<number>(?P<sign>[-+]|(?:minus|negative|plus) )?(?:"
    r"(?:(?P<times>\d+(?:\.\d+)?) ?\*? ?)?(?P<pi>pi\b|π)(?: ?(?:/|over) ?(?P<by>[1-9]\d*))?|"
    r"(?P<digits>(?:\d+(?:\.\d+|,\d\d?\b)?|\.\d+)(?:e[-+]?\d+)?)(?:/(?P<over>[1-9]\d*))?|"
    rf"(?:an? |one[ -])?(?P<fraction>{'|'.join(_FRACTIONS)})\b(?: of)?(?: an?\b)?|"
    rf"(?P<words>(?:{_WORD}|a hundred(?: and)?\b|point(?= {_WORD}))"
    rf"(?:[ -](?:{_WORD}|hundred(?: and)?\b|point(?= {_WORD})|and a half\b))*)"
    r"))"
)


class Numeral(NamedTuple):
    start: int
    stop: int
    value: float
    signed: bool
    """Whether a sign was written."""
    beyond: int
    """1 after words such as "more than", and -1 after "less than"."""
    unit: str
    """The unit that `value` has been converted into, if one was written."""

    def fits(self, unit: str) -> bool:
        """Whether it can be the value of a quantity in `unit`. A spin may be given in degrees."""
        return unit.startswith(self.unit)


def numerals(text: str) -> list[Numeral]:
    """Every number in a lower-case text."""
    found = []
    for match in _NUMBER.finditer(text):
        after = text[match.end() :].lstrip(" -")
        units = (unit for pattern, unit in _UNITS.items() if re.match(pattern, after))
        unit, factor = next(units, ("", 1.0))
        sign = -1 if match["sign"] in ("-", "minus ", "negative ") else 1
        beyond = bool(match["more"]) - bool(match["less"])
        value = sign * _size(match) * factor
        if math.isfinite(value):
            found.append(Numeral(*match.span("number"), value, bool(match["sign"]), beyond, unit))
    return found


def _size(match: re.Match[str]) -> float:
    if match["pi"]:
        return math.pi * float(match["times"] or 1) / float(match["by"] or 1)
    if match["digits"]:
        return float(match["digits"].replace(",", ".")) / float(match["over"] or 1)
    if match["fraction"]:
        return _FRACTIONS[match["fraction"]]
    whole, _, decimals = match["words"].replace("-", " ").partition("point")
    value = 0.5 * ("half" in whole)
    for word in whole.split():
        value = value + _WORDS.get(word, 0) if word != "hundred" else max(int(value), 1) * 100
    return value + float(f"0.{''.join(str(_WORDS.get(word, '')) for word in decimals.split())}")
