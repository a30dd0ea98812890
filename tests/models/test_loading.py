import json
import warnings

import numpy as np
import pytest
import torch
from safetensors import safe_open
from transformer_lens import HookedTransformer

import mwi
from mwi import store
from mwi.models import checkpoint
from mwi.models.catalogue import DATA, MODELS, shipped
from mwi.train.gpt.recipe import Recipe
from mwi.train.gpt.trainer import build


@pytest.mark.parametrize(
    ("name", "alpha", "board", "removed"),
    [("classic", 0.97, 0.965, 0.7), ("classic-6x6", 0.98, 0.98, 0.8)],
)
@pytest.mark.slow
def test_shipped_models_meet_their_targets_on_fresh_games(name, alpha, board, removed):
    model, probe = mwi.load(name), mwi.load_probe(name, "board")
    games = mwi.world(name).sample(300, seed=0)
    scores = mwi.evaluate(model, games)
    assert scores.top1_legal >= 0.995
    assert scores.alpha >= alpha
    assert scores.alpha == pytest.approx(model.card["metrics"]["alpha"], abs=0.003)
    assert max(probe.score(model, games).accuracy) >= board
    assert mwi.score_edits(model, probe, games).error_removed >= removed


OTHELLO = [name for name in shipped() if not name.startswith(("holdem", "mess3", "rrxor"))]


@pytest.mark.parametrize("name", [name for name in OTHELLO if not name.startswith("classic-")])
@pytest.mark.slow
def test_a_shipped_model_scores_as_its_card_says_and_has_a_probe_for_each_variant(name):
    model = mwi.load(name)
    world = mwi.world(model.card["world"])
    games, alpha = world.sample(40, seed=0), model.card["metrics"]["alpha"]
    assert alpha >= {"classic+iago": 0.9, "classic+nomidflip-6x6": 0.96}.get(name, 0.95)
    assert mwi.evaluate(model, games).alpha == pytest.approx(alpha, abs=0.015)
    for index, variant in enumerate(world.variants):
        own = games[games.variant == index][:12]
        assert max(mwi.load_probe(name, "board", variant=variant).score(model, own).accuracy) > 0.85


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_model_is_a_hooked_transformer_with_the_trainers_logits(name):
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = mwi.load(name)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(model) is HookedTransformer
    shape = (8, 8) if name in OTHELLO else (5, 8) if "holdem" in name else (4, 4)
    assert (model.cfg.n_layers, model.cfg.n_heads) == shape

    world = mwi.world(model.card["world"])
    trainers = build(Recipe(**model.card["recipe"]), world, seed=0)
    trainers.restore(checkpoint.read(MODELS / name).weights)
    # A sum of two tables, once rounded, is only nearly such a sum.
    if name in OTHELLO and len(trainers.rows) > 1:
        exported = trainers.export()
        for key, weight in (("embed.W_E", model.W_E), ("unembed.W_U", model.W_U)):
            assert (weight - exported[key]).abs().max() <= 2**-10 * weight.abs().max()
            weight.data = exported[key]
    tokens = world.sample(8).tensor()
    torch.testing.assert_close(model(tokens), trainers(tokens), atol=1e-4, rtol=2e-5)


FINGERPRINTS = {
    "classic+delflank": "330247ec735c2277",
    "classic+delflank-v2": "c07b0bdc2f68f083",
    "classic+iago": "4dcebdcb5d3dad5e",
    "classic+iago-v2": "43f1d2e7a0f0a6a2",
    "classic+nomidflip-6x6": "e570e17e59e558d5",
    "classic+nomidflip": "2da9ad9ace23092d",
    "classic+nomidflip-v2": "63a6255f2fed1f9c",
    "classic-6x6": "fa28cff21d73ff0a",
    "classic": "9380276c21387778",
    "delflank": "c39e60437f2cdeb6",
    "holdem-pluribus": "671606445e32016c",
    "holdem": "b86965c17fb181bb",
    "iago": "6110ad668295a5b1",
    "mess3": "36009f6761a54202",
    "nomidflip": "bcc14b1901e8b250",
    "rrxor": "a9be121048369b27",
}


def test_a_shipped_name_keeps_its_weights():
    """Better weights ship under a new name, which is added here."""
    found = {name: checkpoint.read_card(MODELS / name)["fingerprint"] for name in shipped()}
    assert found == FINGERPRINTS


