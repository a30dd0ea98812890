"""The reports' menus, sliders and links, in a browser."""

import shutil

import pytest

import mwi
from mwi.cli import main
from mwi.models.catalogue import DATA
from mwi.studies.html import pages
from mwi.studies.othello import claims
from mwi.studies.poker import replay, replay_page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_default_timeout(120_000)

    def open_page(html):
        (tmp_path / "page.html").write_text(html, "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    assert not errors


def leave_and_come_back(page):
    page.goto("about:blank")
    page.go_back()


def test_the_reservoirs_charts_follow_their_menus_also_after_back(opened, tmp_path):
    assert main(["study", "reservoirs", "--out", str(tmp_path / "r.html")]) == 0
    page = opened((tmp_path / "r.html").read_text("utf-8"))
    page.select_option("#network", "tyson1991")
    page.select_option("#task", "MountainCarContinuous-v0, 57,344 steps")
    leave_and_come_back(page)
    page.wait_for_function("document.getElementById('returns').data?.[0].y[0] == 'tyson1991'")
    assert page.input_value("#network") == "tyson1991"
    assert "never learnt" in page.inner_text("#warning")
    lost, axis = page.evaluate("[genes.data[0].x, genes.layout.xaxis.range]")
    assert max(lost) < 0.001 * axis[1]
    assert page.evaluate("returns.data[0].mode") == "markers"


def test_a_hand_runs_from_its_first_turn_to_the_winner_also_after_back(opened):
    hands = mwi.world("holdem").sample(200, seed=0)
    words = [[hands.world.vocab[token] for token in row] for row in hands.tokens]
    shown = next(n for n, hand in enumerate(words) if {"LOSE", "FOLD"} <= {*hand})
    found = replay.measure("holdem", mwi.load("holdem"), hands[shown], "", 0, probe_hands=60)
    page = opened(replay_page.render(found))
    step = page.locator(".step:visible")
    assert "Turn 1 of" in step.inner_text()
    page.click("#on")
    page.click("#on")
    leave_and_come_back(page)
    assert page.input_value("#turn") == "2"
    assert "Turn 3 of" in step.inner_text()
    page.locator("#turn").press("End")
    assert "The hero loses the showdown. The best hand shown is that of seat" in step.inner_text()


def test_the_contents_and_the_claims_open_what_they_link_to(opened):
    studies = [*map(mwi.load_study, sorted(DATA.glob("studies/classic+iago*/[bg]*.json")))] * 2
    studies.sort(key=lambda study: study.name)
    page = opened(pages.studies("metaothello", studies, claims.verdicts(studies), []))
    open_parts = "[...document.querySelectorAll('body > details[open]')].map((each) => each.id)"
    assert page.evaluate(open_parts) == []
    page.click("nav li:last-child a")
    page.wait_for_function(f"{open_parts}.join() == 'study-3,study-4'")
    page.click("a[href='#study-1']")
    page.wait_for_function(f"{open_parts}.join() == 'study-1,study-3,study-4'")
    assert "untrained model, classic: 0.68" in page.inner_text("table")
