"""Edges, circuits and components in every form of one GPT, against a stream split by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mwi
from tests import families, split_stream
from tests.families import HEADS, LAYERS, WEIGHTS, D

SOME = ["input->a0.h1<q>", "a0.h2->m0", "a0.h3->a1.h0<k>", "m0->a2.h3<v>", "a1.h1->a2.h2<q>"]
SOME += ["input->m2", "m1->m2", "a2.h0->logits", "input->logits", "a1.h2->a2.h1<k>"]


@pytest.fixture
def known(gpt, family):
    if family in ("root", "plain"):
        pytest.skip("its weights are laid out in no known way, which has a test of its own")
    return gpt


def last(logits):
    return logits[:, -1, 3] - logits[:, -1, 7]


def everywhere(logits):
    return logits.log_softmax(2)[..., 2].mean()


def close(found, wanted):
    np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("metric", [last, everywhere])
def test_an_exact_score_is_the_fall_when_that_edge_alone_is_corrupted(
    known, clean, corrupt, metric
):
    found = mwi.patch_edges(known, clean, corrupt, metric, method="exact", edges=SOME)
    bad, whole = split_stream.outputs(corrupt), metric(families.forward(clean))
    wanted = [(whole - metric(split_stream.cut(clean, {edge}, bad))).mean() for edge in SOME]
    assert found.df["edge"].tolist() == SOME
    close(found.df["score"], wanted)
    assert found.clean == pytest.approx(float(whole.mean()), abs=1e-4)


@torch.no_grad()
def test_an_edit_inside_an_mlp_with_a_cut_edge_is_honoured_or_refused(known, family, clean):
    def edited():
        with mwi.edit(known, torch.zeros_like, layer=2, site="mlp_pre"):
            return known(clean)

    wanted = edited()
    with mwi.ablate_edges(known, ["input->m2"], clean):
        if family == "gpt2":  # whose sites are named by hand, without the MLP's input
            with pytest.raises(ValueError, match="name 'mlp_in' too"):
                edited()
        else:
            close(edited(), wanted)


def test_exact_scores_by_position(known, clean, corrupt):
    found = mwi.patch_edges(
        known, clean, corrupt, last, method="exact", edges=SOME[2:4], by_pos=True
    )
    bad, whole = split_stream.outputs(corrupt), last(families.forward(clean))
    for row in found.df.itertuples():
        close(row.score, (whole - last(split_stream.cut(clean, {row.edge}, bad, row.pos))).mean())


@pytest.mark.parametrize("metric", [last, everywhere])
@pytest.mark.parametrize(("method", "shares"), [("eap", [1.0]), ("eap-ig", [0, 1 / 3, 2 / 3])])
def test_estimates_are_differences_times_gradients(known, clean, corrupt, metric, method, shares):
    wanted = split_stream.estimates(clean, corrupt, lambda x: metric(x).mean(), shares)
    with torch.inference_mode():
        found = mwi.patch_edges(known, clean, corrupt, metric, method=method, steps=3, by_pos=True)
    assert sorted(found.edges) == sorted(wanted)
    close(found.df["score"], torch.cat([wanted[edge].sum(0) for edge in found.edges]))
    close(found.by_game.mean(0), [wanted[edge].sum() for edge in found.edges])


@pytest.mark.parametrize("replacement", ["corrupt", "mean", "zero"])
def test_a_circuit_runs_with_every_other_edge_replaced(known, clean, corrupt, replacement):
    names = mwi.circuit(known, [(i, h) for i in range(LAYERS) for h in range(HEADS)]).edges
    kept = np.random.default_rng(0).permutation(names)[:200].tolist()
    change = {"corrupt": torch.clone, "mean": lambda x: x.mean(0), "zero": torch.zeros_like}
    others = {name: change[replacement](x) for name, x in split_stream.outputs(corrupt).items()}
    alone, empty = (split_stream.cut(clean, {*names} - {*some}, others) for some in (kept, []))
    with mwi.circuit(known, kept).running(known, corrupt, replacement=replacement):
        close(known(clean).detach(), alone)
    found = mwi.faithfulness(known, kept, clean, corrupt, last, replacement=replacement)
    full = families.forward(clean)
    close(found.value, last(alone - empty).mean() / last(full - empty).mean())


def test_all_edges_are_the_clean_run_and_none_the_corrupt(known, clean, corrupt):
    edges = mwi.patch_edges(known, clean, corrupt, last)
    with mwi.ablate_edges(known, edges.edges, corrupt):
        close(known(clean).detach(), families.forward(corrupt))
    with mwi.ablate_edges(known, [], corrupt):
        close(known(clean).detach(), families.forward(clean))
    assert mwi.faithfulness(known, edges.edges, clean, corrupt, last).value == pytest.approx(1)
    assert mwi.faithfulness(known, edges.top(0), clean, corrupt, last).value == 0


def test_a_list_of_heads_replaces_the_other_heads(known, clean, corrupt):
    heads, bad = [(0, 1), (1, 0), (2, 3)], families.activations(corrupt)

    def others_corrupt(site, layer, acts):
        kept = torch.tensor([(layer, head) in heads for head in range(HEADS)])[:, None]
        return torch.where(kept, acts, bad[site, layer]) if site == "z" else acts

    full, empty = families.forward(clean), families.forward(corrupt)
    wanted = (
        last(families.forward(clean, others_corrupt) - empty).mean() / last(full - empty).mean()
    )
    close(mwi.faithfulness(known, heads, clean, corrupt, last).value, wanted)


def test_an_unknown_architecture_is_refused_by_name(gpt, family, clean, corrupt):
    if family not in ("root", "plain"):
        assert len(mwi.circuit(gpt, SOME).edges) == len(SOME)
        return
    with pytest.raises(ValueError, match=r"this (Root|PlainGPT) is not"):
        mwi.patch_edges(gpt, clean, corrupt, last)


def test_the_shares_of_a_direction_are_each_writers_own(gpt, clean):
    direction = torch.randn(D, generator=torch.Generator().manual_seed(0))
    parts = mwi.decompose(gpt, clean, direction=direction, layer=1, pos=3)
    written = split_stream.outputs(clean)
    for name, share in zip(parts.components[:-1], parts.by_game.T, strict=False):
        close(share, written[name][:, 3] @ direction.double())
    close(parts.by_game.sum(1), families.activations(clean)["resid_post", 1][:, 3] @ direction)


def test_the_shares_of_a_logit_sum_to_it(known, clean):
    logits = families.forward(clean)[:, -1]
    close(mwi.decompose(known, clean, token=3).by_game.sum(1), logits[:, 3])
    parts = mwi.decompose(known, clean, token=[1, 2, 3, 4], against=7)
    close(parts.by_game.sum(1), logits[range(4), [1, 2, 3, 4]] - logits[:, 7])
    scale = families.activations(clean)["resid_post", 2][:, -1].std(1, correction=0, keepdim=True)
    written = split_stream.outputs(clean)["a1.h2"][:, -1]
    read = (written - written.mean(1, keepdim=True)) / scale * WEIGHTS["ln_f.weight"]
    columns = WEIGHTS["head.weight"][1:5] - WEIGHTS["head.weight"][7]
    close(parts.by_game[:, parts.components.index("a1.h2")], (read * columns).sum(1))


def test_the_logit_lens_reads_each_stream_with_the_last_norm(gpt, clean):
    acts, lens = families.activations(clean), mwi.logit_lens(gpt, clean)
    for layer in range(LAYERS):
        x = F.layer_norm(
            acts["resid_post", layer], (D,), WEIGHTS["ln_f.weight"], WEIGHTS["ln_f.bias"]
        )
        close(lens.logits[layer], x[:, -1] @ WEIGHTS["head.weight"].T)
    close(lens.df.query("layer == 2")["value"].iloc[[0, 2]], [1, 0])


def test_a_neuron_has_its_own_activations_and_weights(gpt, family, clean):
    unit, acts = mwi.neuron(gpt, clean, layer=1, index=5), families.activations(clean)
    close(unit.activations, wanted := acts["mlp_post", 1][..., 5])
    assert tuple(unit.tables["top"].loc[0, ["game", "pos"]]) == divmod(int(wanted.argmax()), 6)
    if family not in ("root", "plain"):
        close(unit.w_out, WEIGHTS["blocks.1.mlp.2.weight"][:, 5])
        read = F.layer_norm(acts["resid_mid", 1], (D,)) @ unit.w_in - acts["mlp_pre", 1][..., 5]
        assert read.std() < 1e-4  # what is left is the bias
