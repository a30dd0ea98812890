"""Screenshots are left in the test's temporary folder."""

import json
import re
import shutil
from urllib.parse import unquote

import nbformat
import numpy as np
import pytest

import mwi
from tests import lab

pytestmark = pytest.mark.slow
CELLS = [
    "import mwi.explorer.tokens\n"
    "mwi.explorer.tokens._FIT_TOKENS = 1500  # rules are then fitted in a second\n"
    "mwi.explore('classic+nomidflip-6x6', move=0)",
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
    "lesioned, probe = mwi.load(world.name), mwi.load_probe(world.name, 'board').crossed()\n"
    "c = mwi.circuit(model, [(layer, 0) for layer in range(8)])\n"
    "c = mwi.circuit(model, ['m6->m7', *c.edges[::14]])\n"
    "pairs = world.pairs(8, settling=True)\n"
    "explorer = mwi.explore(lesioned, pairs[0], probe=probe, circuit=c, corrupt=pairs[1])\n"
    "lesioned.blocks[5].mlp.W_out.data.zero_()\n"
    "explorer.set()",
    "import time\nfor _ in mwi.inputs.row_batches(2, 1, 'waiting'): time.sleep(1.2)",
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


def run(page, code):
    """What `code` prints in the notebook's kernel."""
    return page.evaluate(
        """async (code) => {
            const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
            const future = kernel.requestExecute({code});
            let text = "";
            future.onIOPub = ({content}) => { text += content.text ?? content.evalue ?? ""; };
            await future.done;
            return text;
        }""",
        code,
    )


def copied(explorer):
    explorer.locator(".copy").click()
    explorer.get_by_text("Copied.").wait_for()
    return explorer.page.evaluate("navigator.clipboard.readText()")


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

    code, names = copied(explorer), {}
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
        explorer.locator("[data-panel=tokens] button").nth(3).click()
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
    assert explorer.locator("[data-panel=predicted] .before").count() > 0
    explorer.screenshot(path=folder / "circuit.png")

    code = copied(explorer).rpartition("\n")[0]
    assert "explored_model = lesioned" in code
    probs = json.loads(run(page, f"{code}\nprint(probs.tolist())"))
    np.testing.assert_allclose(predicted(explorer), probs[1:-1], atol=1e-3)
    with lab.answered(explorer):
        explorer.get_by_text("Switch all edges on").click()
    np.testing.assert_array_equal(predicted(explorer), before)


def test_a_predicted_move_opens_its_graph_and_a_node_its_neurons(page, folder):
    explorer = widget(page, 0)
    with lab.answered(explorer):
        explorer.locator("[data-panel=predicted] g:has(.legal)").first.click()
    move = explorer.locator("g:has(.explained)").get_attribute("data-square")
    assert move in explorer.locator(".graph figcaption").text_content()
    node = explorer.locator("[data-node^=neuron] text").first
    with lab.answered(explorer):
        node.click()
    assert "R²" in explorer.locator(".listing tr", has_text=node.text_content()).first.inner_text()
    explorer.screenshot(path=folder / "explained.png")
    with lab.answered(explorer):
        explorer.get_by_text("Close the graph").click()
    assert explorer.locator(".graphs figure").count() == 0


@pytest.mark.parametrize("width", [1400, 640])
def test_a_graph_is_legible_and_on_one_screen_with_the_prediction(page, width):
    explorer = widget(page, 4)
    page.set_viewport_size({"width": width, "height": 900})
    explorer.scroll_into_view_if_needed()
    parts = "[data-panel=predicted]", ".scrolls", "[data-node=m7] text"
    board, graph, label = (explorer.locator(part).bounding_box() for part in parts)
    page.set_viewport_size({"width": 1400, "height": 5000})
    bottom = max(box["y"] + box["height"] for box in (board, graph))
    assert bottom - min(board["y"], graph["y"]) < 800
    assert label["height"] >= 12
    assert label["x"] + label["width"] < graph["x"] + graph["width"] <= width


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


def check_the_still(page, marks):
    """That of the circuit's view, as the test below leaves it."""
    still = page.locator(".mwi-still:visible").nth(4)
    still.wait_for()
    words = " ".join(still.inner_text().split())
    assert all(x in words for x in ("game 3", "a6.h0 scaled by 0, a1 set to", "into a value"))
    pictures = still.locator("img").all()
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth)")
    drawn = {x.get_attribute("alt"): unquote(x.get_attribute("src")) for x in pictures}
    assert re.findall(r'"probs" r="(.*?)"', drawn["predicted and legal moves"]) == marks
    assert any(">m7</text>" in picture for picture in drawn.values())
    assert page.locator(":text('Error displaying widget'):visible").count() == 0


def test_a_reopened_notebook_shows_the_view_that_was_saved_whether_or_not_it_is_trusted(
    page, folder
):
    explorer = widget(page, 4)
    with lab.answered(explorer):
        explorer.locator("[name=game]").fill("3")
        explorer.locator("[name=head_layer]").select_option("6")
        explorer.locator("[name=scale]").fill("0")
    with lab.answered(explorer):
        explorer.locator("[data-panel=probed] [data-square=a1]").click()
    marks = [x.get_attribute("r") for x in explorer.locator("[data-panel=predicted] .probs").all()]
    run(page, "")  # the still follows the live view
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    saved = nbformat.read(folder / "test.ipynb", 4)
    assert [output.data for output in saved.cells[-1].outputs] == [{"text/plain": ""}]  # a bar
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    widget(page, 0).get_by_text("has stopped").wait_for()

    saved.cells[0].source += "  # which a colleague's Jupyter has not signed"
    nbformat.write(saved, folder / "shared.ipynb")
    own = page.url
    page.goto(own.replace("test.ipynb", "shared.ipynb"))
    check_the_still(page, marks)
    assert page.locator(".jp-OutputArea style").count() == 0  # so it was not trusted
    page.screenshot(path=folder / "untrusted.png")

    page.goto(own)
    page.get_by_text("Error displaying widget").first.wait_for(state="attached")
    check_the_still(page, marks)
    page.screenshot(path=folder / "reopened.png")

    page.evaluate("""() => {
        jupyterapp.shell.currentWidget.content.activeCellIndex = 0;
        jupyterapp.commands.execute('notebook:run-cell');
    }""")
    with lab.answered(widget(page, 0)):
        widget(page, 0).locator("[name=move]").fill("6")
    widget(page, 0).locator(".js-plotly-plot").wait_for()
