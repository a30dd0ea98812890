import copy
import json
import re
import sys
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mwi
from mwi.models.config import Config
from mwi.models.gpt import PlainGPT
from tests import oracle
from tests.families import exported


@pytest.fixture(autouse=True)
def few_games_to_fit_on(monkeypatch):
    monkeypatch.setattr("mwi.explorer.tokens._FIT_TOKENS", 1500)


def shown(explorer):
    """Each time, the still is drawn too, and each of its pictures must be well formed."""
    scene = json.loads(explorer._scene)
    for picture in re.findall(r'svg\+xml,([^"]*)"', explorer._still()["text/html"]):
        ElementTree.fromstring(unquote(picture))
    return {panel.get("name", panel.get("title")): panel for panel in scene["panels"]} | scene


def click(explorer, panel, index):
    explorer._receive(explorer, {"click": [panel, int(index)]}, [])
    return shown(explorer)


def press(explorer, label):
    (buttons,) = (panel for panel in shown(explorer)["panels"] if panel["kind"] == "buttons")
    return click(explorer, "buttons", buttons["labels"].index(label))


def executed(code, **names):
    *lines, last = code.splitlines()
    exec("\n".join(lines), names)
    return names, eval(last, names)


@pytest.fixture(scope="module")
def mixed():
    return mwi.load("classic+nomidflip-6x6")


@settings(max_examples=5)
@given(st.randoms(use_true_random=False))
def test_clicked_moves_give_the_oracles_boards(model, games, rng):
    explorer, game = mwi.explore(model, games, move=0), oracle.Game(size=6)
    moves = [*games.world.squares, "pass"]
    for move in oracle.random_game(rng, size=6)[:12]:
        scene = click(explorer, "true", moves.index(move))
        game.play(move)
        discs = {moves[i]: " BW"[disc] for i, disc in enumerate(scene["true"]["discs"]) if disc}
        assert discs == {oracle.name(at): disc for at, disc in game.discs.items()}
    assert np.dot(scene["predicted"]["probs"], scene["predicted"]["legal"]) > 0.9


def test_an_illegal_click_says_why_and_changes_nothing(model, games):
    explorer = mwi.explore(model, games)
    before, after = shown(explorer), click(explorer, "true", 14)
    assert "c3 is not a legal move" in after["error"]
    assert after["panels"] == before["panels"]


def test_clicks_cycle_a_square_through_its_states_and_back(model, games):
    explorer, square = mwi.explore(model, games, layer=7), 0
    before = shown(explorer)
    assert before["true"]["discs"][square] == 0
    discs = [click(explorer, "probed", square)["probed"]["discs"][square] for _ in range(3)]
    assert sorted(discs[:2]) == [1, 2]
    assert shown(explorer)["panels"][:4] == before["panels"][:4]


def test_the_code_gives_the_prediction_the_board_and_the_same_view(mixed):
    edits = {"b2": "yours", "c3": "mine"}
    explorer = mwi.explore(
        mixed, game=3, move=9, layer=4, head_layer=6, scale=0.5, steer=4, edits=edits
    )
    scene, (names, again) = shown(explorer), executed(explorer.code)
    np.testing.assert_allclose(scene["predicted"]["probs"], names["probs"][1:].detach(), atol=2e-5)
    assert scene["probed"]["discs"] == names["board"].tolist()  # black made move 9
    assert shown(again)["panels"] == scene["panels"]
    assert shown(explorer.set(steer=0))["predicted"] != scene["predicted"]
    assert not any(point.fwd_hooks for point in mixed.hook_dict.values())


def test_attention_and_bayes_are_the_librarys(mixed):
    games = mwi.world("classic+nomidflip-6x6").sample(1, seed=2)
    scene = shown(mwi.explore(mixed, games, move=12, head_layer=2, head=3))
    pattern = mixed.run_with_cache(games.tensor()[:, :12])[1]["pattern", 2][0, 3, -1]
    shade = np.array(scene["attention"]["shade"])[games.tokens[0, :12] - 1]
    np.testing.assert_allclose(shade, pattern, atol=1e-5)
    bayes = scene["panels"][-1]["data"][0]["y"]
    np.testing.assert_allclose(bayes, games.labels("posterior")[0, :12, 1], atol=1e-5)


def test_iagos_tokens_land_on_their_squares():
    games = mwi.world("classic+iago").sample(6, seed=0)
    scene = shown(mwi.explore("classic+iago", games[games.variant == 1], move=11))
    assert scene["true"]["discs"] == games[games.variant == 1].labels("board")[0, 10].tolist()
    assert np.dot(scene["predicted"]["probs"], scene["predicted"]["legal"]) > 0.9


