"""Take the README's picture from the report that `make demo` writes."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.goto(Path("report.html").absolute().as_uri())
    page.wait_for_selector("#game .slider-container")
    page.locator("#game").screenshot(path="docs/report.png")
