"""Patching, ablation and path patching on every family, against edits of a plain forward pass."""

from itertools import product

import numpy as np
import pytest
import torch

import mwi
from tests.dial import padded
from tests.families import HEADS, LAYERS, VOCAB, activations, edited, forward


def last(logits):
    return (logits[:, -1, 3] - logits[:, -1, 7]).mean()


def everywhere(logits):
    return logits.log_softmax(-1)[..., 3].mean(1)


def index_of(site, pos=slice(None), head=slice(None)):
    return (
        (slice(None), head, pos) if site in ("pattern", "attn_scores") else (slice(None), pos, head)
    )


def put(source, index):
    def change(acts):
        acts = acts.clone()
        acts[index] = source[index]
        return acts

    return change


def expected(tokens, sources, metric, site, *axes):
    sizes = {"pos": tokens.shape[1], "head": HEADS}
    values = torch.zeros(LAYERS, *(sizes[axis] for axis in axes))
    for layer, *cell in product(*map(range, values.shape)):
        change = put(sources[site, layer], index_of(site, **dict(zip(axes, cell, strict=True))))
        values[layer, *cell] = metric(edited(tokens, site, layer, change)).mean()
    return values


def same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_logits_are_those_of_the_plain_forward_pass(gpt, clean):
    same(gpt(clean), forward(clean))


@pytest.mark.parametrize("metric", [last, everywhere])
@pytest.mark.parametrize(
    ("over", "site", "axes"),
    [
        *((site, site, ["pos"]) for site in ("resid_pre", "resid_mid", "resid_post", "mlp_pre")),
        *((site, site, ["head"]) for site in "qkv"),
        ("attn", "attn_out", ["pos"]),
        ("mlp", "mlp_out", ["pos"]),
        ("mlp_post", "mlp_post", ["pos"]),
        ("head", "z", ["head"]),
    ],
)
def test_every_site(gpt, clean, corrupt, metric, over, site, axes):
    result = mwi.patch(gpt, clean, corrupt, metric, over=over)
    same(result.values, expected(corrupt, activations(clean), metric, site, *axes))
    assert result.before == pytest.approx(metric(forward(corrupt)).mean().item(), abs=1e-4)
    assert result.source == pytest.approx(metric(forward(clean)).mean().item(), abs=1e-4)


@pytest.mark.parametrize("site", ["pattern", "attn_scores"])
def test_attention_is_patched_or_refused_and_never_ignored(gpt, family, clean, corrupt, site):
    """Traps 2 and 3."""
    able = family in ("hooked", "root") or (family, site) == ("plain", "pattern")
    try:
        found = mwi.patch(gpt, clean, corrupt, last, over=site).values
    except ValueError:
        assert not able
        edit = mwi.steer(gpt, layer=1, head=0, site=site, mode="scale", strength=0)
        with pytest.raises(ValueError, match=r"ignores edits|name its attention"), edit:
            pass
    else:
        same(found, expected(corrupt, activations(clean), last, site, "head"))


def test_noising_heads_by_position(gpt, clean, corrupt):
    result = mwi.patch(gpt, clean, corrupt, last, over="head_pos", direction="noise", layers=[2, 0])
    same(result.values, expected(clean, activations(corrupt), last, "z", "pos", "head")[[2, 0]])
    assert result.df.columns[:3].tolist() == ["layer", "pos", "head"]
    assert np.shape(result.plot().data[0].z) == (2 * HEADS, 6)


def test_a_batch_gives_what_its_pairs_give_alone(gpt, clean, corrupt):
    """nnsight 502."""
    alone = [mwi.patch(gpt, a, b, last).values for a, b in zip(clean, corrupt, strict=True)]
    same(mwi.patch(gpt, clean, corrupt, last).values, torch.stack(alone).mean(0))


