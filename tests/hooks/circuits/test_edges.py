"""Edges on other architectures and on ragged text, and the choosing and storing of circuits."""

import json

import numpy as np
import pytest
import torch

import mwi
from tests import families
from tests.conftest import ROOT
from tests.hugging_face import Alone, encoded

CLEAN = [[3, 7, 9, 4, 11], [5, 8, 2], [6, 7, 12, 13]]
CORRUPT = [[3, 14, 9, 5, 11], [15, 8, 3], [6, 17, 12, 1]]
LLAMA = {"normalization_type": "RMS", "positional_embedding_type": "rotary", "gated_mlp": True}
DESIGNS = {
    "gpt": {},
    "llama": LLAMA | {"act_fn": "silu", "n_key_value_heads": 2},
    "attention only": {"attn_only": True},
    "parallel": {"parallel_attn_mlp": True, "positional_embedding_type": "rotary", "rotary_dim": 4},
}


def last(logits):
    return logits[:, -1, 3] - logits[:, -1, 7]


def close(found, wanted, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=tolerance)


@pytest.fixture(scope="module")
def small():
    return families.FAMILIES["gpt2"](None)


@pytest.fixture(scope="module")
def edges(small):
    return mwi.patch_edges(small, CLEAN, CORRUPT, last)


@torch.no_grad()
def by_split_inputs(model, clean, corrupt, edge):
    """TransformerLens's own way to corrupt one edge."""
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    model.cfg.use_hook_mlp_in = not model.cfg.attn_only
    model.cfg.ungroup_grouped_query_attention = True
    writer, reader = edge.split("->")

    def written(tokens):
        cache = model.run_with_cache(tokens)[1]
        if writer[0] == "a":
            return cache["result", int(writer[1])][:, :, int(writer[4])]
        return cache["resid_pre", 0] if writer == "input" else cache["mlp_out", int(writer[1])]

    gap = written(corrupt) - written(clean)

    def add(acts, hook):
        acts = acts.clone()
        (acts[:, :, int(reader[4])] if reader[0] == "a" else acts).add_(gap)
        return acts

    site = {"a": f"{reader[1]}.hook_{reader[-2]}_input", "m": f"{reader[1]}.hook_mlp_in"}
    name = "blocks." + site.get(reader[0], "2.hook_resid_post")
    return last(model(clean) - model.run_with_hooks(clean, fwd_hooks=[(name, add)])).mean()


@pytest.mark.parametrize("design", DESIGNS)
def test_exact_scores_equal_those_by_transformer_lens_split_inputs(design):
    model, peer = (
        families.hooked_transformer(initializer_range=0.3, **DESIGNS[design]) for _ in "12"
    )
    clean, corrupt = torch.randint(20, (2, 3, 6), generator=torch.Generator().manual_seed(0))
    found = mwi.patch_edges(model, clean, corrupt, last, method="exact").df.sample(
        25, random_state=0
    )
    wanted = [by_split_inputs(peer, clean, corrupt, edge) for edge in found["edge"]]
    assert np.abs(wanted).max() > 0.05
    close(found["score"], wanted)
    for edge, score in zip(found["edge"][:8], wanted, strict=False):
        with mwi.ablate_edges(model, [edge], corrupt):
            cut = model(clean)
        close(last(model(clean) - cut).mean().detach(), score)


@pytest.mark.parametrize("design", DESIGNS)
def test_an_estimate_is_exact_for_a_small_change(design):
    model = families.hooked_transformer(
        initializer_range=0.3, dtype=torch.float64, **DESIGNS[design]
    )
    model.W_E.data[1] = model.W_E[0] + 1e-3 * model.W_E[1]
    found = mwi.patch_edges(model, [[4, 0, 5, 0]], [[4, 1, 5, 1]], last, method="eap")
    assert found.error(60)["relative"] < 0.01


@pytest.mark.parametrize(("family", "side"), [("gpt2", "left"), ("gemma3_text", "right")])
def test_padded_prompts_get_what_each_gets_alone(family, side):
    model = mwi.wrap(Alone(family).module)
    clean, corrupt = encoded(CLEAN, side), encoded(CORRUPT, side)
    some = ["input->a0.h1<k>", "a0.h2->a1.h3<v>", "m0->m1", "a1.h0->logits"]
    for method in ("exact", "eap-ig"):
        alone = [
            mwi.patch_edges(model, [good], [bad], last, method=method, edges=some).by_game[0]
            for good, bad in zip(CLEAN, CORRUPT, strict=True)
        ]
        found = mwi.patch_edges(model, clean, corrupt, last, method=method, edges=some)
        close(found.by_game, torch.stack(alone), 1e-3)
    kept = mwi.patch_edges(model, clean, corrupt, last).top(40)
    ends = [
        mwi.faithfulness(model, kept, [good], [bad], last)
        for good, bad in zip(CLEAN, CORRUPT, strict=True)
    ]
    gaps = [each.full - each.empty for each in ends]
    wanted = np.dot([each.value for each in ends], gaps) / sum(gaps)
    close(mwi.faithfulness(model, kept, clean, corrupt, last).value, wanted, 1e-3)
    logits = mwi.logit_lens(model, clean).logits[-1]
    close(mwi.decompose(model, clean, token=3).by_game.sum(1), logits[:, 3], 1e-3)


def test_an_encoder_is_refused_by_name():
    with pytest.raises(ValueError, match="BertForMaskedLM is not known to be one"):
        mwi.patch_edges(mwi.wrap(Alone("bert").module), CLEAN, CORRUPT, last)


