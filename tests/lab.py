"""A running JupyterLab, and a real browser on one notebook in it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
from playwright.sync_api import sync_playwright

PATIENCE = 120_000  # ms: the first cell imports torch, and may compile kernels


@contextlib.contextmanager
def notebook(folder, cells):
    """The page, once every cell has been sent to the kernel."""
    made = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    made.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(made, folder / "test.ipynb")
    with _server(folder) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        permissions = ["clipboard-read", "clipboard-write"]
        page = browser.new_page(viewport={"width": 1400, "height": 2600}, permissions=permissions)
        page.set_default_timeout(PATIENCE)
        page.goto(url)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        yield page
        browser.close()


@contextlib.contextmanager
def _server(folder):
    token, places = secrets.token_hex(8), ("CONFIG", "DATA", "RUNTIME")
    private = {f"JUPYTER_{place}_DIR": str(folder / f".{place}") for place in places}
    options = [
        *["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"],
        f"--IdentityProvider.token={token}",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (folder / "lab.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | private, stdout=log, stderr=log
        )
    try:
        while not (
            found := [f for f in folder.glob(".RUNTIME/jpserver-*.json") if f.stat().st_size]
        ):
            assert server.poll() is None, (folder / "lab.log").read_text()
            time.sleep(0.1)
        port = json.loads(found[0].read_text())["port"]
        yield f"http://127.0.0.1:{port}/doc/tree/test.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def answered(widget):
    """Leaves the block once Python has answered what was done in it."""
    before = widget.get_attribute("data-serial")
    yield
    changed = "([w, before]) => w.dataset.serial != before && !w.classList.contains('waiting')"
    widget.page.wait_for_function(changed, arg=[widget.element_handle(), before])
