"""From a click in Chromium to the new prediction in the page, beside one forward pass."""

import json
import statistics
import tempfile
from pathlib import Path

from tests import lab

MODELS, ROUNDS = ("classic", "classic+nomidflip-6x6"), 15
SETUP = """import json, time, torch, mwi
def forward(model, tokens):
    start = time.perf_counter()
    with torch.no_grad():
        model(torch.tensor([tokens]))
    return 1000 * (time.perf_counter() - start)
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
TARGETS = {
    "play a move": "[data-panel=predicted] g:has(.legal)",
    "edit a square": "[data-panel=probed] g:has(.black)",
}

if __name__ == "__main__":
    cells = [SETUP, *map(SHOW.format, MODELS)]
    with tempfile.TemporaryDirectory() as folder, lab.notebook(Path(folder), cells) as page:
        page.wait_for_selector(".js-plotly-plot")
        for index, name in enumerate(MODELS):
            explorer = page.locator(".mwi-explorer").nth(index)
            times = {action: [] for action in ("forward pass", *TARGETS)}
            for _ in range(ROUNDS):
                for action, selector in TARGETS.items():
                    page.wait_for_timeout(300)
                    times[action].append(explorer.locator(selector).first.evaluate(CLICK))
                page.wait_for_timeout(300)
                times["forward pass"].append(json.loads(page.evaluate(RUN, TIME.format(index))))
            medians = {action: statistics.median(found) for action, found in times.items()}
            for action, ms in medians.items():
                print(f"{name}, {action}: {ms:.0f} ms, {ms / medians['forward pass']:.1f} passes")
