import pkgutil
import re
from pathlib import Path

import pytest

import mwi

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mwi.worlds.registry.registered", {})
    names = {}
    exec("\n".join(examples(page)), names)
    assert names["mwi"] is mwi


def test_every_public_name_is_documented_and_hides_no_module():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in mwi.__all__ if f"mwi.{name}" not in manual] == []
    assert all(callable(getattr(mwi, name)) for name in mwi.__all__)
    assert not set(mwi.__all__) & {module.name for module in pkgutil.iter_modules(mwi.__path__)}
