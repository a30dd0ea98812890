"""Execute tutorials and keep their outputs: python scripts/run_tutorials.py [NOTEBOOK...]

GitHub shows neither widgets nor plotly's figures, so each figure is stored as a picture.
"""

import shutil
import sys
import tempfile
import time
from base64 import b64encode
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import Page, sync_playwright
from plotly.offline import get_plotlyjs

from mwi.store import write_bytes

FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"
DRAW = """figure => Plotly.toImage(
    figure, {width: figure.layout.width ?? 800, height: figure.layout.height ?? 380}
)"""


def kept(output: nbformat.NotebookNode, page: Page) -> bool:
    """Progress bars, notices and live widgets are of one run, and are dropped."""
    data = output.get("data", {})
    if FIGURE in data:
        output.data = {"image/png": page.evaluate(DRAW, data[FIGURE]).partition(",")[2]}
        output.data["text/plain"] = "<figure>"
    if "mwi-still" in data.get("text/html", ""):
        page.evaluate("html => { document.body.innerHTML = html }", data.pop("text/html"))
        data["image/png"] = b64encode(page.locator(".mwi-still").screenshot()).decode()
    passing = output.get("name") == "stderr" or "progress" in output.get("metadata", {})
    return WIDGET not in data and not passing


class Client(NotebookClient):
    def _update_display_id(self, display_id: str, msg: dict[str, object]) -> None:
        """An explorer's picture stays as its own cell drew it, whatever a later cell sets."""


with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.add_script_tag(content=get_plotlyjs())
    for path in map(Path, sys.argv[1:] or sorted(Path("tutorials").glob("*.ipynb"))):
        notebook, start = nbformat.read(path, 4), time.monotonic()
        client = Client(notebook, record_timing=False, store_widget_state=False)
        client.execute(cwd=scratch)
        print(f"{path}: {time.monotonic() - start:.0f} s", flush=True)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if kept(output, page)]
        write_bytes(path, f"{nbformat.writes(notebook)}\n".encode())
