"""Rules, heads and graphs, on models whose answers are known and against plain hooks."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeRegressor

import mwi
from mwi.hooks.explanations.trees import grown
from mwi.scoring.tracks import planted

GAME, AGAINST = "c2 b2 b3 d2 e3", ["a6", "f6"]


def lead(model):
    token, *others = (mwi.world("classic-6x6").vocab.index(x) for x in ["f2", *AGAINST])
    return lambda logits: logits[:, -1][:, token] - logits[:, -1][:, others].mean(1)


@pytest.fixture(scope="module")
def graph(model):
    return mwi.trace(model, GAME, token="f2", against=AGAINST)


@pytest.fixture(scope="module")
def transcoder(model, games):
    pytest.importorskip("sparsify")
    return mwi.train_sae(model, games, layer=6, units=128, k=16, samples=30_000, transcoder=True)


@pytest.mark.parametrize("seed", range(3))
def test_trees_are_those_of_scikit_learn(seed):
    rng = torch.Generator().manual_seed(seed)
    holds = torch.rand(600, 12, generator=rng) < 0.4
    acts = (holds.float() @ torch.randn(12, 5, generator=rng)).relu() + 50
    acts += 0.1 * torch.randn(600, 5, generator=rng)
    found = grown(holds, acts, 3, 20)(holds)
    for unit in range(5):
        tree = DecisionTreeRegressor(max_depth=3, min_samples_leaf=20).fit(holds, acts[:, unit])
        np.testing.assert_allclose(found[:, unit], tree.predict(holds), atol=1e-3)


def test_a_planted_rule_is_found_in_the_labels_words_and_noise_is_not(model):
    world = mwi.world("classic-6x6")
    games = world.sample(80, seed=0)
    board = dict(zip(world.squares, np.moveaxis(games.labels("board"), 2, 0), strict=True))
    rule = torch.from_numpy((board["b2"] == 0) & (board["c3"] == 2)).float()
    known = {
        tuple(game[: n + 1]): rule[row, n]
        for row, game in enumerate(games.tokens.tolist())
        for n in range(len(game))
    }

    class Planted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.units = torch.nn.Embedding(len(world.vocab), 1), torch.nn.Identity()

        def forward(self, tokens):
            on = [[known.get(tuple(x[: n + 1]), 0) for n in range(len(x))] for x in tokens.tolist()]
            on, noise = torch.tensor(on).float(), (tokens.cumsum(1) * 12.9898).sin()
            return self.units(torch.stack([on, -on, noise, 0 * on], 2))

    wrapped = mwi.wrap(Planted(), sites={"mlp_post": ["units"]})
    rules = mwi.explain_neurons(wrapped, games, ["board", "played"], layer=0)
    for unit in (0, 1):
        assert {*rules.df["rule"][unit].split(" and ")} == {"b2 empty", "c3 yours"}
    np.testing.assert_allclose(rules.df.loc[:1, ["r2", "rule_r2"]], 1, atol=1e-5)
    assert rules.df["r2"][2] < 0.05
    assert np.isnan(rules.df["r2"][3])
    assert rules.df["rule"][3] == "always"
    assert np.isnan(rules.recovered)
    assert {0, 1} <= {*rules.search("c3 yours", "b2")["unit"]}
    assert rules.search("3 yours").empty
    assert rules.tree(0)["mean"].round(4).tolist() == [1, 0, 0]


def test_true_labels_restore_the_prediction_and_those_of_other_games_restore_less(model):
    games = mwi.world("classic-6x6").sample(100, seed=0)
    true = mwi.explain_neurons(model, games, "board", layer=5)
    other = mwi.explain_neurons(
        model, games, games[np.roll(np.arange(100), 1)].target("board"), layer=5
    )
    assert true.recovered > 0.6
    assert other.recovered < true.recovered - 0.3
    assert np.isnan(
        mwi.explain_neurons(mwi.untrained(model), games[:30], "board", layer=5).recovered
    )
    intact = true.stand_ins.set_index("arm")["value"]["intact"]
    assert intact == pytest.approx(mwi.evaluate(model, games).kl, rel=0.5)


def test_labels_may_be_tokens_numbers_and_named(model):
    games = mwi.world("classic-6x6").sample(40, seed=0)
    move = mwi.Target(np.cumsum(games.mask, 1), games.mask, "numbers")
    rules = mwi.explain_neurons(model, games, {"move": move, "last": "token"}, layer=0, depth=2)
    assert len(rules.search("move above"))
    assert len(rules.search("last"))
    with pytest.raises(ValueError, match="two or more games"):
        mwi.explain_neurons(model, games[[0, 0, 0]], "board", layer=0)


def test_scores_are_gradients_with_patterns_scales_and_gains_held(model, graph):
    acts = {}

    def hold(x, hook):
        return x.detach()

    def keep_pre(x, hook):
        acts["pre"] = x

    def as_gain(x, hook):
        pre = acts["pre"]
        acts[hook.layer()] = new = pre * (x / pre).detach()
        return new

    hooks = [
        (lambda name: name.endswith(("hook_scale", "hook_pattern")), hold),
        (lambda name: name.endswith("hook_pre"), keep_pre),
        (lambda name: name.endswith("hook_post"), as_gain),
        ("hook_embed", lambda x, hook: x.detach().requires_grad_()),
    ]
    with torch.enable_grad():
        value = lead(model)(model.run_with_hooks(mwi.prompts(model, GAME).tokens, fwd_hooks=hooks))
        slopes = torch.autograd.grad(value, [acts[layer] for layer in range(8)])
    wanted = torch.cat([acts[layer].detach() * slope for layer, slope in enumerate(slopes)])
    at = graph.df[["layer", "pos", "unit"]].to_numpy().T
    np.testing.assert_allclose(graph.df["score"], wanted[*at], atol=1e-4)
    assert len(graph.df) == wanted.numel()
    assert graph.lead == pytest.approx(value.item())


def test_an_edge_into_the_logit_is_the_neurons_direct_share(model, graph):
    edges = graph.edges.merge(graph.nodes, left_on="source", right_on="node")
    edge = edges.query("target.str.startswith('logit') and layer == 7").iloc[0]
    parts = [mwi.decompose(model, GAME, token="f2", against=x, within="m7") for x in AGAINST]
    wanted = np.mean([part.by_game[0, edge["unit"]] for part in parts])
    assert edge["weight"] == pytest.approx(wanted, abs=1e-4)


def test_the_reported_ablation_is_real_and_beats_random_units(model, graph):
    def zero(x, hook):
        for row in graph.df[:10].query(f"layer == {hook.layer()}").itertuples():
            x[:, row.pos, row.unit] = 0

    hooks = [(lambda name: name.endswith("hook_post"), zero)]
    with torch.no_grad():
        left = lead(model)(model.run_with_hooks(mwi.prompts(model, GAME).tokens, fwd_hooks=hooks))
    own, random = graph.ablation.query("top == 10")["value"]
    assert own == pytest.approx(1 - left.item() / graph.lead, abs=1e-4)
    assert own > 0.4 > 2 * random
    found = mwi.ablate(model, GAME, lead(model), kind="zero", neurons=graph.df[:10], together=True)
    assert found.values.item() == pytest.approx(left.item(), abs=1e-4)


def test_each_measured_effect_is_that_of_zeroing_the_unit_alone(model, graph):
    measured = graph.df.dropna()
    assert len(measured) == 64
    for row in measured.iloc[[0, -1]].itertuples():
        one = torch.arange(512) == row.unit
        with mwi.edit(
            model, lambda x, one=one: x * ~one, layer=row.layer, site="mlp_post", pos=row.pos
        ):
            left = lead(model)(model(mwi.prompts(model, GAME).tokens)).item()
        assert row.effect == pytest.approx(graph.lead - left, abs=1e-3)


def test_any_set_of_neurons_one_by_one(model, games):
    metric, tokens = lead(model), games.tensor()[:4, :6]
    grid = mwi.ablate(model, tokens, metric, layers=[5, 6], neurons=[3, 9], by_pos=True).values
    pairs = mwi.ablate(model, tokens, metric, neurons=[(6, 3), (5, 9)], by_pos=True)
    torch.testing.assert_close(pairs.values, grid[[1, 0], :, [0, 1]])
    table = pd.DataFrame({"layer": [6, 5], "pos": [5, 4], "unit": [3, 9]})
    placed = mwi.ablate(model, tokens, metric, neurons=table)
    torch.testing.assert_close(placed.values, grid[[1, 0], [5, 4], [0, 1]])
    assert placed.df[["layer", "pos", "neuron"]].to_numpy().tolist() == table.to_numpy().tolist()
    heads = mwi.ablate(model, tokens, metric, layers=[6], together=True).values
    torch.testing.assert_close(
        heads, mwi.ablate(model, tokens, metric, over="attn", by_pos=False, layers=[6]).values
    )


def test_a_transcoder_rebuilds_the_mlp_and_its_latents_are_nodes(model, games, transcoder):
    x, y = (
        mwi.activations(model, games, site=s, layers=[6])[0][games.mask]
        for s in ("mlp_in", "mlp_out")
    )
    assert transcoder(x, y).fvu < 0.5
    graph = mwi.trace(model, GAME, token="f2", against=AGAINST, dictionaries={6: transcoder})
    assert {*graph.nodes["kind"]} == {"logit", "latent", "error", "token"}
    assert graph.df.groupby("pos").size().max() <= 16
    assert {*graph.df["layer"]} == {6}
    top = graph.df.iloc[0]
    change = top["activation"] * transcoder.W_dec[int(top["unit"])]
    with mwi.steer(model, layer=6, site="mlp_out", direction=-change, pos=int(top["pos"])):
        left = lead(model)(model(mwi.prompts(model, GAME).tokens)).item()
    found = mwi.ablate(
        model, GAME, lead(model), kind="zero", neurons=graph.df[:1], dictionary=transcoder
    )
    assert found.values.item() == pytest.approx(left, abs=1e-3)
    assert graph.ablation["value"][0] == pytest.approx(1 - left / graph.lead, abs=1e-3)
    rules = mwi.explain_neurons(model, games, "board", dictionary=transcoder)
    assert len(rules.df) == 128
    assert 0 < rules.recovered < 1
    other = copy.deepcopy(transcoder)
    told = mwi.trace(model, GAME, dictionaries={6: other}, rules=rules, measure=0).nodes
    assert told.query("kind == 'latent'")["about"].str.contains("rule|R²").all()
    other.W_dec.data *= -1
    for arguments in ((model, other), (mwi.untrained(model), transcoder)):
        with pytest.raises(ValueError, match="another model's or dictionary's"):
            mwi.trace(arguments[0], GAME, dictionaries={6: arguments[1]}, rules=rules)


def test_a_dictionary_that_misses_nothing_leaves_no_error(model, graph):
    class Whole(torch.nn.Module):
        def encode(self, x):
            return torch.cat([x, -x], 1).relu()

        def decode(self, units):
            return torch.sub(*units.chunk(2, 1))

    found = mwi.trace(model, GAME, token="f2", against=AGAINST, dictionaries={7: Whole()})
    parts = [mwi.decompose(model, GAME, token="f2", against=x) for x in AGAINST]
    constant = np.mean([part.by_game[0, -1] for part in parts])
    assert "error" not in {*found.nodes["kind"]}
    assert {*found.df.query("score != 0")["pos"]} == {4}
    assert found.df["score"].sum() == pytest.approx(graph.lead - constant, abs=1e-3)


def test_a_saved_graph_is_drawn_again_and_against_may_be_a_mask(model, graph, tmp_path):
    graph.save(tmp_path / "graph.json")
    assert len(mwi.load_study(tmp_path / "graph.json").plot().data) == len(graph.plot().data)
    mask = np.isin(mwi.world("classic-6x6").vocab, AGAINST)
    assert mwi.trace(model, GAME, token="f2", against=mask, measure=0).lead == graph.lead


def test_what_a_graph_cannot_honour_is_refused(model):
    with pytest.raises(ValueError, match="one game"):
        mwi.trace(model, [GAME, GAME])
    with pytest.raises(ValueError, match="token itself"):
        mwi.trace(model, GAME, token="f2", against=["f2"])
    with mwi.edit(model, torch.zeros_like, layer=0), pytest.raises(ValueError, match="no hook"):
        mwi.trace(model, GAME)
    with torch.inference_mode():
        early = mwi.trace(model, GAME, pos=1)
    pd.testing.assert_frame_equal(early.df, mwi.trace(model, "c2 b2").df)


def test_a_head_is_explained_by_the_edges_that_were_planted():
    task = mwi.scoreboard_tasks("circuits")["planted"]
    into = [
        edge
        for edge in planted.EDGES
        if edge.endswith(("<q>", "<k>", "<v>")) and "->a0" not in edge
    ]
    assert into
    for edge in into:
        writer, reader = edge.split("->")
        layer, head, side = (
            int(reader[1]),
            int(reader[4]),
            {"q": "query", "k": "key", "v": "value"}[reader[-2]],
        )
        table = mwi.explain_head(task.model, task.clean, layer=layer, head=head, pos=-1).tables[
            "inputs"
        ]
        shares = table.query("side == @side and component != 'constant'").set_index("component")[
            "value"
        ]
        fed = {e.split("->")[0] for e in planted.EDGES if e.endswith(reader)}
        assert shares.abs().drop(fed).max() < 0.05
        assert side == "query" or shares[[*fed]].sum() > 0.8, (writer, reader)


def test_attention_by_label_and_the_circuits_are_those_of_the_weights(model, probe, games):
    found = mwi.explain_head(model, games, layer=6, head=0, probe=probe, label="played").tables
    pattern = mwi.activations(model, games, site="pattern", layers=[6])[0, :, :, 0]
    given = (pattern * torch.from_numpy(games.mask)[..., None]).sum(1)
    at = games.tensor() == games.world.vocab.index("b2")
    share = found["by label"].set_index("source")["share"]["b2 played"]
    assert share == pytest.approx(float(given[at].sum() / given.sum()), rel=1e-4)

    stream = mwi.activations(model, games, site="resid_pre", layers=[6])[0][games.mask]
    attn = model.blocks[6].attn
    assert model.cfg.normalization_type == "RMSPre"
    scale = (stream.square().mean(1) + model.cfg.eps).rsqrt().median()

    def step(name):
        square, to = name.split()
        unit = probe.direction(5, feature=square, to=to)
        return unit * (stream @ unit).std() * scale

    qk, ov = found["QK"].iloc[0], found["OV"].iloc[0]
    with torch.no_grad():
        score = step(qk["query"]) @ attn.W_Q[0] @ attn.W_K[0].T @ step(qk["source"])
        unit = probe.direction(6, feature=ov["written"][:2], to=ov["written"][3:])
        moved = step(ov["source"]) @ attn.W_V[0] @ attn.W_O[0] @ unit / (stream @ unit).std()
    assert qk["value"] == pytest.approx(score.item() / attn.attn_scale, rel=1e-3)
    assert ov["value"] == pytest.approx(moved.item(), rel=1e-3)


def test_a_split_by_source_is_each_games_own_whatever_its_padding(model):
    both = mwi.decompose(model, ["c2 b2", GAME], token="b3", within="a6.h0")
    alone = mwi.decompose(model, "c2 b2", token="b3", within="a6.h0")
    torch.testing.assert_close(both.by_game[0, :2], alone.by_game[0, :2], atol=1e-5, rtol=1e-4)
    assert both.components[:2] == ["pos 0", "pos 1"]
    assert not both.by_game[0, 2:5].any()
    with pytest.raises(ValueError, match="cannot attend"):
        mwi.decompose(model, GAME, site="k", layer=6, head=0, pos=1, source=3)


@pytest.mark.parametrize("kind", ["html", pytest.param("pdf", marks=pytest.mark.slow)])
def test_figures_are_saved(kind, graph, model, tmp_path):
    if kind == "pdf" and not pytest.importorskip("shutil").which("chromium"):
        pytest.skip("Kaleido needs a Chromium")
    for result in (graph, mwi.circuit(model, ["input->logits"])):
        result.save(path := tmp_path / f"figure.{kind}")
        assert path.read_bytes()[:20].lower().lstrip().startswith((b"<html", b"<!doctype", b"%pdf"))
