"""Activations, free edits and the untrained control, on every family."""

import numpy as np
import pytest
import torch

import mwi
from tests import families
from tests.families import LAYERS, VOCAB

TOKENS = torch.randint(VOCAB, (11, 6), generator=torch.Generator().manual_seed(4))


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("site", ["resid_post", "resid_mid", "z", "mlp_post"])
def test_activations_whole_and_streamed_are_those_of_the_forward_pass(gpt, site):
    seen = families.activations(TOKENS)
    expected = torch.stack([seen[site, 2], seen[site, 0]])
    close(mwi.activations(gpt, TOKENS, site=site, layers=[2, 0]), expected)
    for rows, acts in mwi.stream_activations(gpt, TOKENS, site=site, layers=[2, 0], batch_size=4):
        close(acts, expected[:, rows])
        assert not acts.requires_grad
        assert torch.is_grad_enabled()
    assert rows == slice(8, 11)


def in_place(acts):
    acts.tanh_()


@pytest.mark.parametrize("site", ["resid_pre", "resid_mid", "z", "mlp_post"])
@pytest.mark.parametrize("function", [torch.tanh, in_place])
def test_an_edit_is_any_function_and_other_tools_see_it(gpt, site, function):
    with mwi.edit(gpt, function, layer=1, site=site):
        logits, acts = gpt(TOKENS), mwi.activations(gpt, TOKENS, layers=[LAYERS - 1])
    close(logits, families.edited(TOKENS, site, 1, torch.tanh))
    seen = families.activations(TOKENS, lambda s, i, x: x.tanh() if (s, i) == (site, 1) else x)
    close(acts[0], seen["resid_post", LAYERS - 1])


def test_an_edit_keeps_to_its_head_and_positions(gpt):
    def expected(z):
        z = z.clone()
        z[:, 2:4, 3] = -z[:, 2:4, 3]
        return z

    with mwi.edit(gpt, torch.neg, layer=0, head=3, pos=slice(2, 4)):
        close(gpt(TOKENS), families.edited(TOKENS, "z", 0, expected))


def test_an_edit_that_changes_the_shape_is_named(gpt):
    with mwi.edit(gpt, lambda acts: acts[0], layer=0), pytest.raises(ValueError, match="into"):
        gpt(TOKENS)


def test_the_untrained_control_is_seeded_and_leaves_the_model_whole(gpt):
    first, again, other = (mwi.untrained(gpt, seed=seed)(TOKENS) for seed in (0, 0, 1))
    close(gpt(TOKENS), families.forward(TOKENS))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
    assert not torch.allclose(first, gpt(TOKENS))


def test_a_probe_on_plain_activations_is_the_one_fitted_on_the_model(gpt):
    target = mwi.Target(TOKENS % 3, np.ones(TOKENS.shape), "classes", ("a", "b", "c"))
    acts, probe = mwi.activations(gpt, TOKENS), mwi.train_probe(gpt, TOKENS, target)
    close(mwi.fit_probe(acts, target).weight, probe.weight)
    np.testing.assert_array_equal(probe.decode(acts), probe.predict(gpt, TOKENS))
    close(probe(acts[1], layer=1), acts[1] @ probe.weight[1] + probe.bias[1])


def test_effects_are_kept_by_game(gpt, clean, corrupt):
    def metric(logits):
        return logits[:, -1, 2]

    together = mwi.patch(gpt, clean, corrupt, metric)
    alone = mwi.patch(gpt, clean[2:3], corrupt[2:3], metric)
    close(together.by_game[2].float(), alone.values)
    assert together.before_by_game[2].item() == pytest.approx(alone.before, abs=1e-4)
