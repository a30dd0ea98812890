"""Defaults that could give a plausible wrong number must give the right one, or refuse."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import nn
from transformers import PreTrainedTokenizerFast

import mwi
from mwi import stats
from mwi.hooks.circuits.graph import Graph, node_of
from mwi.hooks.circuits.random_circuits import random_circuit
from mwi.inputs import splits
from tests.conformance.architectures import built

SHORT, LONG = "c2 b2", "c2 b2 b3 b4"


@pytest.fixture(scope="module")
def metric(model):
    return mwi.logit_difference(model, "b3", "e3")


# Tests that could say the wrong thing


@pytest.fixture(scope="module")
def hidden():
    """A belief is held along loud directions, which the output uses, and along quiet exact ones."""
    rng = torch.Generator().manual_seed(0)
    belief = torch.randn(600, 3, generator=rng).softmax(1)
    table = torch.cat([belief + 0.05 * torch.randn(600, 3, generator=rng), 0.5 * belief], 1)
    net = nn.Sequential(nn.Embedding.from_pretrained(100 * table), nn.Linear(6, 3, bias=False))
    net[1].weight.data = torch.eye(3, 6) / 100
    return mwi.wrap(net, ["0"]), torch.arange(600).view(60, 10), belief.view(60, 10, 3)


@pytest.mark.parametrize(
    ("predicts", "kind"),
    [("distributions", "linear"), ("distributions", "logistic"), ("numbers", "linear")],
)
def test_an_edit_of_a_belief_moves_the_output_and_not_only_the_reading(hidden, predicts, kind):
    model, tokens, belief = hidden
    probe = mwi.train_probe(model, tokens, mwi.Target(belief, tokens >= 0, predicts), kind=kind)
    to, before = torch.tensor([0.7, 0.2, 0.1]), model(tokens)[:, -1]
    for given_to in (to.tolist(), to.expand(60, 3)):
        with mwi.intervene(model, probe, to=given_to):
            after, read = model(tokens)[:, -1], probe.predict(model, tokens)[0, :, -1]
        np.testing.assert_allclose(read, to.expand(60, 3), atol=1e-3)
        assert (after - to).norm() < 0.35 * (before - to).norm()
    if kind == "linear":  # the control: along the weights alone, the reading is all that moves
        with mwi.intervene(model, mwi.Probe(**vars(probe) | {"pattern": 0 * probe.weight}), to=to):
            assert (model(tokens)[:, -1] - to).norm() > 0.9 * (before - to).norm()


def test_what_to_may_be(hidden, tmp_path):
    model, tokens, belief = hidden
    target = mwi.Target(belief, tokens >= 0, "distributions", ("a", "b", "c"))
    mwi.train_probe(model, tokens, target).save(tmp_path / "p")
    probe = mwi.load_probe(tmp_path / "p")
    with mwi.intervene(model, probe, to="b"):
        by_name = model(tokens)
    with mwi.intervene(model, probe, to=[0, 1, 0]):
        assert torch.equal(model(tokens), by_name)
        with pytest.raises(ValueError, match="one distribution or an outcome for each game"):
            model(tokens[:3])
    for to, message in [([0.5, 0.5], r"give \[3\] values"), ([0.5, 0.1, 0.1], "no distribution")]:
        with pytest.raises(ValueError, match=message), mwi.intervene(model, probe, to=to):
            pass
    bare = mwi.Probe(**vars(probe) | {"pattern": None})
    with pytest.raises(ValueError, match="fit it again"), mwi.intervene(model, bare, to="a"):
        pass


@given(st.integers(0, 110), st.booleans(), st.booleans(), st.integers(0, 99))
def test_every_edge_of_a_random_circuit_lies_on_a_whole_path(size, parallel, attn_only, seed):
    graph = Graph(2, 3, 8, parallel, attn_only)
    size = min(size, len(graph.edges))
    chosen = random_circuit(graph, size, np.random.default_rng(seed))
    ends = [[node_of(end) for end in graph.edges[number].split("->")] for number in chosen]
    assert len(set(chosen)) == size
    assert {writer for writer, _ in ends} - {"input"} == {reader for _, reader in ends} - {"logits"}


def test_the_random_control_carries_something_and_a_share_of_noise_is_unbounded(model, metric):
    found = mwi.faithfulness(model, [(6, 0)], [SHORT], ["c2 d2"], metric, controls=3)
    assert found.df["arm"].tolist() == ["circuit", "random circuits"]
    assert abs(found.df["value"][1]) > 1e-3
    mixed = [SHORT, "c2 d2", "b3 b2"], ["c2 d2", SHORT, "b3 b4"]
    found = mwi.faithfulness(model, [(6, 0)], *mixed, metric, controls=1)
    assert found.df["high"][0] == np.inf
    assert "noise" in found.caption
    swept = mwi.patch(model, *mixed, metric, over="mlp", by_pos=False)
    assert swept.df["share"].isna().all()
    assert "no share" in swept.caption


def test_an_estimate_is_not_captioned_as_a_measurement(model, metric):
    exact, estimate = (
        mwi.patch(model, SHORT, "c2 d2", metric, layers=[7], method=method)
        for method in ("exact", "attribution")
    )
    assert exact.df["share"].notna().all()
    assert "estimate" in estimate.caption
    assert "estimate" not in exact.caption


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=9))
def test_an_interval_holds_its_value_also_at_the_top_of_a_statistic(values):
    centred = np.array(values) - np.mean(values)
    value, low, high = stats.bootstrap(lambda total: -np.square(total), centred)
    assert low <= value <= high


def test_a_gradient_that_is_nan_is_blamed_on_what_made_it(model, metric):
    def flat(logits):
        return (0 * logits[:, -1, 3]).sqrt()

    with pytest.raises(ValueError, match="its own gradient is NaN"):
        mwi.patch(model, SHORT, "c2 d2", flat, method="attribution")
    edit = mwi.edit(model, lambda acts: acts + (0 * acts).sqrt(), layer=6)
    with edit, pytest.raises(ValueError, match="model's gradient at blocks"):
        mwi.patch(model, SHORT, "c2 d2", metric, method="attribution")


# Answers that could leak


@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from("abcdefgh")), min_size=1, max_size=30),
    st.integers(0, 99),
)
def test_no_copy_and_no_group_is_on_both_sides(games, seed):
    kinds, names = (np.array(part) for part in zip(*games, strict=True))
    fitted, held_out = splits.split(splits.joined(splits.numbered(kinds), names), 0.3, seed)
    assert sorted([*fitted, *held_out]) == [*range(len(games))]
    assert not {*kinds[fitted]} & {*kinds[held_out]}
    assert not {*names[fitted]} & {*names[held_out]}


def test_a_label_that_can_only_be_learnt_by_heart_is_read_at_chance():
    rng = np.random.default_rng(0)
    model = mwi.wrap(nn.Sequential(nn.Embedding(80, 128)), ["0"])
    copies, label = np.repeat(np.arange(80), 6)[:, None], np.repeat(rng.integers(2, size=80), 6)
    found = mwi.evaluate_probe(model, copies, label.tolist(), holdout=0.5).df
    assert found["value"].max() < 0.75
    assert (found["high"] - found["low"]).min() > 0.2  # of 40 games, and not of 240
    # Two sentences of one author differ in a token that is not read.
    pairs = np.stack([np.tile(np.arange(6), 80), copies[:, 0]], 1)
    assert mwi.evaluate_probe(model, pairs, label).score.accuracy[0] > 0.95
    assert mwi.evaluate_probe(model, pairs, label, groups=pairs[:, 1]).score.accuracy[0] < 0.8
    with pytest.raises(ValueError, match="copies of a game"):
        mwi.evaluate_probe(model, copies[:6], [0, 1] * 3)


def test_pokers_frequency_table_knows_nothing_of_the_hand_that_it_scores():
    model, hands = mwi.load("holdem"), mwi.world("holdem").sample(1, seed=3)
    for given_hands in (hands, hands[[0, 0, 0]]):
        table = mwi.evaluate(model, given_hands).by_kind.query("arm == 'frequency table'")
        assert table.set_index("kind")["value"].filter(like="action").to_numpy() == pytest.approx(
            np.log(7)
        )


# Positions and padding


def test_a_position_past_the_context_is_refused(model, games):
    longer = np.pad(games.tokens[:2], ((0, 0), (0, 2)), constant_values=37)
    for pos in (-1, slice(-3, None), 33, np.arange(34) == 33):
        with pytest.raises(ValueError, match="context holds 32"):
            mwi.logit_lens(model, longer, pos=pos)
    edit = mwi.steer(model, layer=0, mode="scale", strength=0, pos=-1)
    with edit, pytest.raises(ValueError, match="context holds 32"):
        mwi.activations(model, longer)
    inside = mwi.logit_lens(model, longer, pos=-3).logits
    torch.testing.assert_close(inside, mwi.logit_lens(model, longer[:, :32]).logits)


def test_a_worlds_own_padding_is_no_move(model):
    games = mwi.world("classic-6x6").from_tokens([SHORT, LONG])
    assert torch.equal(mwi.prompts(model, games.tensor()).mask, torch.tensor(games.mask))
    with mwi.steer(model, layer=3, mode="scale", strength=0, pos=-1):
        together, alone = model(games.tensor()), model(games.tensor()[:1, :2])
    torch.testing.assert_close(together[0, :2], alone[0], atol=1e-3, rtol=0)


def board(games):
    return games.target("board")


LABELLED = {
    "score": lambda m, p, x, last: p.score(m, x, pos=last),
    "function": lambda m, p, x, last: mwi.evaluate_probe(m, x, board, pos=last),
    "head": lambda m, p, x, last: mwi.explain_head(
        m, x, layer=1, head=0, label=["token", "played"], pos=last
    ),
    "rules": lambda m, p, x, last: mwi.explain_neurons(m, x, "played", layer=0, depth=1),
    "neuron": lambda m, p, x, last: mwi.neuron(m, x, layer=1, index=3, label="colour"),
    "dictionary": lambda m, p, x, last: mwi.score_dictionary(m, x, "colour", layer=1),
    "evaluate": lambda m, p, x, last: mwi.evaluate(m, x),
}


@pytest.mark.parametrize("tool", LABELLED)
def test_a_worlds_labels_follow_games_that_are_padded_on_the_left(model, probe, games, tool):
    right = mwi.prompts(model, [game[: 5 + i % 4] for i, game in enumerate(games.tokens[:12])])
    order = right.mask.byte().argsort(dim=1, stable=True)
    left = mwi.prompts(model, (right.tokens * right.mask).gather(1, order))
    wanted = LABELLED[tool](model, probe, right, right.last()).df
    for form in (left, left.tokens):
        found = LABELLED[tool](model, probe, form, left.last()).df
        pd.testing.assert_frame_equal(found, wanted, atol=1e-3)


def test_moves_are_counted_from_each_games_own_start(model, probe, games):
    right = [game[: 5 + i % 4].tolist() for i, game in enumerate(games.tokens)]
    left = np.array([[0] * (8 - len(game)) + game for game in right])
    found, wanted = (probe.score(model, form).by_move() for form in (left, right))
    pd.testing.assert_frame_equal(found, wanted)


def test_a_mean_is_never_a_games_own_value(model, metric):
    for games, options in [
        ([SHORT, LONG], {}),
        ([SHORT, LONG, LONG], {}),
        ([LONG], {"reference": [LONG]}),
    ]:
        with pytest.raises(ValueError, match="no other game reaches position 3"):
            mwi.ablate(model, games, metric, layers=[7], **options)
    with pytest.raises(ValueError, match="no other game is as long"):
        mwi.ablate(model, [LONG, LONG], metric, kind="resample")
    early = mwi.ablate(model, ["c2 d2", LONG], metric, over="resid", pos=1, layers=[0])
    assert (early.by_game[:, 0] - early.before_by_game).abs().min() > 0.01


@pytest.mark.parametrize("site", ["resid_post", "pattern"])
def test_an_edits_function_sees_no_padding(model, site):
    def mixes(acts):
        return (acts + acts.mean(1, keepdim=True)).flip(-1)

    games = mwi.world("classic-6x6").from_tokens([SHORT, LONG])
    with mwi.edit(model, mixes, layer=3, site=site):
        alone = mwi.logit_lens(model, SHORT).logits[-1, 0]
        found = [mwi.logit_lens(model, games).logits[-1, 0], model(games.tensor())[0, 1].detach()]
    torch.testing.assert_close(found, [alone, alone], atol=1e-3, rtol=0)


# Text


def test_chat_text_and_chat_messages_get_one_start_token():
    words = ["<unk>", "<s>", "user", "says", "hello", "reply"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="<unk>")
    model, chat = (
        mwi.wrap(built("llama"), tokenizer=tokenizer),
        [{"role": "user", "content": "hello"}],
    )
    with pytest.raises(ValueError, match="no chat template"):
        mwi.prompts(model, chat)
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role }} says {{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %} reply{% endif %}"
    )
    for text in (chat, [chat], "<s>user says hello reply", "user says hello reply"):
        assert mwi.prompts(model, text).tokens.tolist() == [[1, 2, 3, 4, 5]]
    with pytest.raises(ValueError, match="not in the tokenizer's vocabulary"):
        mwi.logit_difference(model, "goodbye", "hello")


def test_an_answer_is_the_token_that_a_prompt_would_go_on_with():
    pieces = ["<unk>", "▁", "▁Oslo", "Oslo", "4"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")
    model, numbered = mwi.wrap(built("llama"), tokenizer=tokenizer), torch.arange(30.0)[None, None]
    found = [int(mwi.logit_difference(model, x, 0)(numbered)) for x in (" Oslo", "Oslo", "4")]
    assert found == [2, 3, 4]
    with pytest.raises(ValueError, match="is 2 tokens"):
        mwi.logit_difference(model, " 4", 0)


# Probes


def test_a_probe_knows_its_own_model_in_another_form_and_no_other(model, probe, games, metric):
    half = copy.deepcopy(model).to(torch.bfloat16, print_details=False)
    assert probe.score(half, games[:4]).accuracy[5] > 0.97
    module = built("llama")
    tokens = torch.randint(3, 30, (6, 5), generator=torch.Generator().manual_seed(0))
    own = mwi.train_probe(mwi.wrap(module), tokens, [0, 1] * 3)
    assert own.predict(mwi.wrap(module.model), tokens).shape == (2, 6, 5)

    other, edit = mwi.load("classic+nomidflip-6x6"), {"feature": "b2", "to": "mine"}
    for use in (
        lambda: probe.score(other, games),
        lambda: mwi.intervene(other, probe, **edit).__enter__(),
        lambda: mwi.decompose(other, SHORT, probe=probe, to="mine"),
        lambda: mwi.score_edits(other, probe, games),
    ):
        with pytest.raises(ValueError, match="other weights"):
            use()
    matched = mwi.load_probe("classic+nomidflip-6x6", "board")
    assert len(mwi.cross_probe(other, SHORT, metric, matched=matched, cross=probe, **edit).df) == 4


def test_a_hooks_full_name_keeps_its_layer(model, games, metric):
    site = "blocks.5.hook_resid_post"
    found = mwi.evaluate_probe(model, games[:6], "board", site=site)
    tables = [found.df, mwi.align(model, games[:5], model, site=site).df]
    tables.append(mwi.patch(model, SHORT, "c2 d2", metric, over=site).df)
    assert [set(table["layer"]) for table in tables] == [{5}] * 3
    with mwi.intervene(model, found.probe, feature="a1", to="mine", layers=[5]):
        assert found.probe.predict(model, SHORT)[0, 0, -1, 0] == 1
    with pytest.raises(ValueError, match="only layer 5"):
        found.probe.direction(4, feature="a1", to="mine")


def test_a_probe_from_elsewhere(model, probe, games):
    weight = 40 * probe.weight[5].view(256, 6, 6, 3)
    names = {"names": probe.names, "features": probe.features, "label": "board"}
    theirs = mwi.Probe.from_weights(weight, 40 * probe.bias[5], layer=5, **names)
    score = theirs.score(model, games)
    assert score.accuracy[0] == pytest.approx(probe.score(model, games).accuracy[5], abs=1e-3)
    assert "majority" not in set(score.df["metric"])
    with mwi.intervene(model, theirs, feature="b2", to="empty"):
        scores = theirs(mwi.activations(model, SHORT, layers=[5])[0, 0, -1])[7]
    assert 30 < scores[0] - scores[1:].max() < 80  # half as much again as its usual lead
    with pytest.raises(ValueError, match=r"give \[d, \*feature, 3\]"):
        mwi.Probe.from_weights(weight.mT, layer=5, **names)


def test_a_label_for_each_sentence_and_a_probe_for_each_head(tmp_path):
    model, rng = mwi.wrap(built("qwen3")), np.random.default_rng(0)
    games = [rng.integers(3, 30, n).tolist() for n in rng.integers(3, 8, 120)]
    z = mwi.activations(model, games, site="z")[:, :, -1]
    truth = np.where(z[1, :, 2, 0] > z[1, :, 2, 0].median(), "true", "false")
    found = mwi.evaluate_probe(model, games, truth, site="z", by_head=True, l2=1e-3)
    best = found.df.query("arm == 'probe'").nlargest(1, "value").iloc[0]
    assert (best["layer"], best["head"], best["value"] > 0.85) == (1, 2, True)
    assert found.plot().data[0].type == "heatmap"
    mwi.train_probe(model, games, truth, site="z", by_head=True).save(tmp_path / "p")
    every = mwi.load_probe(tmp_path / "p")
    alone = mwi.fit_probe(z[1, :, 2], torch.tensor(truth == "true"))
    torch.testing.assert_close(every(z)[1, 2], alone(z[1, :, 2]), atol=1e-4, rtol=0)
    one = every.of_head(1, 2)
    assert (one.predict(model, games)[0] == every.predict(model, games)[1, 2]).all()
    assert one.direction(1, to="true").view(4, -1).any(1).tolist() == [False, False, True, False]


# Files


def test_no_save_replaces_a_file_of_another_kind(model, probe, stored):
    circuit, result = mwi.circuit(model, ["input->logits"]), mwi.evaluate(model, [LONG])
    for thing, name in [
        (circuit, "model.safetensors"),
        (circuit, "card.json"),
        (probe, "model.safetensors"),
        (result, "card.json"),
    ]:
        with pytest.raises(ValueError, match="is not replaced"):
            thing.save(stored / name)
    mwi.load(stored)
    for thing, name in [(circuit, "a.json"), (probe, "b"), (result, "c.json")] * 2:
        thing.save(stored / name)


@pytest.mark.parametrize(("sign", "signed"), [(1, True), (-1, True), (1, False)])
def test_mib_takes_the_circuits_own_edges_from_its_file(model, metric, tmp_path, sign, signed):
    edges = mwi.patch_edges(model, SHORT, "c2 d2", lambda x: sign * metric(x), method="eap")
    (circuit := edges.top(50, signed=signed)).save(path := tmp_path / "circuit.json")
    stored = json.loads(path.read_text())
    ranked = sorted(stored["edges"], key=lambda edge: -stored["edges"][edge]["score"])
    assert ranked[:50] == circuit.edges
    assert mwi.load_circuit(path).df.equals(circuit.df)
    unmarked = {
        edge: {"score": x["score"], "in_graph": False} for edge, x in stored["edges"].items()
    }
    path.write_text(json.dumps({"cfg": stored["cfg"], "edges": unmarked}))
    assert mwi.load_circuit(path).top(50).edges == circuit.edges


@pytest.mark.parametrize(
    ("cfg", "edge", "message"),
    [
        ({}, {"score": 1, "in_graph": "false"}, "'in_graph' of input->logits is 'false'"),
        ({}, {"score": "high"}, "'score' of input->logits"),
        ({"n_heads": 1.5}, {"score": 1}, "'n_heads' is 1.5"),
        ({"parallel_attn_mlp": "no"}, {"score": 1}, "'parallel_attn_mlp'"),
        ({}, {}, "no edge has a score"),
    ],
)
def test_a_circuits_file_names_its_bad_field(tmp_path, cfg, edge, message):
    sizes = {"n_layers": 1.0, "n_heads": 1, "d_model": 8} | cfg
    (path := tmp_path / "c.json").write_text(
        json.dumps({"cfg": sizes, "edges": {"input->logits": edge}})
    )
    with pytest.raises(ValueError, match=message):
        mwi.load_circuit(path)


@pytest.mark.parametrize(
    ("rates", "mean", "lowest"),
    [(lambda x: -x, -60, -61), (lambda x: -1 - x, 0.5, -0.5), (lambda x: -x, 0.5, 0)],
)
def test_only_a_species_that_cannot_be_negative_is_clamped(rates, mean, lowest):
    scales = mwi.reservoir(rates, species=["v"], mean=[mean], deviation=[1]).scales
    assert float(scales.place(-torch.ones(1))) == pytest.approx(lowest, abs=1e-4)
