import numpy as np
import pytest
import torch

import mwi


@pytest.mark.parametrize(
    ("feature", "to"), [("b3", "yours"), ("A1", "mine"), (20, 2), ("e4", "empty")]
)
def test_the_probe_reads_the_edit_at_every_layer(model, probe, games, feature, to):
    square = probe.features.index(feature.lower()) if isinstance(feature, str) else feature
    wanted = probe.names.index(to) if isinstance(to, str) else to
    with mwi.intervene(model, probe, feature=feature, to=to, pos=slice(10, None), strength=1):
        assert (probe.predict(model, games)[:, :, 10:, square] == wanted).all()


def test_the_change_is_the_least_that_makes_the_scores_one_hot(model, probe, games):
    tokens, name = games.tensor()[:1, :15], "blocks.3.hook_resid_post"
    before = model.run_with_cache(tokens)[1][name][0, -1].double()
    with mwi.intervene(model, probe, feature="b3", to="yours", layers=[3], strength=1):
        after = model.run_with_cache(tokens)[1][name][0, -1].double()
    square = probe.features.index("b3")
    contrasts = probe.weight[3, :, square].double().diff()
    gap = torch.tensor([0.0, 1.0]) - before @ contrasts - probe.bias[3, square].diff()
    least = np.linalg.lstsq(contrasts.T.numpy(), gap.numpy(), rcond=None)[0]
    np.testing.assert_allclose((after - before).numpy(), least, atol=1e-3 * np.abs(least).max())


def test_each_game_can_have_its_own_edit_and_earlier_positions_stay(model, probe, games):
    tokens, edits = games.tensor()[:2], [("b3", "mine", 9), ("e5", "yours", 20)]
    clean = model(tokens)
    feature, to, pos = zip(*edits, strict=True)
    with mwi.intervene(model, probe, feature=feature, to=to, pos=[[p] for p in pos]):
        together = model(tokens)
    for game, (feature, to, pos) in enumerate(edits):
        with mwi.intervene(model, probe, feature=feature, to=to):
            alone = model(tokens[game : game + 1, : pos + 1])[0, -1]
        torch.testing.assert_close(together[game, pos], alone, atol=1e-3, rtol=0)
        assert torch.equal(together[game, :pos], clean[game, :pos])
        assert not torch.allclose(alone, clean[game, pos], atol=0.01)


def test_hooks_nest_and_are_gone_after_an_exception(model, probe, games):
    tokens = games.tensor()[:2]
    clean = model(tokens)
    with mwi.intervene(model, probe, feature="b3", to="mine"):
        outer = model(tokens)
        with pytest.raises(KeyError), mwi.intervene(model, probe, feature="a1", to="empty"):
            raise KeyError
        assert torch.equal(model(tokens), outer)
    assert torch.equal(model(tokens), clean)
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature": "b9"}, "unknown feature 'b9'"),
        ({"feature": None}, "name the feature"),
        ({"to": "your"}, "nearest are yours"),
        ({"feature": "c3", "to": "empty"}, "never saw c3 empty"),
        ({"layers": [8]}, "from 0 to 7"),
        ({"layers": []}, "one or more"),
        ({"pos": 32}, "positions 0 to 31"),
        ({"pos": slice(40, 50)}, "positions 0 to 31"),
        ({"pos": [[1], [2], [3]]}, "3 positions for 2 games"),
        ({"pos": [1, 2]}, "flat list means all of them in every game"),
        ({"feature": ["a1", "a2", "a3"]}, "3 edits for 2 games"),
        ({"strength": float("nan")}, "finite"),
    ],
)
def test_an_edit_that_cannot_be_made_is_an_error(model, probe, games, options, message):
    edit = mwi.intervene(model, probe, **{"feature": "b3", "to": "mine", **options})
    with pytest.raises(ValueError, match=message), edit:
        model(games.tensor()[:2])
