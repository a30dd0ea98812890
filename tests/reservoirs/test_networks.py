import json

import numpy as np
import pytest
import torch

import mwi
from mwi.reservoirs import networks
from mwi.reservoirs.scales import FLOOR


@pytest.mark.parametrize("name", networks.GENE_NETWORKS)
def test_built_in_and_file_both_give_the_reference_rates(name, golden):
    entry = json.loads((golden / "sbml/rates.json").read_text())["models"][name]
    assert entry["biomodels"] == f"BIOMD{networks.SYSTEMS[name]['biomodels']:010}"
    for grn in (mwi.reservoir(name), mwi.reservoir(golden / "sbml" / f"{name}.xml")):
        assert grn.species == entry["species"]
        np.testing.assert_allclose(grn.initial, entry["points"][0]["x"], rtol=1e-12)
        for point in entry["points"]:
            rates = grn(torch.tensor(point["x"], dtype=torch.float64), point["t"])
            largest = np.abs(point["dxdt"]).max()
            np.testing.assert_allclose(rates, point["dxdt"], rtol=1e-9, atol=1e-12 * largest)


@pytest.mark.slow
def test_calibration_lands_near_the_published_scales_of_an_oscillator(golden):
    found, published = (
        mwi.reservoir(s).scales for s in (golden / "sbml/weimann2004.xml", "weimann2004")
    )
    np.testing.assert_allclose(found.mean, published.mean, rtol=0.5)


def test_lorenz_is_the_usual_system():
    assert mwi.reservoir("lorenz")([1, 2, 3]).tolist() == pytest.approx([10, 23, -6])


@pytest.mark.parametrize("name", [*networks.SYSTEMS, "clamp-tyson1999"])
def test_a_system_is_frozen_batched_and_finite_far_outside_its_range(name):
    grn = mwi.reservoir(name)
    z = 30 * torch.randn(5, 40, len(grn.species), generator=torch.Generator().manual_seed(0))
    read = grn.scales.read(grn(grn.scales.place(z.requires_grad_())))
    read.sum().backward()
    assert (read.shape, read.dtype, list(grn.parameters())) == (z.shape, torch.float32, [])
    assert read.isfinite().all()
    assert z.grad.isfinite().all()


def test_the_clamp_is_exact_and_lets_the_gradient_through():
    scales, z = mwi.reservoir("liebal2012").scales, torch.full((3,), -1e4, requires_grad=True)
    x = scales.place(z)
    x.sum().backward()
    assert torch.equal(x, torch.full((3,), FLOOR))
    assert z.grad.tolist() == pytest.approx(scales.deviation)


def test_pools_keep_their_totals():
    x = mwi.reservoir("kholodenko2000").scales.place(torch.linspace(-3, 3, 8))
    assert [part.sum().item() for part in x.split([2, 3, 3])] == pytest.approx([100, 300, 300])


@pytest.mark.slow
def test_a_function_is_calibrated_and_may_take_time():
    def spring(x, t):
        return torch.stack([x[..., 1], -x[..., 0] + 0 * t], -1)

    grn = mwi.reservoir(spring, species=["position", "velocity"])
    assert grn([1.0, 2.0], 3.0).tolist() == [2, -1]
    assert max(grn.scales.low) < 0
    assert (np.abs(grn.scales.mean) < 0.3 * np.array(grn.scales.deviation)).all(), grn.scales


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("weiman2004", {}, "no reservoir 'weiman2004'.*weimann2004"),
        (torch.tanh, {}, "species= or initial="),
        (lambda x: x.sum(-1), {"initial": [1, 1]}, "its state's shape"),
        (lambda x: np.tanh(x), {"initial": [1, 1]}, "write it in torch"),
        ("lorenz", {"mean": [0, 0], "deviation": [1, 1]}, "a number for each"),
        ("lorenz", {"mean": [0] * 3, "deviation": [1, 0, 1]}, "above 0"),
    ],
)
def test_a_bad_source_is_named(source, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mwi.reservoir(source, **options)


@pytest.mark.slow
def test_a_system_that_runs_away_asks_for_its_range():
    grn = mwi.reservoir(lambda x: x**2, initial=[1.0])
    with pytest.raises(ValueError, match="pass mean= and deviation="):
        _ = grn.scales
