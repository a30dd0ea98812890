"""Distributed alignment search, against plain hooks and on a subspace that is planted."""

import numpy as np
import pytest
import torch
from torch import nn

import mwi
from mwi.hooks.access import sites
from mwi.hooks.steering.interchange import Interchange, logits_of
from mwi.hooks.steering.subspaces import random_basis
from tests.hugging_face import Alone, D, encoded

BASE, SOURCE = [[3, 7, 9, 4, 11], [5, 8, 2], [6, 7, 12, 13]], [[3, 14], [15, 8, 3, 4, 5], [6, 1, 2]]
TURN = random_basis(12, 12, 7)


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "bert"])
@pytest.mark.parametrize(
    ("site", "pos"), [("resid_post", -1), ("resid_mid", -1), ("resid_post", 1), ("mlp_out", -1)]
)
def test_a_swap_equals_a_plain_hook_on_each_pair_alone(family, site, pos):
    if (family, site) == ("bert", "resid_mid"):
        pytest.skip("BERT's norms come after its layers, so it has no such site")
    alone, basis = Alone(family), random_basis(D, 3, 0)
    model = mwi.wrap(alone.module)
    texts = mwi.prompts(model, encoded(BASE, "left")), mwi.prompts(model, SOURCE)
    pairs = Interchange(model, *texts, sites.locate(model, site, 0), pos, pos)
    with torch.no_grad():
        found = logits_of(pairs.runs(torch.arange(3)), basis)
    for row, base, source in zip(found, BASE, SOURCE, strict=True):
        given = mwi.activations(model, source, site=site)[0, 0, pos]

        def swap(acts, given=given):
            acts[:, pos] += (given - acts[:, pos]) @ basis @ basis.T

        with torch.no_grad(), mwi.edit(model, swap, site=site, layer=0):
            torch.testing.assert_close(
                row, model(torch.tensor([base]))[0, -1], atol=2e-4, rtol=1e-4
            )


def planted():
    """Token 4a + b holds a and b in two subspaces, and the logits are 1 for a and 1 for b."""
    codes = torch.cat([torch.eye(4).repeat_interleave(4, 0), torch.eye(4).repeat(4, 1)], 1)
    read = nn.Linear(12, 16, bias=False)
    read.weight.data = 5 * codes @ TURN[:8]
    net = nn.Sequential(nn.Embedding.from_pretrained(codes @ TURN[:8]), read)
    base, source = np.random.default_rng(0).integers(16, size=(2, 400, 1))
    return mwi.wrap(net, sites=["0"]), base, source, (source // 4 * 4 + base % 4)[:, 0]


def test_a_planted_subspace_is_found_and_permuted_targets_find_none():
    model, base, source, target = planted()
    with torch.inference_mode():
        found = mwi.find_subspace(model, base, source, target, k=3, steps=200, rate=0.05)
    assert found.accuracy == 1
    assert (TURN[4:8] - TURN[4:8].mean(0)).matmul(found.basis).norm() < 0.3
    changed = found.df.query("pairs == 'changed'").set_index("arm")["value"]
    assert changed["no swap"] == 0 <= changed["random subspace"] < 0.2
    shuffled = np.random.default_rng(1).permutation(target)
    assert mwi.find_subspace(model, base, source, shuffled, k=3, steps=50).accuracy < 0.2


def test_the_forms_of_a_target_agree():
    model, base, source, target = planted()
    forms = target, np.eye(16)[target], np.eye(16, dtype=bool)[target], target.tolist()
    first, *rest = (mwi.find_subspace(model, base, source, form, steps=3).basis for form in forms)
    assert all(torch.equal(first, other) for other in rest)


@pytest.mark.parametrize("load", [mwi.load, mwi.load_bridge])
@pytest.mark.parametrize("site", ["resid_pre", "resid_mid"])
def test_the_cached_pass_and_the_hooked_one_find_the_same(load, site, games):
    model, pair = load("classic-6x6"), (games.tokens[:6, :9], games.tokens[6:12, :7])
    options = {"layer": 6, "site": site, "k": 2, "steps": 3}
    cached = mwi.find_subspace(model, *pair, "a1", **options).basis
    with mwi.edit(model, lambda acts: acts, layer=0):
        hooked = mwi.find_subspace(model, *pair, "a1", **options).basis
    assert (cached - hooked).abs().mean() < 1e-4
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 13}, "only 12 dimensions"),
        ({"target": np.full((400, 16), -1.0)}, "take their softmax"),
        ({"target": np.eye(5)[[0]]}, "16 logits"),
        ({"target": [1, 2]}, "2 targets for 400"),
        ({"source": [[1]]}, "400 bases and 1 sources"),
        ({"source": planted()[1]}, "changes nothing"),
        ({"steps": 0}, "steps is 0"),
    ],
)
def test_bad_input_is_named(change, message):
    model, base, source, target = planted()
    with pytest.raises(ValueError, match=message):
        mwi.find_subspace(model, **{"base": base, "source": source, "target": target} | change)
