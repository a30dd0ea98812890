import copy
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

import mwi
from mwi.models import symmetry
from mwi.train.gpt.cpu_kernels import blocks, operations, simd
from mwi.train.gpt.muon import orthogonalise
from mwi.train.gpt.recipe import PRESETS
from mwi.train.gpt.trainer import build
from tests.families import exported

SMALL = replace(PRESETS["tiny"], n_layers=2)


def scrambled(world, recipe=SMALL):
    """With no weight left at zero, where a mistake could hide."""
    model, rng = build(recipe, world, seed=0), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng)
    return model


@pytest.mark.parametrize(("d_model", "n_pos"), [(128, 1), (128, 13), (256, 60), (384, 32)])
def test_compiled_blocks_equal_torch_in_double_precision(d_model, n_pos):
    world = mwi.world("classic")
    model = scrambled(world, replace(SMALL, d_model=d_model))
    assert blocks.supports(model.cfg)
    tokens = world.sample(3).tensor()[:, :n_pos]

    def logits_and_gradients(gpt):
        logits = gpt(tokens)
        return logits, *torch.autograd.grad(logits.sin().sum(), list(gpt.parameters()))

    exact = logits_and_gradients(copy.deepcopy(model).double())
    for found, expected in zip(logits_and_gradients(model), exact, strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-6


def test_the_tile_for_avx512_gives_the_bits_of_the_narrow_one_on_any_machine():
    @numba.njit
    def both(a, b, narrow, wide):
        operations._tiles(a, b, narrow, operations._FULL, True, simd.zeros(2), 2)
        operations._tiles(a, b, wide, operations._FULL, True, simd.zeros(4), 4)

    rng = np.random.default_rng(0)
    a, b, start = (rng.standard_normal(shape, "f4") for shape in [(12, 7), (7, 8, 8), (12, 8, 8)])
    narrow, wide = start.copy(), start.copy()
    both(a, b, narrow, wide)
    np.testing.assert_array_equal(narrow, wide)
    np.testing.assert_allclose(wide, start + np.tensordot(a, b, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("classic", SMALL),
        ("iago-6x6", replace(SMALL, n_heads=4, d_model=96, d_mlp=40)),
        ("classic+iago", SMALL),
        ("classic+iago", replace(SMALL, tied_across_tokens=True)),
        ("classic", replace(PRESETS["paper"], n_layers=1)),
        ("classic+nomidflip", replace(PRESETS["plain"], n_layers=2)),
    ],
)
def test_exported_weights_give_the_same_logits_and_restore(name, recipe):
    world = mwi.world(name)
    model, tokens = scrambled(world, recipe), world.sample(3).tensor()
    weights, fresh = model.export(), build(recipe, world, seed=5)
    fresh.restore(weights)
    for twin in (fresh, exported(model)):
        torch.testing.assert_close(twin(tokens), model(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["classic", "iago", "delflank+nomidflip-6x6"])
def test_a_mirrored_game_gets_the_mirrored_prediction(name):
    world = mwi.world(name)
    model, games = scrambled(world), world.sample(4)
    for image in world.token_symmetries()[0, [3, 4, 7]]:  # the half turn and the two diagonals
        mirrored = world.from_tokens(image[games.tokens])
        assert (mirrored.tokens != games.tokens).any()
        truth = world.next_token_probs(mirrored)[..., image]
        np.testing.assert_allclose(truth, world.next_token_probs(games))
        torch.testing.assert_close(model(mirrored.tensor())[..., image], model(games.tensor()))


def test_two_token_maps_never_share_weights():
    world = mwi.world("classic+iago")
    assert build(SMALL, world, 0).cfg.normalization_type == "LN"
    rows = build(replace(SMALL, tied_across_tokens=True), world, 0).rows
    assert not np.intersect1d(*rows).size


def test_packing_loses_nothing():
    rng = torch.Generator().manual_seed(0)
    signs, plane = torch.randn(4, 3, 5, generator=rng), torch.randn(6, 10, generator=rng)
    dense, x = symmetry.to_dense(signs, plane), torch.randn(7, 24, generator=rng)
    assert torch.equal(symmetry.unpack(symmetry.pack(dense)), dense)
    in_fourier = symmetry.to_fourier(x) @ torch.block_diag(*signs, plane, plane)
    torch.testing.assert_close(x @ dense, symmetry.from_fourier(in_fourier))


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    inner = u.mT @ orthogonalise(x) @ vh.mT
    values = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25
