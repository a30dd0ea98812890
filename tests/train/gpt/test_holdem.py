import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import mwi
from mwi.cli import main
from mwi.train.gpt import recorded
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.trainer import Trainer, build
from tests.families import exported

WORLD = mwi.world("holdem")
TINY = mwi.Recipe.preset("tiny", world=WORLD)


def test_the_summed_embeddings_load_as_an_equal_hooked_transformer():
    model, tokens = build(TINY, WORLD, 0), WORLD.sample(5).tensor()
    expected = model(tokens)
    torch.testing.assert_close(exported(model)(tokens), expected)
    model.restore(model.export())
    torch.testing.assert_close(model(tokens), expected)


def test_skipping_padding_and_the_fast_relu_leave_the_gradients_as_they_were():
    trainer = Trainer(TINY, WORLD, 0, torch.device("cpu"))
    tokens, p, weight = (torch.tensor(array[:8]) for array in Batches(TINY, WORLD, 0).whole(0)[:3])
    assert not weight[:, -5:].any()
    names = [name for name, _ in trainer.model.named_parameters()]
    found = dict(zip(names, trainer.path.loss_and_gradients(tokens, p, weight)[1:], strict=True))
    twin = exported(trainer.model)
    (-weight * p * twin(tokens).log_softmax(-1)).sum().backward()
    torch.testing.assert_close(found["blocks/0/mlp/W_in"], twin.blocks[0].mlp.W_in.grad)


@pytest.mark.slow
def test_a_short_run_learns_and_its_card_keeps_the_policy(tmp_path):
    card = mwi.train_model("holdem", tmp_path, preset="tiny", steps=40, test_games=20)
    assert (card["policy"]["uniform_share"], card["config"]["n_ctx"]) == (0.03, 128)
    model, hands = mwi.load(tmp_path), WORLD.sample(60)
    blank = mwi.untrained(model)
    assert mwi.evaluate(model, hands).kl < mwi.evaluate(blank, hands).kl / 2
    assert torch.equal(blank.W_Q[0], blank.W_K[0])  # the control has the same priors
    with pytest.raises(ValueError, match="use one of tiny, short, laptop"):
        mwi.train_model("holdem", tmp_path / "other", preset="identity")


@pytest.mark.slow
def test_training_on_a_folder_of_hands(tmp_path, capsys):
    WORLD.write(WORLD.sample(40), tmp_path / "hands/a.phhs")
    (tmp_path / "hands/b.phh").write_text("variant = 'PO'")
    command = ["train", "holdem", "--games", f"{tmp_path}/hands", "--preset", "tiny"]
    command += ["--steps", "30", "--out", f"{tmp_path}/run", "--json"]
    with pytest.raises(SystemExit):
        main(command)
    assert "b.phh: the variant is 'PO'" in capsys.readouterr().err
    assert main([*command, "--skip-invalid"]) == 0
    card = json.loads(capsys.readouterr().out)
    assert (card["recipe"]["targets"], card["skipped"]) == ("sampled", 1)
    assert "alpha" not in card["metrics"]
    assert card["metrics"]["loss"] < 3
    with pytest.raises(ValueError, match="another run, whose games is"):
        mwi.train_model(WORLD, tmp_path / "run", preset="tiny", steps=30, games=WORLD.sample(9))


def test_all_views_of_a_hand_are_on_one_side_of_the_split():
    views = replace(WORLD.sample(90), origins=np.arange(30).repeat(3).astype(str))
    fitted, held_out = recorded.split(views, WORLD)
    assert (len(fitted), len(held_out)) == (81, 9)
    assert not set(fitted.origins) & set(held_out.origins)


@pytest.mark.parametrize("n_moves", [7, 32])
def test_othello_trains_on_given_games_too(tmp_path, n_moves):
    world = mwi.world("classic-6x6")
    games = world.from_tokens(world.sample(40).tokens[:, :n_moves])
    card = mwi.train_model(world, tmp_path, preset="tiny", steps=30, games=games)
    assert card["metrics"]["loss"] < np.log(len(world.vocab)) - 0.3
