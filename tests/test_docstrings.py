"""Every public name says what each argument is, has an example that runs, and links to a guide."""

import dataclasses
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import mwi

DOCS = Path(__file__).parents[1] / "docs"


def unexplained(function):
    text = inspect.getdoc(function) or ""
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    return [name for name in names if not re.search(rf"^ +\**{name}:|`{name}`", text, re.M)]


@pytest.mark.parametrize("name", mwi.__all__)
def test_every_argument_and_attribute_is_explained(name):
    thing = getattr(mwi, name)
    if not inspect.isclass(thing):
        assert unexplained(thing) == []
        return
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    public = [field.name for field in fields if not field.name.startswith("_")]
    assert [field for field in public if f"    {field}: " not in thing.__doc__] == []
    for key in (key for key in vars(thing) if not key.startswith("_")):
        if inspect.isroutine(member := getattr(thing, key)) and callable(member):
            assert inspect.getdoc(member), key
            assert unexplained(member) == [], key


@pytest.mark.parametrize("name", mwi.__all__)
def test_the_guide_exists(name):
    (link,) = re.findall(r"Guide: \[.+\]\((.+)\)", getattr(mwi, name).__doc__)
    page, _, anchor = link.partition("#")
    headings = re.findall(r"^#+ (.*)", (DOCS / page).read_text("utf-8"), re.M)
    assert anchor in ["", *(re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings)]


@pytest.mark.slow
@pytest.mark.parametrize("name", mwi.__all__)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mwi.worlds.registry.registered", {})
    names = {"mwi": mwi, "np": np, "torch": torch}
    example = doctest.DocTestParser().get_doctest(getattr(mwi, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert failed == 0 < attempted
