"""From a click in Chromium to the new prediction in the page, beside one forward pass."""

import json
import statistics
import tempfile
from pathlib import Path

from tests import lab

MODELS, ROUNDS = ("classic", "classic+nomidflip-6x6"), 9
SETUP = """import json, time, timeit, torch, mwi
torch.set_num_threads(1)  # the other core is the browser's
@torch.no_grad()
def forward(model, tokens):
    time.sleep(0.2)  # while JupyterLab redraws itself as busy, a pass is much slower
    times = timeit.repeat(lambda: model(torch.tensor([tokens])), number=1, repeat=5)
    return 1000 * sorted(times)[2]
explorers = []"""
SHOW = "explorers.append(mwi.explore({!r})); explorers[-1]"
TIME = "print(json.dumps(forward(explorers[{0}]._view.model, explorers[{0}]._view.prefix)))"

CLICK = """(square) => new Promise((done) => {
    const start = performance.now();
    const stop = () => requestAnimationFrame(() => done(performance.now() - start));
    const options = {attributeFilter: ["data-serial"]};
    new MutationObserver(stop).observe(square.closest(".mwi-explorer"), options);
    square.dispatchEvent(new MouseEvent("click", {bubbles: true}));
})"""
RUN = """async (code) => {
    const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
    const future = kernel.requestExecute({code});
    let text = "";
    future.onIOPub = (message) => { text += message.content.text ?? ""; };
    await future.done;
    return text;
}"""
NOTHING = f"""async () => {{
    const start = performance.now();
    await ({RUN})("");
    return performance.now() - start;
}}"""
TARGETS = {
    "play a move": "[data-panel=true] [data-square={legal}]",
    "edit a square": "[data-panel=probed] g:has(.black, .white)",
}

if __name__ == "__main__":
    cells = [SETUP, *map(SHOW.format, MODELS)]
    with tempfile.TemporaryDirectory() as folder, lab.notebook(Path(folder), cells) as page:
        page.wait_for_selector(".js-plotly-plot")
        page.set_viewport_size({"width": 1400, "height": 900})
        for index, name in enumerate(MODELS):
            explorer = page.locator(".mwi-explorer").nth(index)
            explorer.scroll_into_view_if_needed()
            for action, selector in TARGETS.items():
                clicks, passes, empty = [], [], []
                for _ in range(ROUNDS):
                    page.wait_for_timeout(300)
                    while not explorer.locator("g:has(.legal)").count():  # only a pass is legal
                        explorer.locator("[data-panel=predicted] button").evaluate(CLICK)
                    legal = explorer.locator("g:has(.legal)").first.get_attribute("data-square")
                    square = explorer.locator(selector.format(legal=legal)).first
                    clicks.append(square.evaluate(CLICK))
                    assert not explorer.locator(".status").text_content()
                    page.wait_for_timeout(300)
                    passes.append(json.loads(page.evaluate(RUN, TIME.format(index))))
                    page.wait_for_timeout(300)
                    empty.append(page.evaluate(NOTHING))
                click, one, floor = map(statistics.median, (clicks, passes, empty))
                print(
                    f"{name}, {action}: {click:.0f} ms, which is {click / one:.1f} passes of "
                    f"{one:.0f}; an empty request to the kernel takes {floor:.0f}",
                    flush=True,
                )
