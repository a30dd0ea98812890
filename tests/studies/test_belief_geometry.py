"""The shipped hidden Markov models, each finding beside its control."""

import numpy as np
import pytest
import torch

import mwi
from mwi.studies.markov.belief_geometry import distinct_prefixes

MESS3 = mwi.world("mess3")


def test_a_prefix_counts_once():
    tokens = np.random.default_rng(0).integers(3, size=(40, 5))
    found = [
        (*tokens[game, : pos + 1],) for game, pos in zip(*distinct_prefixes(tokens), strict=True)
    ]
    assert sorted(found) == sorted({(*game[:n],) for game in tokens for n in range(1, 6)})


def test_mess3s_probe_reads_the_belief_and_setting_it_moves_the_prediction_to_bayes():
    model, probe, games = mwi.load("mess3"), mwi.load_probe("mess3", "belief"), MESS3.sample(200)
    assert np.square(probe.predict(model, games)[-1] - games.labels("belief")).mean() < 0.001

    belief = [0.9, 0.05, 0.05]
    bayes = torch.tensor(np.einsum("i,kij->k", belief, MESS3.T))
    before = model(games.tensor())[:, -1].softmax(-1)
    with mwi.intervene(model, probe, to=belief):
        after = model(games.tensor())[:, -1].softmax(-1)
    assert (after - bayes).abs().sum() < 0.2 * (before - bayes).abs().sum()


@pytest.mark.slow
def test_the_study_tells_mess3_from_rrxor_by_their_baselines(tmp_path):
    mess3, rrxor = (mwi.study("belief-geometry", name, n=40) for name in ("mess3", "rrxor"))
    easy, hard = (s.tables["r2"].set_index("arm")["value"] for s in (mess3, rrxor))
    assert easy["next-token baseline"] > 0.9999 > easy["untrained model"] > 0.8
    assert hard["all layers"] > max(hard["next-token baseline"], hard["untrained model"]) + 0.3
    assert max(easy["shuffled prefixes"], hard["shuffled prefixes"]) < 0.05
    moved = mess3.tables["edit"].set_index(["case", "arm"])["value"]["another game's belief"]
    assert moved["probe"] > 0.8 > 0.3 > moved["random direction"]

    mess3.save(tmp_path / "study.json")
    assert len(mwi.load_study(tmp_path / "study.json").plot("simplex").data) == 3 * 4
    with pytest.raises(ValueError, match="needs a model of a hidden Markov world"):
        mwi.study("belief-geometry", "classic-6x6")