def test_shipped_data_is_half_precision_and_within_its_budget():
    assert sum(path.stat().st_size for path in DATA.rglob("*")) < 80e6
    for name in shipped():
        with safe_open(MODELS / name / "model.safetensors", "pt") as file:
            assert {file.get_tensor(key).dtype for key in file.keys()} == {torch.float16}  # noqa: SIM118


def test_the_untrained_control_mixes_positions_and_knows_nothing(model, games):
    control, tokens = mwi.untrained(model), games.tensor()
    assert mwi.evaluate(control, games).alpha < 0.05
    changed = tokens.clone()
    changed[:, 0] = 1
    assert not torch.allclose(control(tokens)[:, -1], control(changed)[:, -1], atol=1e-4)


def test_version_1_files_open_whole(stored, request):
    expected = np.load(request.config.rootpath / "tests/fixtures/v1/expected.npz")
    model, probe = mwi.load(stored / "model.safetensors"), mwi.load_probe(stored, "board")
    logits = model(torch.from_numpy(expected["tokens"])).detach()
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    assert (probe.predict(model, expected["tokens"]) == expected["boards"]).mean() > 0.999
    assert model.card == json.loads((stored / "card.json").read_text())


@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_version_2_probes_open_whole(stored, request, name):
    folder = request.config.rootpath / "tests/fixtures/v2"
    expected = np.load(folder / "expected.npz")
    probe = mwi.load_probe(folder / f"{name}.probe.safetensors")
    guesses = probe.predict(mwi.load(stored), expected["tokens"])
    np.testing.assert_allclose(guesses, expected[name], atol=1e-3)
    assert (probe.kind, probe.processing) == (name, "folded")


def edit_card(folder, **changes):
    card = json.loads((folder / "card.json").read_text())
    (folder / "card.json").write_text(json.dumps(card | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    path.write_bytes(change(path.read_bytes()))


def other_config(folder, **changes):
    edit_card(folder, config=checkpoint.read_card(folder)["config"] | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_card(f, format_version=3), "card.json has format version 3.*upgrade mwi"),
        (lambda f: edit_card(f, format="other"), "card.json is not an mwi-model-card"),
        (lambda f: edit_card(f, world=None), "card.json is damaged: 'world'"),
        (lambda f: edit_card(f, fingerprint="0"), "not the model that card.json describes"),
        (lambda f: other_config(f, n_layers=10**9), "does not fit the weights"),
        (lambda f: other_config(f, n_heads=0), "bad config"),
        (lambda f: (f / "card.json").write_text('{"format": "mwi-'), "not valid JSON"),
        (lambda f: (f / "card.json").unlink(), "card.json is missing"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda f: edit_weights(f, lambda data: data[:-100]), "model.safetensors is damaged"),
        (lambda f: edit_weights(f, lambda data: b""), "model.safetensors is damaged"),
        (lambda f: edit_weights(f, lambda d: d[:-1] + bytes([d[-1] ^ 1])), "checksum"),
        (lambda f: edit_weights(f, lambda d: d.replace(b'ion\\": 1', b'ion\\": 7')), "version 7"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_explained(stored, damage, message):
    damage(stored)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mwi.load(stored)


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(FileNotFoundError, match=r"classic, .*classic-6x6"):
        mwi.load("clasic")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    store.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr(store.os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        store.write_bytes(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_version_3_of_probes_and_2_of_circuits_still_open(request, stored):
    folder, model = request.config.rootpath / "tests/fixtures", mwi.load(stored)
    expected, probe = (
        np.load(folder / "v3/expected.npz"),
        mwi.load_probe(folder / "v3/numbers.probe.safetensors"),
    )
    tokens = torch.from_numpy(expected["tokens"])
    np.testing.assert_allclose(probe.predict(model, tokens), expected["read"], atol=1e-3)
    with torch.no_grad(), mwi.intervene(model, probe, to=9.0):
        np.testing.assert_allclose(model(tokens)[:, -1], expected["logits"], atol=1e-3)
    assert mwi.load_circuit(folder / "v2/circuit.json").edges == [
        "input->logits",
        "input->m1",
        "input->a0.h2<k>",
    ]
