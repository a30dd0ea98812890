"""A model whose token 0, which opens every prompt, is 300 times too large along one axis."""

import numpy as np
import pytest
import torch
from torch import nn

import mwi
from tests.conformance.architectures import built

RNG = torch.Generator().manual_seed(0)
TABLE = torch.randn(30, 16, generator=RNG)
TABLE[0, 0] = 300
TOKENS, OTHERS = nn.functional.pad(torch.randint(1, 30, (2, 200, 7), generator=RNG), (1, 0))


@pytest.fixture(scope="module")
def model():
    return mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(TABLE)), ["0"])


def test_a_steering_vector_does_not_measure_the_prompts_lengths(model):
    short, long = TABLE[TOKENS[:, :3]], TABLE[OTHERS]
    found = mwi.mean_difference(model, TOKENS[:, :3], OTHERS)[0]
    torch.testing.assert_close(found, short[:, 1:].mean((0, 1)) - long[:, 1:].mean((0, 1)))
    named = mwi.mean_difference(model, TOKENS[:, :3], OTHERS, pos=slice(None))[0]
    torch.testing.assert_close(named, short.mean((0, 1)) - long.mean((0, 1)))


def test_unrelated_prompts_are_not_alike(model):
    a, b = TABLE[TOKENS][None], TABLE[OTHERS][None]
    assert mwi.cka(a.flatten(1, 2), b.flatten(1, 2))[0] > 0.99
    (wanted,) = mwi.cka(a[:, :, 1:].flatten(1, 2), b[:, :, 1:].flatten(1, 2))
    assert wanted < 0.05
    fits = mwi.procrustes(a, b), mwi.align(model, TOKENS, model, OTHERS)
    for found in (mwi.cka(a, b), *(fit.cka for fit in fits)):
        assert found == pytest.approx([wanted])
    assert all(fit.df.query("metric == 'explained'")["value"].max() < 0 for fit in fits)


def test_a_number_is_not_moved_along_the_first_tokens_mark(model):
    values = TABLE[TOKENS, 3].numpy().copy()
    values[:, 0] = 2
    probe = mwi.train_probe(model, TOKENS, mwi.Target(values, np.ones(values.shape), "numbers"))
    slopes = np.polyfit(values[:, 1:].ravel(), TABLE[TOKENS[:, 1:]].flatten(0, 1), 1)[0]
    np.testing.assert_allclose(probe.pattern[0], slopes, atol=1e-5)


@torch.no_grad()
def test_a_heads_circuits_do_not_grow_with_the_first_token():
    """The norm hides a token's size from the head, so the head is the same at both sizes."""
    tables, weights = [], torch.randn(32, 2, generator=torch.Generator().manual_seed(0))
    for size in (20, 2000):
        module = built("llama")
        module.model.embed_tokens.weight[0] = size * weights[:, 0]
        probe = mwi.Probe.from_weights(weights.expand(2, 32, 2), site="resid_pre")
        found = mwi.explain_head(mwi.wrap(module), TOKENS[:20], layer=0, head=1, probe=probe)
        tables.append(found.tables["QK"]["value"])
    assert tables[0].abs().max() > 0.01
    np.testing.assert_allclose(*tables, rtol=1e-3)
