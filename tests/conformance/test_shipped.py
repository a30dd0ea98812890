"""What a user of the shipped models does, on whichever transformer-lens is installed."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import mwi
from mwi.cli import main
from mwi.hooks.engine.transformer import shortcut


@pytest.mark.parametrize("name", ["classic-6x6", "holdem"])
def test_both_loaders_give_the_same_model_fused_pass_and_control(name):
    tokens = mwi.world(name).sample(2).tensor()
    loaded, bridge = mwi.load(name), mwi.load_bridge(name)
    for one, other in [(loaded, bridge), (mwi.untrained(loaded), mwi.untrained(bridge))]:
        torch.testing.assert_close(one(tokens), other(tokens), atol=2e-4, rtol=1e-4)
        assert shortcut(one, tokens[:1], "z")
        assert shortcut(other, tokens[:1], "z")


def test_a_probes_controls_are_the_same_through_both_loaders(stored, games):
    one, other = (
        mwi.evaluate_probe(load(stored), games, "board").df["value"].to_numpy()
        for load in (mwi.load, mwi.load_bridge)
    )
    assert one == pytest.approx(other, abs=2e-3)


def test_a_report_a_study_the_explorer_and_a_grid(stored, games, tmp_path, capsys):
    options = ["--sample=6", "--probe-games=20", "--json", f"--out={tmp_path}/report.html"]
    assert main(["report", "classic-6x6", *options]) == 0
    found = json.loads(capsys.readouterr().out)
    assert min(found["alpha"], found["error_removed"] + 0.4, max(found["probe_accuracy"])) > 0.97
    (study,) = mwi.run_grid([{"model": str(stored), "studies": ["quality"], "n": 12}], tmp_path)
    assert study.settings["fingerprint"] == mwi.load(stored).card["fingerprint"]
    assert "mwi.load('classic-6x6')" in mwi.explore("classic-6x6", games).code.replace('"', "'")


@pytest.mark.gpu
def test_the_worlds_tools_and_a_study_give_the_same_on_a_gpu(games, probe):
    found = []
    for device in ("cpu", "cuda"):
        model = mwi.load("classic+nomidflip-6x6", device=device)
        results = [
            mwi.evaluate(model, games),
            mwi.evaluate_probe(model, games, "board"),
            mwi.score_edits(mwi.load("classic-6x6", device=device), probe, games, n=9),
            mwi.study("prior", model, n=12),
        ]
        found.append(pd.concat([result.df for result in results])["value"].to_numpy())
        assert mwi.explore(model, games).plot().data
        assert mwi.study("routing", model, n=12).tables["span"]["value"][0] > 0.4
    np.testing.assert_allclose(*found, atol=0.02)
