"""Every study runs on a very small model. What they measure is checked against the oracle."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import mwi
from mwi.cli import main
from mwi.studies.names import STUDIES
from mwi.studies.othello import claims, conflict, identity, routing
from mwi.studies.othello.context import OthelloContext, implied_belief
from mwi.train.gpt.recipe import PRESETS
from mwi.worlds.othello.ambiguous_prefixes import ambiguous_prefixes
from tests import oracle

WORLD = mwi.world("classic+nomidflip-6x6")
SMALL = replace(PRESETS["short"], steps=30, n_layers=2, n_heads=2, d_model=32, d_mlp=32)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    for other in ("nomidflip", "delflank", "iago"):
        mwi.train_model(f"classic+{other}-6x6", root / other, recipe=SMALL, test_games=10)
    return root


@pytest.mark.parametrize(
    "name", [name for name in STUDIES if name not in ("poker", "belief-geometry")]
)
@pytest.mark.slow
def test_a_study_gives_tables_figures_and_verdicts_and_saves_whole(small, tmp_path, name):
    study = mwi.study(
        name, small / {"iago": "iago", "commitment": "delflank"}.get(name, "nomidflip"), n=18
    )
    study.save(tmp_path / "study.json")
    again = mwi.load_study(tmp_path / "study.json")
    assert (again.settings, [*again.tables]) == (study.settings, [*study.tables])
    for panel in again._panels:
        assert panel.df["value"].notna().any()
        np.testing.assert_allclose(panel.df["value"], study.tables[panel.key]["value"], atol=1e-12)
        assert panel.axes is None or panel.plot().data

    found = claims.verdicts([again])
    assert len(found) == sum(
        (c.study, c.pair) == (name, study.settings["variants"]) for c in claims.CLAIMS
    )
    if name in ("quality", "routing", "iago"):
        assert found["verdict"].tolist() == ["not at this size"]


def test_a_loaded_model_is_studied_as_its_folder_is(small):
    folder = small / "nomidflip"
    by_path, loaded = (mwi.study("prior", model, n=12) for model in (folder, mwi.load(folder)))
    assert by_path.df.equals(loaded.df)
    assert loaded.settings["fingerprint"] == mwi.load(folder).card["fingerprint"]


@pytest.mark.parametrize("name", ["classic+nomidflip-6x6", "classic+delflank"])
def test_forks_are_legal_in_both_variants_and_disputed(name):
    world = mwi.world(name)
    found = ambiguous_prefixes(world, 30, range(1, 16), seed=0)
    assert len(np.unique(found.lengths)) > 4
    for tokens, length, legal in zip(found.games.tokens, found.lengths, found.legal, strict=True):
        allowed = []
        for variant in world.variants:
            game = oracle.Game(variant, world.size)
            for token in tokens[:length]:
                game.play(game.legal_tokens()[token])
            allowed.append(set(game.legal_tokens()))
        assert [set(np.flatnonzero(row)) for row in legal] == allowed
        assert allowed[0] - allowed[1]
        assert allowed[1] - allowed[0]


def test_an_exact_predictor_implies_the_exact_posterior():
    found = ambiguous_prefixes(mwi.world("classic:0.9+nomidflip:0.1-6x6"), 50, range(6, 20), seed=1)
    logits = torch.from_numpy(found.last(found.games.world.next_token_probs(found.games))).log()
    np.testing.assert_allclose(implied_belief(found, logits), found.posterior()[:, 1])


def test_triplets_differ_in_one_move_which_settles_them_or_not(small):
    classic, other, still_open = routing._triplets(
        OthelloContext.load(small / "nomidflip", 40, None), 0
    )
    for settled in (classic, other):
        assert (settled.games.tokens != still_open.games.tokens).sum(1).tolist() == [1] * 20
    assert (classic.posterior() == [1, 0]).all()
    assert (other.posterior() == [0, 1]).all()
    assert (still_open.posterior() > 0).all()


def test_the_area_under_the_curve_is_sklearns():
    rng = np.random.default_rng(0)
    truth, mask = rng.random((2, 30, 8)) < [[[0.3]], [[0.8]]]
    scores = (truth + rng.standard_normal(truth.shape)).round(1)
    found = conflict._area(scores[None], mwi.Target(truth, mask, "numbers"))
    assert found["value"].item() == pytest.approx(roc_auc_score(truth[mask], scores[mask]))


def test_the_token_baseline_is_ridge_on_the_moves_so_far():
    games = WORLD.sample(20)
    so_far = (np.eye(38)[games.tokens][:, None] * np.tri(32)[..., None]).reshape(20 * 32, -1)
    y = identity.belief(games).values.ravel()
    wanted = Ridge(alpha=identity._TOKEN_DAMPING**2, fit_intercept=False).fit(so_far, y - y.mean())
    found = identity.from_tokens_alone(games, identity.belief(games), games)
    np.testing.assert_allclose(found.ravel(), wanted.predict(so_far) + y.mean(), atol=1e-4)


def test_the_command_steers_the_head_named_and_keeps_names_as_text(small, tmp_path, capsys):
    model, page = tmp_path / "<img src=x>", tmp_path / "routing.html"
    model.symlink_to(small / "nomidflip")
    options = ["--model", str(model), "--sample", "12", "--out", str(page), "--json"]
    assert main(["study", "routing", "--layer", "1", "--head", "0", *options]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["studies"][0]["panels"][1]["df"][0]["arm"] == "layer 1, head 0"
    assert found["claims"][0]["verdict"] == "not at this size"
    assert "&lt;img src=x&gt;" in (html := page.read_text("utf-8"))
    assert "<img src=x>" not in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("routing --layer 1", "both a layer and a head"),
        ("routing --layer 2 --head 0", "no layer 2"),
        ("quality --head 1", "only routing"),
        ("iago", "such as classic+iago, not of classic+nomidflip-6x6"),
        ("quality --sample 3", "12 to 5,000"),
        ("metaothello", "--model does not go with metaothello"),
    ],
)
def test_bad_input_is_one_line(small, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(
            [
                "study",
                *arguments.split(),
                "--model",
                str(small / "nomidflip"),
                "--out",
                str(tmp_path / "x"),
            ]
        )
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
