"""The measurements of `mwi report`, edits aside, beside one forward pass over the same games.

python -m benchmarks.report
"""

import time
from unittest.mock import patch

import torch

import mwi
from mwi.studies.othello import report

torch.set_num_threads(1)
model, games = mwi.load("classic"), mwi.world("classic").sample(2000, seed=0)
with patch.object(report, "score_edits", return_value=None), torch.no_grad():
    report.measure("classic", games[:20], "")  # imports and compiles
    began = time.process_time()
    for batch in games.tensor().split(32):
        model(batch)
    forward, began = time.process_time() - began, time.process_time()
    report.measure("classic", games, "")
    whole = time.process_time() - began
print(f"forward pass {forward:.0f} CPU s; report {whole:.0f} CPU s; {whole / forward:.1f} passes")
