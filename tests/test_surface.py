"""A program written against any release keeps working: nothing that was public may change."""

import json

import pytest

from tests import surface

RELEASED = {
    f"{path.stem}/{key}": value
    for path in sorted(surface.RELEASES.glob("*.json"))
    for key, value in json.loads(path.read_text("utf-8")).items()
}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    return surface.describe()


def breaks(old, new):
    """The parameters on which a call that fitted `old` could fail, or mean something else."""
    by_name = {name: (kind, default) for name, kind, default in new}
    positional = [name for name, kind, _ in new if kind in BY_POSITION]
    broken = []
    for index, (name, kind, default) in enumerate(old):
        kind_now, default_now = by_name.pop(name, (None, None))
        moved = kind in BY_POSITION and positional[index : index + 1] != [name]
        if moved or kind_now not in (kind, BY_POSITION[1]) or default not in (None, default_now):
            broken.append(name)
    required = [name for name, (kind, d) in by_name.items() if d is None and "VAR" not in kind]
    return broken + required


@pytest.mark.parametrize("key", RELEASED)
def test_what_was_released_is_still_there(today, key):
    _, part, name = key.split("/")
    old, new = RELEASED[key], today[part][name]
    if part == "functions":
        assert breaks(old, new) == []
        return
    assert old.keys() - new.keys() == set()
    for entry, was in old.items():
        if part == "flags":
            now = new[entry]
            assert (now["nargs"], now["default"]) == (was["nargs"], was["default"]), entry
            assert now["choices"] is None or set(was["choices"]) <= set(now["choices"]), entry
        elif was is None:
            assert new[entry] is None, entry
        else:
            assert breaks(was, new[entry]) == [], entry


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda b=1, a=0, *, c=2: None, ["a", "b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
        (lambda a, b=1: None, ["c"]),
    ],
)
def test_a_break_is_noticed(changed, broken):
    released = surface.signature(lambda a, b=1, *, c=2: None)
    assert breaks(released, surface.signature(changed)) == broken