def test_a_model_in_othello_gpts_tokens_gets_a_probe_fitted():
    cfg, world = (
        Config(
            n_layers=1,
            d_model=16,
            n_heads=2,
            d_mlp=16,
            d_vocab=61,
            n_ctx=59,
            act_fn="gelu",
            normalization_type="LN",
        ),
        mwi.world("classic-61"),
    )
    model = exported(PlainGPT(cfg, torch.Generator()), world=world.name)
    games = world.sample(2)
    explorer = mwi.explore(model, games, move=21)
    legal = np.flatnonzero(shown(explorer)["predicted"]["legal"])
    assert [world.squares[i] for i in legal] == list(
        np.array(world.vocab)[games.labels("legal")[0, 20] == 1]
    )
    assert click(explorer, "true", legal[0])["true"]["last"] == legal[0]
    assert "mwi.train_probe(explored_model" in explorer.code


def test_a_hand_shows_true_and_decoded_beliefs():
    hand = mwi.world("holdem").from_tokens(
        "N2 S100 AT1 As Ks P2 R100 ME CALL FLOP Jh 7h 2c ME CALL P2"
    )
    explorer = mwi.explore("holdem", hand, layer=3, scale=0.0)
    *_, equity, belief = shown(explorer)["panels"]
    names, again = executed(explorer.code)
    np.testing.assert_allclose(equity["data"][0]["y"], hand.labels("equity")[0, [7, 13]], atol=1e-5)
    np.testing.assert_allclose(equity["data"][1]["y"], names["equity"][[7, 13]], atol=1e-4)
    np.testing.assert_allclose(belief["data"][2]["y"], names["belief"][-1], atol=1e-4)
    assert shown(again)["panels"] == shown(explorer)["panels"]
    assert len(explorer.plot().data) == 8


def test_an_agents_view_knocks_out_as_the_hook_does():
    agent = mwi.load_agent("weimann2004", "CartPole-v1")
    episodes = agent.play(2, steps=20)
    explorer = mwi.explore(agent, episodes, game=1, step=7, knock_out="y3")
    with mwi.knock_out(agent, "y3"):
        logits = agent(episodes.tensor())[1, 7].detach()
    np.testing.assert_allclose(shown(explorer)["logits"]["data"][1]["y"], logits, atol=1e-4)
    names, again = executed(explorer.code)
    assert names["action"] == logits.argmax()
    assert shown(again)["logits"]["data"][1]["y"] == pytest.approx(logits.tolist(), abs=1e-4)


def test_any_hooked_model_gets_the_view_of_tokens():
    module = torch.nn.Sequential(torch.nn.Embedding(12, 4), torch.nn.Linear(4, 12))
    explorer = mwi.explore(mwi.wrap(module, sites={"resid_post": ["0"]}), [[3, 1, 4]])
    scene = click(explorer, "tokens", 1)
    top = module(torch.tensor(1)).softmax(-1).max().item()
    assert scene["the next token"]["data"][0]["y"][0] == pytest.approx(top, abs=1e-5)
    assert [control["name"] for control in scene["controls"]] == ["game", "move"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 8}, "layer is 8; use a whole number from 0 to 7"),
        ({"move": 1.5}, "whole number"),
        ({"head": 9}, "head is 9"),
        ({"heads": {"a1.h9": {"scale": 0}}}, "head is 9"),
        ({"heads": {"m1": {"scale": 0}}}, "not a head's name"),
        ({"steer": 1}, "unknown setting 'steer'"),
        ({"edits": {"z9": "mine"}}, "unknown feature 'z9'"),
        ({"edits": {"c3": "empty"}}, "never saw c3 empty"),
        ({"tokens": [1]}, "ply 1"),
    ],
)
def test_a_bad_setting_is_named_and_undone(options, message, model, games):
    explorer = mwi.explore(model, games)
    before = explorer.code
    with pytest.raises(ValueError, match=message):
        explorer.set(game=1, **options)
    assert explorer.code == before


def test_the_view_follows_the_users_own_hooks_and_new_weights(games):
    model = mwi.load("classic-6x6")
    explorer, tokens = mwi.explore(model, games, move=8), games.tensor()[:1, :8]

    def agrees():
        probs = model(tokens)[0, -1].softmax(-1)[1:].detach()
        return np.allclose(shown(explorer.set())["predicted"]["probs"], probs, atol=2e-5)

    with mwi.steer(model, site="mlp_out", layer=2, mode="scale", strength=0):
        assert agrees()
    with torch.no_grad():
        model.blocks[1].attn.W_V.zero_()
    assert agrees()


