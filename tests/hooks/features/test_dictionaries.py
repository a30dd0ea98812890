"""Scoring dictionaries where the true variables are planted, in superposition."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score
from torch import nn

import mwi
from mwi import inputs

RNG = np.random.default_rng(0)
STATES = RNG.integers(3, size=(2000, 6))
MIX = torch.linalg.qr(torch.tensor(RNG.standard_normal((24, 18)))).Q.T.float()
ACTS = torch.eye(3)[STATES].flatten(1) @ MIX
TOKENS = np.arange(2000).reshape(200, 10)
LABEL = mwi.Target(STATES[TOKENS], TOKENS >= 0, "classes", tuple("xyz"), tuple("abcdef"))


def score(dictionary, **options):
    model = mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(ACTS)), sites=["0"])
    return mwi.score_dictionary(model, TOKENS, LABEL, dictionary, **options)


def values(result, arm="dictionary"):
    return result.df.query("arm == @arm").set_index("metric")["value"].to_dict()


class HalfTheTruth(nn.Module):
    def encode(self, acts):
        return (acts @ MIX[:9].T - 0.1).relu()


@pytest.mark.parametrize("dictionary", [MIX, -MIX.numpy(), lambda acts: acts @ MIX.T])
def test_the_true_dictionary_equals_the_probe_and_a_random_one_does_not(dictionary):
    result = score(dictionary)
    assert (
        values(result) == values(result, "probe") == {"recovered": 18, "coverage": 1, "rebuilt": 1}
    )
    assert values(result, "random dictionary")["recovered"] < 5
    assert result.variables["unit"].tolist() == list(range(18))


def test_an_encoder_that_holds_half_the_variables():
    result = score(HalfTheTruth())
    assert values(result)["recovered"] == 9
    assert values(result)["rebuilt"] == pytest.approx(1 / 2 + 1 / 6, abs=0.04)
    assert set(result.variables.query("f1 == 1")["feature"]) == set("abc")
    assert max(max(trace.y) for trace in result.plot().data) == 1


@pytest.mark.parametrize("name", ["neurons", "pca"])
def test_each_f1_is_sklearns_on_the_held_out_games(name):
    pca = PCA(12).fit(ACTS)
    result = score(pca if name == "pca" else name)
    held_out = TOKENS[inputs.split(200, 0.2, 0)[1]].ravel()
    units = (pca.transform(ACTS.numpy()) if name == "pca" else ACTS.numpy())[held_out]
    for index, row in result.variables.iterrows():
        said = (units[:, row["unit"]] > row["threshold"]) == (row["side"] == "above")
        assert row["f1"] == pytest.approx(f1_score(STATES[held_out, index // 3] == index % 3, said))


def test_an_saelens_autoencoder():
    sae_lens = pytest.importorskip("sae_lens", reason="SAELens is not a dependency")
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=24, d_sae=18))
    sae.W_enc.data = MIX.T.clone()
    assert values(score(sae))["recovered"] == 18


@pytest.mark.parametrize(
    ("dictionary", "message"),
    [
        (MIX.T, r"give \[unit, 24\]"),
        ("sae", "unknown"),
        (lambda x: x / 0, "NaN"),
        (torch.sum, "not"),
    ],
)
def test_a_bad_dictionary_is_named(dictionary, message):
    with pytest.raises(ValueError, match=message):
        score(dictionary)