def test_ablations(gpt, clean, corrupt):
    own, others = activations(clean), activations(corrupt)
    for options, sources in [
        ({"kind": "zero"}, {key: 0 * acts for key, acts in own.items()}),
        ({}, {key: acts.mean(0).expand_as(acts) for key, acts in own.items()}),
        ({"reference": corrupt}, {key: a.mean(0).expand_as(a) for key, a in others.items()}),
        ({"kind": "resample", "reference": corrupt[:1]}, activations(corrupt[[0] * 4])),
    ]:
        same(
            mwi.ablate(gpt, clean, last, **options).values,
            expected(clean, sources, last, "z", "head"),
        )
    swapped = expected(clean[:2], activations(clean[[1, 0]]), last, "mlp_out")
    same(
        mwi.ablate(gpt, clean[:2], last, kind="resample", over="mlp", by_pos=False).values, swapped
    )


@pytest.mark.parametrize(
    ("over", "site", "axes"),
    [
        ("head", "z", ["head"]),
        ("resid_mid", "resid_mid", ["pos"]),
        ("head_pos", "z", ["pos", "head"]),
    ],
)
def test_attribution_is_the_slope_of_a_small_patch(gpt, clean, corrupt, over, site, axes):
    """The fixture checks that no backward hook is left (TransformerLens 1323)."""
    base, source = activations(corrupt), activations(clean)
    up, down = (
        expected(corrupt, {k: base[k].lerp(source[k], step) for k in base}, everywhere, site, *axes)
        for step in (0.02, -0.02)
    )
    result = mwi.patch(gpt, clean, corrupt, everywhere, over=over, method="attribution")
    torch.testing.assert_close(result.values - result.before, (up - down) / 0.04, atol=1e-3, rtol=0)
    exact = mwi.patch(gpt, clean, corrupt, everywhere, over=over)
    error = result.error(exact)
    assert error["max"] == pytest.approx(
        (result.values - exact.values).abs().max().item(), abs=1e-6
    )
    assert 0 < error["mean"] < error["max"]


@pytest.mark.parametrize("through_mlps", [True, False])
@pytest.mark.parametrize("to", ["logits", [("q", 2, 1), ("v", 2, 3), ("v", 2, 0)]])
def test_path_patching(gpt, clean, corrupt, to, through_mlps):
    base, source, wanted = activations(corrupt), activations(clean), torch.zeros(LAYERS, HEADS)
    for layer, head in product(range(LAYERS), range(HEADS)):

        def held(site, i, acts, layer=layer, head=head):
            acts = (
                base[site, i] if site == "z" or (site == "mlp_out" and not through_mlps) else acts
            )
            return (
                put(source[site, i], index_of("z", head=head))(acts)
                if (site, i) == ("z", layer)
                else acts
            )

        arrived = activations(corrupt, held)

        def received(site, i, acts, arrived=arrived):
            for receiver in (r for r in to if r[:2] == (site, i)):
                acts = put(arrived[site, i], index_of(site, head=receiver[2]))(acts)
            return acts

        wanted[layer, head] = last(forward(corrupt, held if to == "logits" else received))
    same(mwi.path_patch(gpt, clean, corrupt, last, to=to, through_mlps=through_mlps).values, wanted)


def test_padding_never_counts(gpt, clean, corrupt):
    lengths = [6, 3, 5, 6]
    games, others = padded(clean, lengths, VOCAB), padded(corrupt, lengths, VOCAB)
    mask = torch.from_numpy(games.mask)
    for metric, alone in [
        (last, last),
        (lambda logits: (logits[..., 3] * mask).sum(1), lambda logits: logits[..., 3].sum()),
    ]:
        each = [
            mwi.patch(gpt, clean[i, :n], corrupt[i, :n], alone).values
            for i, n in enumerate(lengths)
        ]
        same(mwi.patch(gpt, games, others, metric).values, torch.stack(each).mean(0))
    with pytest.raises(ValueError, match="counts padding, which game 1 has"):
        mwi.patch(gpt, games, others, everywhere)

    refilled = padded(torch.where(mask, clean, 11), lengths, VOCAB)
    for kind in ("mean", "resample"):
        same(*(mwi.ablate(gpt, g, last, kind=kind).values for g in (games, refilled)))
