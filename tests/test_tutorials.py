import functools
import inspect
import sys
from pathlib import Path
from pkgutil import resolve_name

import nbformat
import pytest

from mwi.scoring.tracks.stored import Stored

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))
RUNNABLE = [path for path in TUTORIALS if "from_pretrained(" not in path.read_text("utf-8")]
CAPS = {
    "mwi.align": {"games": 20, "other_games": 20},
    "mwi.evaluate": {"games": 20},
    "mwi.evaluate_probe": {"games": 30},
    "mwi.explain_neurons": {"games": 60, "groups": 60},
    "mwi.score_dictionary": {"games": 40},
    "mwi.score_edits": {"n": 8},
    "mwi.study": {"n": 12},
    "mwi.train_model": {"steps": 12},
    "mwi.train_sae": {"samples": 20_000},
    "mwi.worlds.othello.world.Othello.pairs": {"n": 32},
}
"""The most that these arguments may be, or hold, here. `make tutorials` runs each one in full."""
ROWS_OF_A_TASK = 100


def capped(function, caps):
    @functools.wraps(function)
    def smaller(*arguments, **options):
        call = inspect.signature(function).bind(*arguments, **options)
        for name in caps.keys() & call.arguments.keys():
            given, most = call.arguments[name], caps[name]
            call.arguments[name] = min(given, most) if isinstance(given, int) else given[:most]
        return function(*call.args, **call.kwargs)

    assert caps.keys() <= inspect.signature(function).parameters.keys()
    return smaller


@pytest.fixture
def less_work(monkeypatch):
    for name, caps in CAPS.items():
        monkeypatch.setattr(name, capped(resolve_name(name), caps))
    whole = Stored.split

    def first_rows(task, split):
        return {key: rows[:ROWS_OF_A_TASK] for key, rows in whole(task, split).items()}

    monkeypatch.setattr(Stored, "split", first_rows)
    monkeypatch.setattr("mwi.worlds.registry.registered", {})


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.slow
@pytest.mark.parametrize("path", RUNNABLE, ids=lambda path: path.stem)
def test_a_tutorial_runs(path, tmp_path, monkeypatch, less_work):
    """In this process's IPython: a kernel for each would spend its time importing torch."""
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr("plotly.io.renderers.default", "plotly_mimetype")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    shell = InteractiveShell.instance()
    try:
        for cell in code_cells(path):
            with capture_output() as captured:
                shell.run_cell(cell.source).raise_error()
            marks = ("application/vnd.plotly.v1+json", "mwi-still")
            shown = [str(out.data) for out in captured.outputs if not out.update]
            drawn = sum(any(mark in data for mark in marks) for data in shown)
            assert drawn == sum("image/png" in out.get("data", {}) for out in cell.outputs)
    finally:
        shell.reset()
        InteractiveShell.clear_instance()


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_is_stored_with_pictures_and_without_this_machines_paths(path):
    cells, text = code_cells(path), path.read_text("utf-8")
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert all(words in text for words in ("image/png", "## Exercise", "### Solution"))
    assert not any(place in text for place in ("site-packages", "/tmp/", "/home/"))
