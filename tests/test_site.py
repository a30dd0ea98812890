"""The manual as a site, opened from a folder with no network."""

import re
import shutil
import subprocess
import sys

import pytest

TOO_WIDE = """() => [...document.querySelectorAll("pre > code, .md-typeset__scrollwrap")]
    .filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.textContent.slice(0, 60))"""
WRAPPING = """() => [...document.querySelectorAll(".language-text code, .output td")]
    .map((e) => getComputedStyle(e).whiteSpace)"""


@pytest.mark.slow
def test_search_works_and_nothing_is_wider_than_the_window(tmp_path, request):
    build = [sys.executable, "-m", "scripts.build_site", tmp_path]
    subprocess.run(build, cwd=request.config.rootpath, check=True)
    api, guide, tutorial = (
        next(tmp_path.glob(name)).read_text("utf-8")
        for name in ("api.html", "probes.html", "tutorials/1-*.html")
    )
    returned = re.findall(r"(?s)Returns:<.*?<tbody>(.*?)</tbody>", api)
    assert {table.count("<tr") for table in returned} == {1}
    assert 'href="api.html#mwi.hooks.probes.training.train_probe"' in guide.replace("./", "")
    assert (tmp_path / "tutorials" / re.findall(r'href="([^"]*\.ipynb)"', tutorial)[0]).is_file()
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
        for path in sorted(set(tmp_path.rglob("*.html")) - {tmp_path / "404.html"}):
            page.goto(path.as_uri())
            assert page.evaluate(TOO_WIDE) == [], path.name
        page.locator(".md-search__button").click()
        page.locator("input:focus").press_sequentially("steering range")
        page.locator("li a", has_text="Glossary").filter(has_text="steering").first.wait_for()

        page.set_viewport_size({"width": 720, "height": 900})
        page.goto(next(tmp_path.glob("tutorials/6-*.html")).as_uri())
        assert set(page.evaluate(WRAPPING)) == {"pre", "nowrap"}
