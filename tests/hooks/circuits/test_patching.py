"""On a shipped model. Every site and family is covered in tests/conformance."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_lens import patching

import mwi
from mwi.hooks.access.sites import KINDS
from mwi.hooks.core.metrics import Metric
from tests.dial import padded
from tests.families import hooked_transformer


def metric(logits):
    return (logits[:, -1, 3] - logits[:, -1, 9]).mean()


@torch.no_grad()
def test_exact_sweeps_equal_transformer_lens(model, games):
    clean, corrupt = games.tensor()[:4, :5].chunk(2)
    cache = model.run_with_cache(clean)[1]
    for over, stock in [
        ("head", patching.get_act_patch_attn_head_out_all_pos),
        ("resid_mid", patching.get_act_patch_resid_mid),
    ]:
        ours = mwi.patch(model, clean, corrupt, metric, over=over).values
        torch.testing.assert_close(ours, stock(model, corrupt, cache, metric), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def small():
    return hooked_transformer(n_layers=2)


@settings(max_examples=25)
@given(
    st.sampled_from([kind for kind in KINDS if kind not in ("attn_scores", "mlp_pre_linear")]),
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.data(),
)
def test_the_shortcut_equals_the_full_pass(small, site, lengths, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    tokens = rng.integers(20, size=(2, len(lengths), 5))
    tokens[1] = np.where(rng.random(5) < 0.5, *tokens)
    pair = [padded(part, lengths, 20) for part in tokens]
    options = {"over": site, "by_pos": data.draw(st.booleans())}
    quick = mwi.patch(small, *pair, metric, **options).values
    with small.hooks([("hook_embed", lambda acts, hook: None)]):
        full = mwi.patch(small, *pair, metric, **options).values
    torch.testing.assert_close(quick, full, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("function", "places"),
    [
        (metric, [3, 1]),
        (lambda logits: logits.float().log_softmax(-1)[:, -1, 0], [3, 1]),
        (lambda logits: logits[:, 1, 0], [1, 1]),
        (lambda logits: logits[range(len(logits)), [2, 0]].argmax(1) == 3, [2, 0]),
        (lambda logits: logits.softmax(1)[:, -1, 0], None),
        (lambda logits: (logits[..., 0] > 1000).float().mean(), None),
        (lambda logits: (logits[:, -1, 0] + (logits[:, 0].argmax(1) == 1)).mean(), None),
    ],
)
def test_other_logits_are_skipped_only_if_the_metric_ignores_them(small, function, places):
    found = Metric(small, mwi.prompts(small, [[1, 2, 3, 4], [5, 6]]), function).places
    assert (found if found is None else found.tolist()) == places


def test_bad_input_is_named(model, games):
    tokens = games.tensor()[:2, :8]
    ragged = games.world.from_tokens(tokens * (torch.arange(8) < torch.tensor([[8], [5]])))
    for call, message in [
        (lambda: mwi.patch(model, tokens, ragged, metric), "pair 1 is of unequal length: 8 .* 5"),
        (lambda: mwi.patch(model, *[tokens.repeat(1, 5)] * 2, metric), "context holds 32"),
        (lambda: mwi.patch(model, games[:0], games[:0], metric), "no games"),
        (
            lambda: mwi.patch(model, tokens, tokens, metric, over="resid_pr"),
            "nearest are resid_pre",
        ),
        (lambda: mwi.patch(model, tokens, tokens, metric, layers=[8]), "no layer 8"),
        (lambda: mwi.patch(model, tokens, tokens, metric, direction="up"), "denoise, noise"),
        (lambda: mwi.patch(model, tokens, tokens, lambda x: x[:, -1]), r"returned shape \[2, 38\]"),
        (lambda: mwi.patch(model, tokens, tokens, lambda x: x.sum() * np.nan), "metric is NaN"),
        (
            lambda: mwi.patch(model, tokens, tokens, lambda x: 1, method="attribution"),
            "differentiate",
        ),
        (lambda: mwi.ablate(model, tokens[:1], metric), "as reference="),
        (lambda: mwi.ablate(model, tokens, metric, reference=tokens[:, :4]), "reaches position 7"),
        (lambda: mwi.ablate(model, ragged, metric, kind="resample"), "as long as game 0"),
        (lambda: mwi.path_patch(model, tokens, tokens, metric, to=("z", 3, 1)), "held fixed"),
        (lambda: mwi.path_patch(model, tokens, tokens, metric, to="q"), "give 'logits', or"),
        (lambda: mwi.path_patch(model, tokens, tokens, metric, to=[("q", 3, 8)]), "no head 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
