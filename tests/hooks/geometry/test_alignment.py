import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

import mwi


def value(fit, arm, metric="cosine"):
    return fit.df.query("arm == @arm and metric == @metric")["value"].to_numpy()


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 8))
def test_the_rotation_is_orthogonal_and_no_worse_than_scipys(seed, n, d):
    a, b = np.random.default_rng(seed).standard_normal((2, n, d)) + 1
    ours, theirs = mwi.procrustes(a, b).rotation.numpy(), orthogonal_procrustes(a, b)[0]
    np.testing.assert_allclose(ours.T @ ours, np.eye(d), atol=1e-9)
    assert np.linalg.norm(a @ ours - b) <= np.linalg.norm(a @ theirs - b) + 1e-9


def test_a_planted_rotation_is_found_for_each_layer_or_for_all():
    a = np.random.default_rng(0).standard_normal((3, 300, 8))
    turns = ortho_group.rvs(8, size=3, random_state=0)
    fit = mwi.procrustes(a, a @ turns)
    np.testing.assert_allclose(fit.rotation, turns, atol=1e-9)
    np.testing.assert_allclose([value(fit, "aligned", "explained"), fit.cka], 1)
    assert abs(value(fit, "shuffled")).max() < 0.35
    np.testing.assert_allclose(
        mwi.procrustes(a, a @ turns[0], shared=True).rotation, turns[0], atol=1e-9
    )
    assert value(mwi.procrustes(a, a @ turns, shared=True), "aligned").max() < 0.8


def test_noise_that_aligns_on_its_own_rows_does_not_on_held_out_ones():
    a, b = np.random.default_rng(0).standard_normal((2, 96, 256))
    fit = mwi.procrustes(a, b)
    assert torch.cosine_similarity(torch.tensor(a) @ fit.rotation, torch.tensor(b)).mean() > 0.85
    assert abs(value(fit, "aligned")) < 0.1


def test_what_the_data_leave_free_is_left_alone():
    a = np.random.default_rng(0).standard_normal((3, 20))
    np.testing.assert_allclose(mwi.procrustes(a, a).rotation, np.eye(20), atol=1e-6)


def test_a_probe_is_carried_into_a_rotated_model(model, probe, games):
    turn = torch.from_numpy(ortho_group.rvs(256, random_state=0)).float()
    carried = probe.rotated(mwi.procrustes(probe, probe.rotated(turn)).rotation)
    before = probe.score(model, games).accuracy[5]
    with mwi.rotate(model, turn, layer=5):
        assert probe.score(model, games).accuracy[5] < 0.6
        assert carried.score(model, games).accuracy[5] == pytest.approx(before, abs=1e-3)


def test_models_of_different_widths_align(model, stored, games):
    fit = mwi.align(mwi.load(stored), games, model, site="blocks.1.hook_resid_post")
    assert fit.rotation.shape == (1, 64, 256)
    assert fit.df["arm"].unique().tolist() == ["aligned", "shuffled"]
    assert value(fit, "aligned") > value(fit, "shuffled")
    with pytest.raises(ValueError, match="2 and 8 layers; name one"):
        mwi.align(mwi.load(stored), games, model)


def test_cka_equals_its_definition_by_kernels():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((50, 5)) + 9
    b = np.tanh(a - 9) @ rng.standard_normal((5, 7))
    centre = np.eye(50) - 1 / 50
    k, m = (centre @ x @ x.T @ centre for x in (a, b))
    assert mwi.cka(a, b) == pytest.approx((k * m).sum() / np.linalg.norm(k) / np.linalg.norm(m))


def test_principal_angles_of_two_planes():
    tilted = [[5, 0, 0], [1, np.cos(0.3), np.sin(0.3)]]
    np.testing.assert_allclose(mwi.principal_angles(np.eye(3)[:2], tilted), [0, 0.3], atol=1e-7)


def test_bad_input_is_named(model):
    a = np.ones((5, 3))
    for b, message in [(a[:4], "must pair up"), (a * np.nan, "b holds NaN"), (a[:0], "b is empty")]:
        with pytest.raises(ValueError, match=message):
            mwi.procrustes(a, b)
    for turn, message in [(np.eye(64), "width 64, and .* has 256"), (a, r"give \[d, d\]")]:
        with pytest.raises(ValueError, match=message), mwi.rotate(model, turn, layer=0):
            pass
