"""Going on from a checkpoint with `init=`."""

import json
from dataclasses import replace

import pytest
import torch

import mwi
from mwi.models import checkpoint
from mwi.models.catalogue import locate, shipped

SMALL = mwi.Recipe.preset("short", steps=3, n_layers=1, n_heads=2, d_model=32, d_mlp=32)
STILL = replace(SMALL, steps=1, muon_rate=0, adam_rate=0)
CLASSIC = mwi.world("classic-6x6")


class Mine(mwi.World):
    vocab, n_ctx = CLASSIC.vocab, CLASSIC.n_ctx

    def sample(self, n, seed=0):
        return self.from_tokens(CLASSIC.sample(n, seed).tokens)

    def target(self, games, name):
        raise KeyError(name)


def train(out, world=CLASSIC, recipe=SMALL, **options):
    mwi.train_model(world, out, recipe=recipe, test_games=2, **options)
    return out


def test_no_stage_repeats_the_seed_of_any_earlier_one(tmp_path):
    model = None
    for seed in (5, 0, 12):
        model = train(tmp_path / f"--seed 1 seed=1 {seed}", seed=seed, init=model)
    for seed in (5, 0, 12):
        with pytest.raises(ValueError, match=r"seeds \[0, 5, 12\]; use another, such as 13"):
            train(tmp_path / "next", seed=seed, init=model)
    assert not (tmp_path / "next").exists()
    assert mwi.load(train(tmp_path / "next", seed=1, init=model)).card["revision"] == 4


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_card_gives_the_seed_of_each_of_its_stages(name, tmp_path):
    card = checkpoint.read_card(locate(name))
    with pytest.raises(ValueError, match="would repeat") as refusal:
        mwi.train_model(card["world"], tmp_path, init=name, seed=0, steps=1)
    assert str([*range(card["revision"])]) in str(refusal.value)


def test_the_seed_of_a_card_without_a_command_is_not_forgotten(stored, tmp_path):
    card = json.loads((stored / "card.json").read_text())
    kept = {key: value for key, value in card.items() if key not in ("command", "digest")}
    (stored / "card.json").write_text(json.dumps(kept))
    recipe = mwi.Recipe(**card["recipe"] | {"steps": 1})
    second = train(tmp_path / "second", recipe=recipe, seed=9, init=stored)
    with pytest.raises(ValueError, match="would repeat"):
        train(tmp_path / "third", recipe=recipe, seed=card["seed"], init=second)


@pytest.mark.parametrize(
    ("first", "changes", "second", "tied"),
    [
        (CLASSIC, {}, "nomidflip-6x6", True),
        (CLASSIC, {}, "classic+iago-6x6", True),
        (CLASSIC, {}, Mine(), False),
        ("classic+iago-6x6", {}, CLASSIC, False),
        (Mine(), {}, CLASSIC, False),
        (CLASSIC, {"tied": False, "activation": "gelu", "folded": True}, CLASSIC, False),
    ],
)
def test_a_run_starts_from_just_the_weights_that_it_is_given(
    first, changes, second, tied, tmp_path
):
    start = train(tmp_path / "a", first, replace(SMALL, **changes), half=True)
    after = mwi.load(train(tmp_path / "b", second, STILL, init=start, seed=1))
    tokens = CLASSIC.sample(3).tensor()
    torch.testing.assert_close(after(tokens), mwi.load(start)(tokens), atol=1e-3, rtol=0)
    assert after.card["tied"] == tied


def test_another_shape_or_vocabulary_is_refused(tmp_path):
    start, renamed = train(tmp_path / "a", Mine()), Mine()
    renamed.vocab = CLASSIC.vocab[::-1]
    with pytest.raises(ValueError, match="has other tokens"):
        train(tmp_path / "b", renamed, init=start, seed=1)
    with pytest.raises(ValueError, match="iago-6x6 has other tokens"):
        train(tmp_path / "b", "iago-6x6", init="classic-6x6", seed=1)
    with pytest.raises(ValueError, match="this run needs the sizes of"):
        train(tmp_path / "b", recipe=replace(SMALL, n_layers=2), init=start, seed=1)
