"""Take the manual's picture of the explorer: python -m scripts.screenshot"""

import tempfile
from pathlib import Path

from tests import lab

CELL = """import mwi
games = mwi.world("classic+nomidflip-6x6").pairs(8, settling=True)[0]
mwi.explore("classic+nomidflip-6x6", games, head_layer=6)"""

with tempfile.TemporaryDirectory() as folder, lab.notebook(Path(folder), [CELL]) as page:
    page.wait_for_selector(".js-plotly-plot .scatterlayer .trace")
    page.locator(".mwi-explorer").screenshot(path="docs/explorer.png")
