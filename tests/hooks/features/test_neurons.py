"""A unit that is planted on a probe's direction is found to read that square."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, f1_score

import mwi


def test_a_latent_on_a_probes_direction_detects_that_square(model, probe, games):
    direction = probe.direction(5, feature="b2", to="mine")
    weights = torch.stack([torch.ones_like(direction), direction])
    sae = SimpleNamespace(W_enc=weights.T, W_dec=weights, encode=lambda acts: acts @ weights.T)
    unit = mwi.neuron(model, games, layer=5, index=1, dictionary=sae, probe=probe, label="board")
    best = unit.tables["weights"].nlargest(1, "value").iloc[0]
    assert (best["feature"], best["side"]) == ("b2", "input: mine")
    span = unit.tables["span"].set_index("side")["value"]
    assert span["input"] > 0.99 > 0.5 > span["random direction"]
    assert unit.tables["detector"]["variable"][0] == "b2 is mine"
    assert unit.tables["detector"]["value"].min() > 0.8
    mine = games.labels("board")[..., games.world.squares.index("b2")] == 1
    means = unit.tables["by label"].set_index(["feature", "class"])["value"]
    assert means["b2", "mine"] == pytest.approx(float(unit.activations[mine].mean()), rel=1e-4)
    assert unit.plot("weights").data[0].z.shape == (6, 6)


def test_a_probes_score_is_split_square_by_square(model, probe, games):
    parts = mwi.decompose(model, games, probe=probe, to="mine", against="yours", layer=5, pos=15)
    assert torch.allclose(parts.by_game.sum(1), parts.total, atol=1e-3)
    board = games.labels("board")[:, 15]
    assert ((parts.total > 0).numpy() == (board == 1))[board > 0].mean() > 0.95
    assert len(parts.plot().data) == 12


def test_a_rare_class_is_scored_as_scikit_learn_does(model, games):
    probe = mwi.train_probe(model, games[:12], "flipped")
    found = probe.score(model, games[12:]).by_class().set_index(["metric", "layer", "class"])
    mask = games[12:].mask
    said = np.asarray(probe.predict(model, games[12:])[3])[mask].ravel()
    true = games[12:].labels("flipped")[mask].ravel()
    assert found.loc[("f1", 3, "flipped"), "value"] == pytest.approx(f1_score(true, said))
    wanted = balanced_accuracy_score(true, said)
    assert found.loc[("balanced_accuracy", 3, "flipped"), "value"] == pytest.approx(wanted)
