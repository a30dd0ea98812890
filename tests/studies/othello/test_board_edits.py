import numpy as np
import pytest
import torch

import mwi
from tests import oracle


@pytest.fixture(scope="module")
def result(model, probe, games):
    return mwi.score_edits(model, probe, games, n=60)


def test_errors_equal_editing_the_oracle_and_the_model_by_hand(model, probe, games, result):
    errors = []
    for case in result._cases:
        game, tokens = oracle.Game(size=6), games.tensor()[case.game, : case.pos + 1][None]
        for token in tokens[0].tolist():
            game.play(game.legal_tokens()[token])
        before, at, to = game.legal(), divmod(case.square, 6), int(case.boards[1, case.square])
        was = game.discs.pop(at, None)
        if to:
            game.discs[at] = game.mover if to == 2 else oracle.OTHER[game.mover]
        assert was != game.discs.get(at)
        if game.legal() == before:
            assert case.kind == "same legal moves"
            continue
        assert case.kind == ("place" if not was else "flip" if to else "remove")
        with torch.no_grad(), mwi.intervene(model, probe, feature=oracle.name(at), to=to):
            edited = model(tokens)
        legal = set(game.legal_tokens())
        tops = (
            logits[0, -1].topk(len(legal)).indices.tolist() for logits in (model(tokens), edited)
        )
        errors.append([len(legal ^ set(top)) for top in tops])

    unedited, left = np.mean(errors, axis=0)
    table = result.df.query("metric == 'error' and kind == 'all'").set_index("arm")
    assert table["cases"].tolist() == [60] * 3
    assert table.loc[["no edit", "probe"], "value"].tolist() == pytest.approx([unedited, left])
    assert result.error_removed == pytest.approx(1 - left / unedited)
    assert table.loc["random direction", "value"] > 0.8 * unedited


def test_the_random_direction_is_as_long_as_the_edit_at_every_layer(probe, games):
    model, sums, shifts = mwi.load("classic-6x6"), [], []
    for block in model.blocks:
        block.hook_resid_post.register_forward_pre_hook(lambda _, args: sums.append(args[0]))
        block.register_forward_hook(lambda _, args, out: shifts.append((out - sums[-1]).sum(1)))
    mwi.score_edits(model, probe, games, n=9)
    edit, random, none = torch.stack(shifts).unflatten(0, (3, 8))
    torch.testing.assert_close(random.norm(dim=-1), edit.norm(dim=-1), rtol=1e-3, atol=1e-3)
    assert torch.cosine_similarity(random, edit, dim=-1).abs().mean() < 0.2
    assert not none.any()


def test_the_same_seed_draws_the_same_edits(model, probe, games, result):
    assert mwi.score_edits(model, probe, games.tokens, n=60).df.equals(result.df)


def test_games_too_short_to_edit_are_refused(model, probe, games):
    with pytest.raises(ValueError, match="more than 5 moves"):
        mwi.score_edits(model, probe, games.tokens[:, :5])
