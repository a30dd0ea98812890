"""Sparse autoencoders and transcoders, which are those of SAELens and of sparsify."""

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
from mwi.hooks.core.dictionaries import Dictionary
from mwi.inputs import prompts
from mwi.models.catalogue import locate
from mwi.viz.progress import drawing_for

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
    transcoder: bool = False,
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
        transcoder: Train a *transcoder*, with sparsify. It reads the input of the layer's MLP and
            rebuilds that MLP's output, so it can stand in for the MLP in `trace`.

    Returns:
        A `sae_lens.TopKTrainingSAE`, or with `l1` a `StandardTrainingSAE`, on the model's device.
        It has `encode` and `decode`, and `sae.save_inference_model(folder)` stores it. A
        transcoder is a `sparsify.SparseCoder`, which `save_to_disk(folder)` stores.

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
    if transcoder and (l1 is not None or site not in ("resid_post", "mlp_in")):
        raise ValueError("a transcoder reads mlp_in and keeps its k largest; leave out site=, l1=")
    site, text = "mlp_in" if transcoder else site, prompts.fitted(model, games)
    point, lens = (
        sites.locate(model, site, layer),
        _library("sparsify" if transcoder else "sae_lens"),
    )
    if units * (sites.width(model, point) or inputs.size(model, "d_model") or 1) > _MAX_WEIGHTS:
        raise ValueError(f"{units:,} units would be over the limit of {_MAX_WEIGHTS:,} weights")
    acts = activations(model, text, site=site, layers=[point.layer or 0])[0].flatten(2)
    counted = capture.ordinary(text.mask, acts)
    acts = (acts.flatten(0, 1) if counted.all() else acts[counted]).float()
    capture.require_finite(acts, point.name)
    if transcoder:
        config = lens.SparseCoderConfig(num_latents=units, k=k, transcode=True)
        config.hook_name = point.name
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            coder = lens.SparseCoder(acts.shape[1], config).to(acts.device)
            written = Dictionary(model, coder, None, None).writes
            wanted = activations(model, text, site=written.name)[0][counted].float()
            return _fit_transcoder(coder, acts, wanted, samples // _BATCH, rate)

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
        with drawing_for("sae_lens.training.sae_trainer", "sae_lens.training.activation_scaler"):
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
            return _library("sae_lens").SAE.load_from_disk(folder).eval().requires_grad_(False)
        except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise ValueError(
                f"{folder} is damaged: SAELens cannot read its cfg.json or its weights ({error})"
            ) from error


def _fit_transcoder(coder: Any, acts: Tensor, wanted: Tensor, steps: int, rate: float) -> Any:
    """sparsify's own trainer takes only a Hugging Face model, so this drives its coder and loss.

    It is trained on centred activations of unit size, and that is then folded into its weights.
    """
    (x, x_mean, x_size), (y, y_mean, y_size) = (
        ((each - each.mean(0)) / size, each.mean(0), size)
        for each in (acts, wanted)
        for size in [each.var(0).mean().sqrt().nan_to_num(1).clamp(min=1e-12)]
    )
    optimiser = torch.optim.Adam(coder.parameters(), rate, fused=True)
    with torch.enable_grad(), inputs.progress("training a transcoder", steps, "step") as bar:
        for step, both in zip(range(steps), _shuffled(torch.cat([x, y], 1)), strict=False):
            optimiser.param_groups[0]["lr"] = rate * min(1, 3 * (1 - step / steps))
            optimiser.zero_grad()
            coder(*both.chunk(2, 1)).fvu.backward()
            optimiser.step()
            bar.update()
    optimiser.zero_grad()
    coder.encoder.weight /= x_size
    coder.encoder.bias -= coder.encoder.weight @ x_mean
    coder.W_dec *= y_size
    coder.b_dec.mul_(y_size).add_(y_mean)
    return coder.eval().requires_grad_(False)


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "dictionaries need SAELens and sparsify; in mwi's clone, run pip install '.[sae]'"
        ) from error


def _shuffled(acts: Float[Tensor, "n d"]) -> Iterator[Float[Tensor, "batch d"]]:
    """Whole batches without end, in a new order on each pass."""
    times = -(-_BATCH // len(acts))
    orders = (torch.randperm(times * len(acts)) % len(acts) for _ in count())
    rows = chain.from_iterable(order.unfold(0, _BATCH, _BATCH) for order in orders)
    return (acts[each] for each in rows)