def test_an_edge_is_switched_off_and_a_node_looked_at(mixed):
    clean, corrupt = mwi.world("classic+nomidflip-6x6").pairs(2)
    circuit = mwi.circuit(mixed, ["m7->logits", "m5->a6.h5<v>"])
    explorer = mwi.explore(mixed, clean, circuit=circuit, corrupt=corrupt, game=1)
    before = shown(explorer)["predicted"]["probs"]
    after = click(explorer, "circuit edges", 0)["predicted"]["probs"]
    with mwi.ablate_edges(mixed, ["m7->logits"], corrupt[1]):
        wanted = mixed(clean[1].tensor())[0, -1].softmax(-1).detach()
    np.testing.assert_allclose(after, wanted[1:], atol=1e-4)
    assert after != before
    nodes = [node["name"] for node in shown(explorer)["circuit"]["nodes"]]
    looked = click(explorer, "circuit nodes", nodes.index("a6.h5"))
    assert "layer 6, head 5" in looked["attention"]["title"]
    assert looked["predicted"]["before"] == before
    moved = np.argmax(abs(np.subtract(after, before)))
    assert (
        f"{clean.world.squares[moved]} {before[moved]:.1%} → {after[moved]:.1%}" in looked["html"]
    )
    scene = click(explorer, "circuit nodes", nodes.index("m7"))
    names, again = executed(explorer.code)
    np.testing.assert_allclose(names["probs"].detach(), wanted, atol=1e-5)
    assert shown(again)["panels"] == scene["panels"]
    assert click(explorer, "circuit edges", 0)["predicted"]["probs"] == before
    explorer.set(off=circuit.edges)
    assert press(explorer, "Switch all edges on")["predicted"]["probs"] == before


def test_what_an_mlp_raises_is_measured_from_the_squares_that_can_be_played(mixed):
    game = mwi.world("classic+nomidflip-6x6").sample(1, seed=3)
    explorer = mwi.explore(mixed, game, circuit=mwi.circuit(mixed, ["m5->logits"]), move=14)
    shade = np.array(shown(explorer.set(node="m5"))["written"]["shade"])
    written = mixed.run_with_cache(game.tensor()[:, :14])[1]["mlp_out", 5][0, -1]
    added = (written @ mixed.W_U).detach().numpy()[1:37]  # its last norm only scales
    playable = ~np.isin(game.world.squares, ["c3", "c4", "d3", "d4"])
    added = (added - added[playable].mean()) * playable
    np.testing.assert_allclose(shade[:36], added.clip(0) / abs(added).max(), atol=1e-3)
    assert 8 < (shade > 0).sum() < 24


def test_a_move_of_either_possible_variant_counts_as_legal(mixed):
    world = mwi.world("classic+nomidflip-6x6")
    games = world.from_tokens(world.pairs(6, length=16, settling=True)[0].tokens[:, :13])
    possible = world.next_token_probs(games)[:, -1] > 0
    on_them = (mixed(games.tensor())[:, -1].softmax(-1).detach().numpy() * possible).sum(1)
    explorer = mwi.explore(mixed, games)
    pages = [shown(explorer.set(game=game))["html"] for game in range(6)]
    assert all(f"<p>{x:.1%} of the" in page for x, page in zip(on_them, pages, strict=True))
    assert any("in a variant that is still possible" in page for page in pages)


def test_a_change_stays_with_its_head(model, games):
    explorer = mwi.explore(model, games, move=9, head_layer=1, head=2, scale=0)
    ablated = shown(explorer)["predicted"]
    scene = shown(explorer.set(head_layer=3, head=0))
    assert scene["predicted"] == ablated
    assert [c["value"] for c in scene["controls"] if c["name"] == "scale"] == [1]
    scene = shown(explorer.set(scale=2))
    with (
        mwi.steer(model, layer=1, head=2, mode="scale", strength=0),
        mwi.steer(model, layer=3, head=0, mode="scale", strength=2),
    ):
        wanted = model(games.tensor()[:1, :9])[0, -1].softmax(-1).detach()
    np.testing.assert_allclose(scene["predicted"]["probs"], wanted[1:], atol=2e-5)
    assert "a1.h2 scaled by 0, a3.h0 scaled by 2" in scene["html"]
    assert shown(executed(explorer.code)[1])["panels"] == scene["panels"]


