"""Sparse autoencoders, which SAELens trains and runs. mwi only feeds it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from importlib import import_module
from itertools import chain, count
from types import ModuleType
from typing import Any

import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture
from mwi.hooks.core.activations import activations
from mwi.hooks.features.splicing import ordinary
from mwi.inputs import prompts
from mwi.models.catalogue import locate

_BATCH, _BATCHES_FOR_THE_SCALE = 512, 100
_MAX_WEIGHTS = 2**30


@tool
def train_sae(
    model: Hookable,
    games: inputs.Games,
    *,
    layer: int | None = None,
    site: str = "resid_post",
    units: int = 1024,
    k: int = 32,
    l1: float | None = None,
    samples: int = 500_000,
    rate: float = 0.005,
    seed: int = 0,
) -> Any:
    """Train a sparse autoencoder (SAE) on a model's activations, with SAELens.

    An SAE rebuilds each activation from a few of its many units, in the hope that each unit will
    stand for one thing. This one keeps its `k` largest, unless `l1` is given. It needs the extra
    `sae`.

    Args:
        model: Any model that mwi's tools take.
        games: Games or prompts, in any form that `prompts` takes. Their activations are all held
            at once, and may take up to 8 GB.
        layer: The layer whose activations it reads.
        site: The place in that layer.
        units: The number of units, which are also called latents.
        k: How many of them are active at each token.
        l1: In place of `k`, the weight of a penalty on the sum of the units, such as 1. Any number
            of them may then be active, which suits a board that fills up.
        samples: How many activations to train on. The games are gone through as often as needed.
        rate: The learning rate, which falls to zero over the last third of the run.
        seed: Of the first weights and of the order of the activations.

    Returns:
        A `sae_lens.TopKTrainingSAE`, or with `l1` a `StandardTrainingSAE`, on the model's device.
        It has `encode` and `decode`, and `sae.save_inference_model(folder)` stores it.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(20)
        >>> sae = mwi.train_sae(model, games, layer=5, units=64, k=4, samples=2000)
        >>> sae.encode(mwi.activations(model, "c2 b2", layers=[5])[0, 0]).shape
        torch.Size([2, 64])

    Guide: [sparse autoencoders](dictionaries.md#sparse-autoencoders).
    """
    for name, value in {"units": units, "k": k, "samples": samples}.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; it must be a whole number, 1 or more")
    if l1 is not None and not 0 < l1 < math.inf:
        raise ValueError(f"l1 is {l1}; it must be positive and finite")
    if (l1 is None and k > units) or not 0 < rate < 1:
        raise ValueError(
            f"k is {k} of {units} units and rate is {rate}; give k ≤ units, 0 < rate < 1"
        )
    point, text, lens = sites.locate(model, site, layer), prompts.fitted(model, games), _sae_lens()
    if units * (sites.width(model, point) or 1) > _MAX_WEIGHTS:
        raise ValueError(f"{units:,} units would be over the limit of {_MAX_WEIGHTS:,} weights")
    acts = activations(model, text, site=site, layers=[point.layer or 0])[0].flatten(2)
    counted = ordinary(acts, text.mask)
    acts = (acts.flatten(0, 1) if counted.all() else acts[counted]).float()
    capture.require_finite(acts, point.name)

    steps, scaled = samples // _BATCH, "expected_average_only_in"
    shape = {"d_in": acts.shape[1], "d_sae": units, "normalize_activations": scaled}
    if l1 is None:  # on a CPU, sparse activations are a third faster
        kind = lens.TopKTrainingSAE
        config = lens.TopKTrainingSAEConfig(k=k, use_sparse_activations=acts.is_cpu, **shape)
    else:
        kind = lens.StandardTrainingSAE
        config = lens.StandardTrainingSAEConfig(
            l1_coefficient=l1, l1_warm_up_steps=steps // 20, **shape
        )
    schedule = import_module("sae_lens.config").SAETrainerConfig(
        total_training_samples=samples,
        train_batch_size_samples=_BATCH,
        lr=rate,
        lr_end=0,
        lr_decay_steps=steps // 3,
        device=str(acts.device),
        n_batches_for_norm_estimate=_BATCHES_FOR_THE_SCALE,
    )
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        sae = kind(config)
        sae.cfg.metadata.hook_name = point.name
        lens.SAETrainer(schedule, sae, _shuffled(acts)).fit()
    if l1 is None:
        sae.cfg.use_sparse_activations = False
        sae.activation_fn = sae.get_activation_fn()
    return sae.eval().requires_grad_(False)


def load_sae(model: str | os.PathLike[str]) -> Any:
    """Open the sparse autoencoder that is kept with a model. It needs the extra `sae`.

    Args:
        model: `"classic"`, whose SAE reads `resid_post` of layer 5; or a checkpoint's folder in
            which you have stored one, in a folder named `sae`.

    Returns:
        A `sae_lens.SAE`.

    Examples:
        >>> mwi.load_sae("classic").cfg.metadata.hook_name
        'blocks.5.hook_resid_post'

    Guide: [sparse autoencoders](dictionaries.md#sparse-autoencoders).
    """
    if not (folder := locate(model) / "sae").is_dir():
        raise FileNotFoundError(f"{model} has no stored SAE; mwi.train_sae trains one")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        try:
            return _sae_lens().SAE.load_from_disk(folder).eval().requires_grad_(False)
        except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise ValueError(
                f"{folder} is damaged: SAELens cannot read its cfg.json or its weights ({error})"
            ) from error


def _sae_lens() -> ModuleType:
    try:
        return import_module("sae_lens")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "sparse autoencoders need SAELens; in mwi's clone, run pip install '.[sae]'"
        ) from error


def _shuffled(acts: Float[Tensor, "n d"]) -> Iterator[Float[Tensor, "batch d"]]:
    """Whole batches without end, in a new order on each pass."""
    times = -(-_BATCH // len(acts))
    orders = (torch.randperm(times * len(acts)) % len(acts) for _ in count())
    rows = chain.from_iterable(order.unfold(0, _BATCH, _BATCH) for order in orders)
    return (acts[each] for each in rows)
