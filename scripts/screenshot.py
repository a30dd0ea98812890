"""Take the manual's picture of the explorer: python -m scripts.screenshot"""

import tempfile
from pathlib import Path

from tests import lab

CELL = """import mwi
games = mwi.world("classic+nomidflip-6x6").sample(200, seed=0)
posterior = games.labels("posterior")[..., 1]
settling = games[(posterior[:, 12] < 1) & (posterior[:, 16] == 1)]
mwi.explore("classic+nomidflip-6x6", settling, move=22, head_layer=6)"""

with tempfile.TemporaryDirectory() as folder, lab.notebook(Path(folder), [CELL]) as page:
    page.wait_for_selector(".js-plotly-plot .scatterlayer .trace")
    page.locator(".mwi-explorer").screenshot(path="docs/explorer.png")