@pytest.mark.parametrize("in_a_variable", [False, True])
def test_the_code_refers_to_the_very_objects(in_a_variable, model, probe, games, monkeypatch):
    lesioned, c = copy.deepcopy(model), mwi.circuit(model, ["m7->logits"])
    lesioned.blocks[5].mlp.W_out.data.zero_()
    theirs = {"lesioned": lesioned, "c": c} if in_a_variable else {}
    for name, value in theirs.items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    explorer = mwi.explore(lesioned, games, probe=probe.crossed(), circuit=c, edits={"b2": "mine"})
    code = explorer.code
    names, again = executed(code, model=model, probe=probe, circuit=None, **theirs)
    assert (names["explored_model"], names["explored_circuit"]) == (lesioned, c)
    assert ("explored_model = lesioned" in code) == in_a_variable
    assert shown(again)["panels"] == shown(explorer)["panels"]
    monkeypatch.setattr("mwi.explorer.objects._held", {})  # as after a restart
    with pytest.raises(LookupError, match="no longer running"):
        executed(code, **theirs)


def test_a_language_models_tokens_can_all_be_seen_and_its_heads_looked_at():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    (bytewise := ByteLevelBPETokenizer()).train_from_iterator([], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise._tokenizer)
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 256, "initializer_range": 1.0}
    net = GPT2LMHeadModel(GPT2Config(**sizes, attn_implementation="eager"))
    model = mwi.wrap(net, tokenizer=tokenizer)
    explorer = mwi.explore(model, ["a \né"], circuit=mwi.circuit(model, ["a1.h1->logits"]))
    strip = shown(explorer.set(node="a1.h1"))["tokens"]
    assert strip["names"] == ["a", "␣", "↵", "<0xC3>", "<0xA9>"]
    top = executed(explorer.code)[0]["probs"].max().item()
    assert shown(explorer)["the next token"]["data"][0]["y"][0] == pytest.approx(top, abs=1e-4)
    output = net.eval()(torch.tensor([tokenizer.encode("a \né")]), output_attentions=True)
    np.testing.assert_allclose(strip["shade"], output.attentions[1][0, 1, -1].detach(), atol=1e-4)

    scene = click(explorer, "likely", 0)
    graph = executed(explorer.code)[0]["explored_graph"]
    assert [node["name"] for node in scene["trace"]["nodes"]] == graph.nodes["node"].tolist()
    assert graph.nodes["node"][0] == mwi.trace(model, "a \né").nodes["node"][0]
    scene = click(explorer, "trace nodes", 1)
    assert scene["panels"][-2]["rows"][0][-1].startswith("raises")


def test_a_predicted_move_opens_its_graph_and_a_node_its_neurons(model, games):
    explorer, squares = mwi.explore(model, games, move=14), np.array(games.world.squares)
    legal = games.labels("legal")[0, 13, 1:37] == 1
    move, illegal = legal.argmax(), ~legal & (games.labels("board")[0, 13] == 0)
    graph = mwi.trace(model, games[0], pos=13, token=squares[move], against=[*squares[illegal]])
    nodes = click(explorer, "predicted", move)["trace"]["nodes"]
    assert [node["name"] for node in nodes] == graph.nodes["node"].tolist()
    assert [node["notes"][0].split()[0] for node in nodes] == [
        f"{x:+.2f}" for x in graph.nodes["score"]
    ]

    scene, neuron = click(explorer, "trace nodes", 2), graph.nodes.iloc[2]
    names, again = executed(explorer.code)
    listed = scene[f"neurons of layer {neuron['layer']}"]
    name, _, _, score, effect, rule = listed["rows"][listed["chosen"]]
    assert effect == f"{neuron['effect']:.2f}"
    assert (name, score) == (f"{neuron['layer']}.{neuron['unit']}", f"{neuron['score']:.2f}")
    assert rule.startswith(names["explored_rules"].df["rule"][neuron["unit"]] + " (R²")
    assert rule in scene["trace"]["nodes"][2]["tip"]
    assert names["explored_graph"].lead == pytest.approx(graph.lead)
    assert shown(again)[listed["title"]]["rows"] == listed["rows"]

    assert "without your changes" in shown(explorer.set(scale=0))["trace"]["about"]
    with mwi.steer(model, site="mlp_out", layer=2, mode="scale", strength=0):
        assert "There is no graph" in shown(explorer.set())["html"]
    scene = click(explorer, "predicted", move)
    assert scene["true"]["last"] == move
    assert "trace" not in scene


