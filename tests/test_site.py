"""The manual as a site, opened from a folder with no network."""

import shutil
import subprocess
import sys

import pytest

TOO_WIDE = """() => [...document.querySelectorAll("pre > code, .md-typeset__scrollwrap")]
    .filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.textContent.slice(0, 60))"""


@pytest.mark.slow
def test_search_works_and_nothing_is_wider_than_the_window(tmp_path, request):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path]
    subprocess.run(build, cwd=request.config.rootpath, check=True)
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
        for path in sorted(set(tmp_path.rglob("*.html")) - {tmp_path / "404.html"}):
            page.goto(path.as_uri())
            assert page.evaluate(TOO_WIDE) == [], path.name
        page.locator(".md-search__input").press_sequentially("steering range")
        page.wait_for_selector(".md-search-result__link[href*='glossary']", state="attached")
