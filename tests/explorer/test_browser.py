"""Screenshots are left in the test's temporary folder."""

import shutil

import numpy as np
import pytest

import mwi
from tests import lab

pytestmark = pytest.mark.slow
CELLS = [
    "import mwi\nmwi.explore('classic+nomidflip-6x6', move=0)",
    "hands = mwi.world('holdem').sample(40)\n"
    "mwi.explore('holdem', hands[hands.target('belief_buckets').mask.sum(1) > 3])",
    "mwi.explore(mwi.load_agent('weimann2004', 'CartPole-v1'), step=40)",
    "import torch\n"
    "class Markup(mwi.World):\n"
    "    vocab = ('<img src=x onerror=window.hit=1>', '<b>b</b>')\n"
    "    sample = target = None\n"
    "net = torch.nn.Sequential(torch.nn.Embedding(2, 4), torch.nn.Linear(4, 2))\n"
    "mwi.explore(mwi.wrap(net, ['0']), Markup().from_tokens([0, 1]))",
    "model, world = mwi.load('classic+nomidflip-6x6'), mwi.world('classic+nomidflip-6x6')\n"
    "pairs = world.pairs(8, settling=True)\n"
    "own = (world.only_in(name, *pairs) for name in ('nomidflip', 'classic'))\n"
    "edges = mwi.patch_edges(model, *pairs, mwi.logit_difference(model, *own))\n"
    "mwi.explore(model, pairs[0], circuit=edges.top(25), corrupt=pairs[1])",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def page(folder):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on PATH")
    with lab.notebook(folder, CELLS) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.locator(".mwi-explorer >> nth=4").or_(
            page.locator("[data-mime-type$=error]")
        ).first.wait_for()
        yield page
        assert errors == []


def widget(page, index):
    return page.locator(".mwi-explorer").nth(index)


def predicted(explorer):
    tips = explorer.locator("[data-panel=predicted] g > title").all_text_contents()
    return np.array([float(tip.split()[1].rstrip("%")) / 100 for tip in tips])


def test_play_edit_steer_and_copy(page, folder):
    explorer, model = widget(page, 0), mwi.load("classic+nomidflip-6x6")
    world = mwi.world("classic+nomidflip-6x6")
    game = world.sample(1, seed=5)[0].tensor()[:, :12]
    for token in game[0]:
        with lab.answered(explorer):
            explorer.locator(f"[data-panel=true] [data-square={world.vocab[token]}]").click()
    played = predicted(explorer)
    np.testing.assert_allclose(played, model(game)[0, -1].softmax(-1)[1:-1].detach(), atol=1e-3)

    with lab.answered(explorer):
        explorer.locator("[data-panel=true] [data-square=c3]").click()
    assert "not a legal move" in explorer.locator(".status").text_content()
    with lab.answered(explorer):
        explorer.locator("[data-panel=probed] [data-square=c3]").click()
    assert abs(predicted(explorer) - played).max() > 0.01
    with lab.answered(explorer):
        explorer.locator("[name=head_layer]").select_option("6")
    box = explorer.locator("[name=steer]").bounding_box()
    with lab.answered(explorer):
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + box["height"] / 2, steps=8)
        page.mouse.up()

    explorer.locator(".copy").click()
    explorer.get_by_text("Copied.").wait_for()
    code, names = page.evaluate("navigator.clipboard.readText()"), {}
    assert f"strength={float(explorer.locator('[name=steer]').input_value())}" in code
    exec(code.rpartition("\n")[0], names)
    np.testing.assert_allclose(predicted(explorer), names["probs"][1:-1].detach(), atol=1e-3)
    explorer.locator(".js-plotly-plot .scatterlayer .trace >> nth=1").wait_for()
    explorer.screenshot(path=folder / "othello.png")

    with lab.answered(explorer):
        explorer.locator("[name=move]").fill("5")
    with lab.answered(explorer):
        explorer.press("ArrowLeft")
    assert explorer.locator("[data-panel=true] :is(.black, .white)").count() == 8


def test_a_hand_is_scrubbed_by_its_tokens(page, folder):
    explorer = widget(page, 1)
    explorer.locator(".js-plotly-plot >> nth=2").wait_for()
    explorer.screenshot(path=folder / "poker.png")
    with lab.answered(explorer):
        explorer.locator(".tokens button").nth(3).click()
    assert explorer.locator("[name=move]").input_value() == "4"
    explorer.locator(".js-plotly-plot >> nth=0").wait_for(state="detached")
    explorer.get_by_text("not trained to predict").wait_for()


def test_a_gene_is_knocked_out(page, folder):
    explorer = widget(page, 2)
    with lab.answered(explorer):
        explorer.locator("[name=knock_out]").select_option("Bmal1 mRNA")
    explorer.locator(".key >> text=knocked out >> nth=2").wait_for()
    explorer.screenshot(path=folder / "agent.png")
    assert "They differ in" in explorer.locator("p").nth(1).text_content()


def test_a_users_token_names_stay_text(page):
    explorer = widget(page, 3)
    explorer.locator(".ytick >> text=<b>b</b>").wait_for()
    assert explorer.locator(".tokens button").first.text_content().startswith("<img")
    assert page.evaluate("window.hit") is None


def test_the_prediction_follows_an_edge_that_is_switched_off(page, folder):
    explorer = widget(page, 4)
    before = predicted(explorer)
    with lab.answered(explorer):
        explorer.locator("[data-edge='m6->m7'] .reach").dispatch_event("click")
    assert abs(predicted(explorer) - before).max() > 0.005
    with lab.answered(explorer):
        explorer.locator("[data-node=m6]").click()
    assert "m6" in explorer.locator("[data-panel=written] figcaption").text_content()
    explorer.screenshot(path=folder / "circuit.png")


def test_in_a_narrow_window_the_charts_fit_and_stand_near_their_sliders(page, folder):
    with lab.answered(widget(page, 1)):
        widget(page, 1).locator("[name=game]").fill("1")
    page.set_viewport_size({"width": 720, "height": 5000})
    fits = """() => [...document.querySelectorAll('.mwi-explorer .main-svg')].every(
        (chart) => chart.getBoundingClientRect().right <= 720)"""
    page.wait_for_function(fits)
    for index in range(3):
        explorer = widget(page, index)
        explorer.locator(".js-plotly-plot").first.wait_for()
        areas = explorer.locator(".nsewdrag").all()
        assert min(area.bounding_box()["width"] for area in areas) > 80
        explorer.screenshot(path=folder / f"narrow-{index}.png")
        slider = explorer.locator("[name=move], [name=step]").bounding_box()
        charts = explorer.locator(".charts").bounding_box()
        assert charts["y"] + charts["height"] - slider["y"] < 800
    assert page.locator(".mwi-still:visible").count() == 0


def test_a_restart_is_shown_and_a_reopened_notebook_has_stills(page, folder):
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    widget(page, 0).get_by_text("has stopped").wait_for()
    page.reload()
    page.locator(".mwi-still:visible >> nth=2").wait_for()
    page.get_by_text("Error displaying widget").first.wait_for(state="attached")
    assert page.locator(":text('Error displaying widget'):visible").count() == 0
    page.screenshot(path=folder / "reopened.png")

    page.evaluate("""() => {
        jupyterapp.shell.currentWidget.content.activeCellIndex = 0;
        jupyterapp.commands.execute('notebook:run-cell');
    }""")
    with lab.answered(widget(page, 0)):
        widget(page, 0).locator("[name=move]").fill("6")
    widget(page, 0).locator(".js-plotly-plot").wait_for()