def test_an_mlp_opens_its_most_active_neurons_in_any_world():
    model = mwi.load("mess3")
    explorer = mwi.explore(model, "00120", circuit=mwi.circuit(model, ["m1->logits"]), node="m1")
    acts = model.run_with_cache(torch.tensor([[0, 0, 1, 2, 0]]))[1]["post", 1][0, -1]
    rows = shown(explorer)["neurons of layer 1"]["rows"]
    assert [row[0] for row in rows] == [f"1.{unit}" for unit in acts.abs().topk(10).indices]
    assert any("belief of" in row[-1] for row in rows)


def test_the_code_keeps_the_rules_and_the_users_own_variables():
    games = mwi.world("nomidflip-6x6").sample(5, seed=0)
    explorer = mwi.explore("classic+nomidflip-6x6", games, game=2, move=9)
    mine = dict.fromkeys(["games", "model", "probe"], "mine")
    names, again = executed(explorer.code, **mine)
    assert shown(again)["panels"] == shown(explorer)["panels"]
    assert {name: names[name] for name in mine} == mine


def test_the_code_does_not_load_a_model_that_has_since_been_changed(games):
    model = mwi.load("classic-6x6")
    explorer = mwi.explore(model, games)
    assert "mwi.load(" in explorer.code
    model.blocks[3].attn.attn_scale *= 4  # no weight shows this
    assert executed(explorer.code)[0]["explored_model"] is model
    model.blocks[3].attn.W_V.data.neg_()
    scene = shown(explorer.set(edits={"b2": "mine"}))
    assert "probes were not fitted again" in scene["html"]
    probs = executed(explorer.code)[0]["probs"].detach()
    np.testing.assert_allclose(scene["predicted"]["probs"], probs[1:], atol=2e-5)


def test_edits_are_undone_and_cleared_and_a_head_is_reset(model):
    explorer = mwi.explore(model, "C2B2B3", scale=0.0)
    plain = shown(mwi.explore(model, "c2 b2 b3"))["predicted"]
    one = click(explorer, "probed", 0)["predicted"]
    click(explorer, "probed", 1)
    assert press(explorer, "Undo edit")["predicted"] == one
    assert not any(press(explorer, "Clear edits")["probed"]["edited"])
    assert press(explorer, "Reset the heads")["predicted"] == plain
    assert np.flatnonzero(press(explorer, "Undo edit")["probed"]["edited"]).tolist() == [0]


def test_the_disputed_share_needs_a_move_of_each_and_the_belief_keeps_its_subject(mixed):
    world = mwi.world("classic+nomidflip-6x6")
    games, seen = world.pairs(6, length=16, settling=True)[0], set()
    explorer = mwi.explore(mixed, games, layer=0)
    for game, move in np.ndindex(6, 7):
        prefix = world.from_tokens(games.tokens[game, : 8 + move])
        both = 0 < prefix.labels("posterior")[0, -1, 0] < 1
        own = [both and world.only_in(name, prefix).any() for name in world.variants]
        panels = shown(explorer.set(game=game, move=8 + move))["panels"]
        assert ("only one variant" in str(panels)) == all(own)
        assert panels[-1]["title"].endswith("nomidflip")
        assert panels[-1]["data"][1]["name"] == "probe at layer 6"
        seen.add(sum(own))
    assert seen == {0, 1, 2}


def test_a_hand_is_told_in_plain_words_and_no_belief_is_about_a_rival_who_folded():
    assert "how strong is seat" in shown(mwi.explore("holdem"))["panels"][-1]["title"]
    hand = "N2 S100 AT1 As Ks P2 R100 ME R100 P2 FOLD"
    explorer = mwi.explore("holdem", mwi.world("holdem").from_tokens(hand), move=7)
    assert "Seat 2 raises to 300." in shown(explorer)["panels"][0]["html"]
    assert "has folded" in str(shown(explorer.set(move=11))["panels"][-1])
    assert "not trained to predict" in str(shown(explorer.set(move=4))["panels"])


def test_an_agents_view_names_its_genes_and_plays_the_knock_out():
    agent = mwi.load_agent("weimann2004", "CartPole-v1")
    scene = shown(mwi.explore(agent, agent.play(1, steps=5), knock_out="Bmal1 mRNA"))
    with mwi.knock_out(agent, "y4"):
        up = (agent.play(5).returns == 500).sum()
    assert "Bmal1 mRNA" in scene["rates"]["data"][0]["x"]
    assert f"stays up in {up} of them, and in 5 without" in str(scene["panels"])