def test_half_precision_comes_close(small, edges):
    half = families.FAMILIES["gpt2"](None).to(torch.bfloat16)
    assert mwi.patch_edges(half, CLEAN, CORRUPT, last).df["score"].corr(edges.df["score"]) > 0.99


def test_named_positions_split_an_estimate(small, edges):
    text = mwi.prompts(small, CLEAN)
    named = mwi.patch_edges(small, text, CORRUPT, last, pos={"end": -1, "rest": slice(-1)})
    close(named.df.groupby("edge", sort=False)["score"].sum(), edges.df["score"])


def test_choosing_edges(edges):
    scores = edges.df.set_index("edge")["score"] * np.sign(edges.clean - edges.corrupt)
    assert edges.top(9).edges == scores.nlargest(9).index.tolist()
    assert edges.top(9, signed=False).edges == scores.abs().nlargest(9).index.tolist()
    assert "signed" in edges.top(9).caption
    assert "size" in edges.top(9, signed=False).caption
    inside = {"logits"}
    for edge in edges.top(30, greedy=True).edges:
        reachable = [e for e in scores.index if e.split("->")[1].split("<")[0] in inside]
        assert edge == scores[reachable].idxmax()
        inside.add(edge.split("->")[0])
        scores = scores.drop(edge)


def test_the_areas_are_those_of_the_curves(small, edges):
    curve = mwi.faithfulness_curve(small, edges, CLEAN, CORRUPT, last)
    signed, by_size, _ = (rows for _, rows in curve.df.groupby("arm", sort=False))
    assert curve.cpr == pytest.approx(np.trapezoid(signed["value"], signed["size"]))
    assert curve.cmd == pytest.approx(np.trapezoid(abs(1 - by_size["value"]), by_size["size"]))
    tenth = mwi.faithfulness(small, edges.top(len(edges.edges) // 10), CLEAN, CORRUPT, last)
    close(tenth.value, curve.df.query("size == 0.1")["value"].iloc[0])


def test_a_circuit_is_stored_in_the_json_of_mib(edges, tmp_path):
    circuit = edges.top(12)
    circuit.save(tmp_path / "c.json")
    stored = json.loads((tmp_path / "c.json").read_text())
    assert stored["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": False}
    assert {name for name, edge in stored["edges"].items() if edge["in_graph"]} == {*circuit.edges}
    assert mwi.load_circuit(tmp_path / "c.json").df.equals(circuit.df)
    (tmp_path / "mib.json").write_text(
        json.dumps({k: stored[k] for k in ("cfg", "nodes", "edges")})
    )
    assert {*mwi.load_circuit(tmp_path / "mib.json").edges} == {*circuit.edges}
    (tmp_path / "c.json").write_text("[1]")
    with pytest.raises(ValueError, match=r"c\.json is not a circuit"):
        mwi.load_circuit(tmp_path / "c.json")


def test_version_1_of_a_circuit_opens():
    circuit = mwi.load_circuit(ROOT / "tests/fixtures/v1/circuit.json")
    assert circuit.df.columns.tolist() == ["edge", "score", "pos"]
    assert len(circuit.edges) == 5
    assert circuit.df["score"].is_monotonic_decreasing


def test_the_drawing_has_every_edge_and_says_where_it_acts(edges):
    circuit = edges.top(15)
    figure = circuit.plot()
    tips = [
        line.text.replace("&gt;", ">").replace("&lt;", "<") for line in figure.data if line.text
    ]
    assert {tip.split(":")[0] for tip in tips} == {*circuit.edges}
    assert all("position" in tip for tip in tips)
    assert {label.text for label in figure.layout.annotations} == {*circuit.nodes}


def test_bad_requests_are_named(small, edges, model):
    with pytest.raises(ValueError, match=r"no edge 'm1->m0'"):
        mwi.circuit(small, ["m1->m0"])
    with pytest.raises(ValueError, match="no head 4"):
        mwi.circuit(small, [(0, 4)])
    with pytest.raises(ValueError, match="circuit is of a"):
        mwi.faithfulness(model, edges.top(3), "c2 b2", "c2 d2", last)
    with pytest.raises(ValueError, match="no behaviour"):
        mwi.faithfulness(small, [], CLEAN, CLEAN, last)
    with mwi.edit(small, torch.neg, layer=0), pytest.raises(ValueError, match="no hook"):
        mwi.patch_edges(small, CLEAN, CORRUPT, last)
    with mwi.ablate_edges(small, [], CORRUPT[:1]), pytest.raises(ValueError, match="must match"):
        small(torch.tensor([[1, 2]]))


@pytest.mark.slow
def test_mlp_5_feeds_the_routing_heads_from_the_settling_move():
    model, world = mwi.load("classic+nomidflip-6x6"), mwi.world("classic+nomidflip-6x6")

    def task(seed):
        pairs = world.pairs(64, seed, settling=True)
        own = (world.only_in(name, *pairs) for name in ("nomidflip", "classic"))
        return *pairs, mwi.logit_difference(model, *own)

    edges = mwi.patch_edges(model, *task(0))
    places = edges.top(66).df.set_index("edge")["pos"]
    assert places["m5->a6.h0<v>"] == places["m5->a6.h5<k>"] == 13
    found, control = mwi.faithfulness(model, edges.top(663), *task(2)).df["value"]
    assert found > 0.7
    assert abs(control) < 0.1
