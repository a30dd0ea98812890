"""Probes, alignment, dictionaries and the self-check on every family."""

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from sklearn.linear_model import Ridge

import mwi
from tests.families import LAYERS, VOCAB, activations, forward

TOKENS = torch.randint(VOCAB, (60, 8), generator=torch.Generator().manual_seed(3))
EVERY = np.ones(TOKENS.shape, dtype=bool)
IS_ODD = mwi.Target(TOKENS % 2, EVERY, "classes", ("even", "odd"))


def stacked(tokens, site):
    seen = activations(tokens)
    return torch.stack([seen[site, layer] for layer in range(LAYERS)])


@pytest.mark.parametrize("site", ["resid_mid", "z", "k", "mlp_post", "blocks.1.hook_mlp_out"])
def test_a_probe_at_any_site_equals_sklearn(gpt, site):
    values = TOKENS.cumsum(1).numpy() / 10
    probe = mwi.train_probe(gpt, TOKENS, mwi.Target(values, EVERY, "numbers"), site=site)
    acts = stacked(TOKENS, "mlp_out")[1:2] if "." in site else stacked(TOKENS, site)
    for guess, layer in zip(probe.predict(gpt, TOKENS), acts.flatten(3).flatten(1, 2), strict=True):
        fit = Ridge().fit(layer.double(), values.ravel())
        np.testing.assert_allclose(guess.ravel(), fit.predict(layer), atol=1e-3)


def test_a_probe_is_tested_beside_its_controls_and_the_model_is_left_whole(gpt):
    result = mwi.evaluate_probe(gpt, TOKENS, IS_ODD)
    table = result.df.pivot(index="layer", columns="arm", values="value")
    assert set(table) == {"probe", "untrained model", "shuffled labels", "majority class"}
    assert table["probe"][0] > 0.8 > 0.65 > table["shuffled labels"].max()
    assert (table["probe"] != table["untrained model"]).any()
    torch.testing.assert_close(gpt(TOKENS), forward(TOKENS), atol=1e-4, rtol=0)


def test_an_intervention_is_read_back_and_crosses_to_a_rotated_probe(gpt):
    probe = mwi.train_probe(gpt, TOKENS, IS_ODD, site="resid_mid")
    with mwi.intervene(gpt, probe, to="odd", pos=slice(None)):
        assert (probe.predict(gpt, TOKENS) == 1).all()

    turn = torch.eye(32).roll(1, 0)
    options = {"matched": probe, "cross": probe.rotated(turn), "rotation": turn.T, "to": "odd"}
    result = mwi.cross_probe(gpt, TOKENS, lambda logits: logits[:, -1].square().sum(1), **options)
    value = result.df.set_index("arm")["value"]
    assert value["aligned cross probe"] == pytest.approx(value["matched probe"], abs=1e-3)
    assert value.round(2).nunique() == 4


def test_streamed_alignment_equals_scipy(gpt):
    others = (TOKENS + 1) % VOCAB
    a, b = (stacked(tokens, "resid_post").flatten(1, 2) for tokens in (TOKENS, others))
    fit = mwi.align(gpt, TOKENS, gpt, others)
    for layer in range(LAYERS):
        wanted = orthogonal_procrustes(a[layer].double(), b[layer].double())[0]
        np.testing.assert_allclose(fit.rotation[layer], wanted, atol=1e-3)
    np.testing.assert_allclose(fit.cka, mwi.cka(a, b), atol=1e-4)


def test_a_difference_of_means(gpt):
    z = stacked(TOKENS, "z")[:, :, -1]
    found = mwi.mean_difference(gpt, TOKENS[:20], TOKENS[20:], site="z", pos=-1)
    torch.testing.assert_close(found, z[:, :20].mean(1) - z[:, 20:].mean(1), atol=1e-4, rtol=0)


def test_a_dictionary_that_holds_the_probes_direction_beats_a_random_one(gpt):
    direction = mwi.train_probe(gpt, TOKENS, IS_ODD, site="resid_pre").direction(0, to="odd")
    result = mwi.score_dictionary(gpt, TOKENS, IS_ODD, direction[None], layer=0, site="resid_pre")
    coverage = result.df.query("metric == 'coverage'").set_index("arm")["value"]
    assert coverage["dictionary"] > 0.9 > 0.75 > coverage["random dictionary"]


def test_the_self_check_finds_only_what_the_family_cannot_do(gpt, family):
    """With TransformerLens 1639: resid_pre + attn_out is resid_mid."""
    table = mwi.check_sites(gpt, TOKENS)
    assert len(table) >= 11 * LAYERS
    faulty = {site.rpartition("hook_")[2] for site in table.loc[table["problem"] != "", "site"]}
    assert faulty <= ({"pattern", "attn_scores"} if "bridge" in family else set())


def test_bad_tokens_are_named(gpt, clean):
    def metric(logits):
        return logits[:, -1, 0]

    for good, bad, message in [
        (clean, clean + VOCAB - 5, r"is no token; tokens are whole numbers from 0 to 19"),
        (clean, clean[:, :4], r"\[4, 6\] and corrupt \[4, 4\]"),
        ([[1, 2], [3]], [[1], [2, 3]], "pair 0 is of unequal length"),
        (clean[:0], clean[:0], "non-empty"),
        (clean * torch.nan, clean, "game 0, position 0: nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            mwi.patch(gpt, good, bad, metric)
