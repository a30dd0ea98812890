"""A model's untrained twin, which shows how much a method finds in the tokens alone."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool, undoing
from mwi.hooks.access import kinds, sites
from mwi.hooks.access.sites import Hookable
from mwi.models.checkpoint import Checkpoint
from mwi.models.untrained import untrained_card, with_the_same_priors


@tool
def untrained(model: Hookable, *, seed: int = 0) -> Any:
    """Make a control for a model: a new one of the same architecture, with random weights.

    A probe reads a good deal from any network, trained or not, because the tokens are there to be
    read. What it reads in this control is the floor above which a finding starts.

    If mwi built a prior into the model, such as the board's symmetries, the control is initialised
    with the same prior. Any other model is copied, and the entries of each weight tensor are
    shuffled, which keeps every scale. A copy includes any hooks, so call this outside a `with`
    block that edits the model.

    Args:
        model: Any model that mwi's tools take. It is left as it is.
        seed: Of the random weights.

    Returns:
        A model of the same class, on the same device.

    Examples:
        >>> control = mwi.untrained(mwi.load("classic-6x6"))
        >>> mwi.evaluate(control, mwi.world("classic-6x6").sample(5)).top1_legal < 0.3
        True

    Guide: [controls](probes.md#controls).
    """
    sites.hook_names(model)  # refuses a model that has none
    model = inputs.uncompiled(model)
    if (twin := _twin(model, seed)) is not None:
        return twin
    # A Bridge keeps activations of its last pass, which cannot be copied with their gradients.
    kept = (x for module in model.modules() for x in vars(module).values())
    detached = {id(x): x.detach() for x in kept if isinstance(x, Tensor) and not x.is_leaf}
    twin = copy.deepcopy(model, detached)
    shuffled = _shuffler(seed)
    for _, weight in twin.named_parameters():
        weight.data = shuffled(weight.data)
    _require_independent(twin, model)
    return twin


@contextmanager
def as_untrained(model: Hookable, seed: int) -> Iterator[Hookable]:
    """The same control for the length of a block, which needs no copy of the model."""
    if (twin := _twin(model, seed)) is not None:
        yield twin
    else:
        with _replaced(model, _shuffler(seed)):
            yield model


def _twin(model: Any, seed: int) -> Any:
    """For a model that mwi loaded, it is made from the weights and the card, whatever the class."""
    if (cfg := kinds.config_of(model)) is None:
        return None
    if (stored := with_the_same_priors(model.card, seed)) is None:
        if (trained := kinds.weights_of(model, cfg)) is None:
            return None
        shuffled = _shuffler(seed)
        weights = {name: shuffled(weight.cpu().float()) for name, weight in trained.items()}
        stored = Checkpoint(untrained_card(model.card), cfg, weights)
    return kinds.rebuilt(model, stored)


def _shuffler(seed: int) -> Callable[[Tensor], Tensor]:
    rng = torch.Generator().manual_seed(seed)

    def shuffled(data: Tensor) -> Tensor:
        order = torch.randperm(data.numel(), generator=rng).to(data.device)
        return data.flatten()[order].reshape(data.shape)

    return shuffled


@contextmanager
def _replaced(model: Hookable, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    trained = [(weight, weight.data) for _, weight in model.named_parameters()]

    def restore() -> None:
        for weight, data in trained:
            weight.data = data

    with undoing(restore):
        for weight, data in trained:
            with torch.inference_mode(data.is_inference()):  # or the two could not be swapped
                weight.data = change(data)
        yield


@torch.no_grad()
def _require_independent(twin: Any, model: Hookable) -> None:
    """A copied closure still calls the original's layers, and so would use trained weights."""
    if not inputs.vocab_size(model):
        return
    tokens = torch.zeros(1, 2, dtype=torch.long, device=inputs.device(model))
    with inputs.without_dropout(twin):
        before = twin(tokens)
        with _replaced(model, torch.zeros_like):
            same = torch.allclose(before, twin(tokens), equal_nan=True)
    if not same:
        raise ValueError(
            f"a copy of this {type(model).__name__} still runs the original's layers; build the "
            "model again with random weights to get a control"
        )
