import sys
from pathlib import Path

import nbformat
import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))
# Those left out take a minute or two each. `make tutorials` runs them all.
SHORT = [path for path in TUTORIALS if not path.name.startswith(("2-", "6-", "8-", "9-", "11-"))]


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.slow
@pytest.mark.parametrize("path", SHORT, ids=lambda path: path.stem)
def test_a_tutorial_runs(path, tmp_path, monkeypatch):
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
            drawn = sum(any(mark in str(out.data) for mark in marks) for out in captured.outputs)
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
