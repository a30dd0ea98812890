"""One training step after another: next-token prediction, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mwi.models.checkpoint import Checkpoint
from mwi.models.config import Config
from mwi.models.gpt import PlainGPT
from mwi.models.tied import TiedGPT
from mwi.train.gpt import distributed
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.cpu_kernels.blocks import KernelGPT
from mwi.train.gpt.muon import Muon
from mwi.train.gpt.on_cpu import OnCpu
from mwi.train.gpt.on_gpu import Acceleration, OnGpu
from mwi.train.gpt.recipe import Recipe
from mwi.worlds.base import Episodes, World

MAX_SEED = 2**30 - 1


def build(
    recipe: Recipe,
    world: World,
    seed: int,
    *,
    kernels: bool = True,
    start: Checkpoint | None = None,
) -> TiedGPT | PlainGPT:
    """The model that a run starts from: with random weights, or with those of `start`.

    A start keeps its own activation and norm. It stays tied only if its weights are tied in the
    way that this recipe and world would tie them, as any other tying would change them.
    """
    images = world.token_symmetries() if recipe.tied else None
    if images is not None and len(images) > 1 and not recipe.tied_across_tokens:
        images = None
    if images is not None and recipe.activation != "relu2":
        raise ValueError(f"tied weights need relu2; for {recipe.activation}, set tied=False")
    shape = (recipe.n_layers, recipe.n_heads, recipe.d_model, recipe.d_mlp)
    norm = "RMSPre" if images is not None else "LNPre" if recipe.folded else "LN"
    cfg = Config(*shape, len(world.vocab), world.n_ctx, recipe.activation, norm)
    if start is not None:
        own = start.cfg
        if own != replace(cfg, act_fn=own.act_fn, normalization_type=own.normalization_type):
            raise ValueError(f"cannot go on from {own}: this run needs the sizes of {cfg}")
        cfg, images = own, images if start.card["tied"] else None

    rng = torch.Generator().manual_seed(seed)
    if images is not None:
        tied = (KernelGPT if kernels else TiedGPT)(cfg, torch.from_numpy(images), rng)
        if start is None or _takes(tied, start.weights):
            return tied
    plain = PlainGPT(cfg, rng, world.token_parts())
    if start is not None:
        plain.restore(start.weights)
    return plain


def _takes(model: TiedGPT, weights: Mapping[str, Tensor]) -> bool:
    """Give the model these weights, and say whether it holds them to within half precision."""
    model.restore(weights)
    held = model.export()
    return all((held[name] - w).norm() <= 2e-3 * w.norm() for name, w in weights.items())


class Trainer:
    """The games of a step depend on the seed and its number alone, so `state` is all of a run.

    Any device but a CPU takes the accelerated path. So does a CPU, if `acceleration` is given.
    """

    def __init__(
        self,
        recipe: Recipe,
        world: World,
        seed: int,
        device: torch.device,
        recorded: Episodes | None = None,
        *,
        start: Checkpoint | None = None,
        acceleration: Acceleration | None = None,
    ) -> None:
        if not isinstance(seed, int) or not 0 <= seed <= MAX_SEED:
            raise ValueError(f"the seed is {seed!r}; use a whole number from 0 to {MAX_SEED}")
        how = acceleration or (None if device.type == "cpu" else Acceleration.best_on(device))
        self.recipe, self.world, self.seed, self.device = recipe, world, seed, device
        self.model = build(recipe, world, seed, kernels=how is None, start=start).to(device)
        self.tied = isinstance(self.model, TiedGPT)
        self.recorded, self.steps_done = recorded, 0
        batches = Batches(recipe, world, seed, recorded)
        self.path = OnGpu(self.model, batches, device, how) if how else OnCpu(self.model, batches)

        matrices = self.model.matrices()
        others = [p for p in self.model.parameters() if all(p is not m for m in matrices.values())]
        adam: dict[str, Any] = {"lr": recipe.adam_rate, "betas": recipe.betas, "fused": True}
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, weight_decay=0, **adam),
            Muon(
                matrices,
                lr=recipe.muon_rate,
                momentum=recipe.momentum,
                weight_decay=recipe.weight_decay,
                by_head=recipe.muon_by_head,
                together=how is not None,
                precision=how.precision if how else None,
            )
            if recipe.optimizer == "muon"
            else torch.optim.AdamW([*matrices.values()], weight_decay=recipe.weight_decay, **adam),
        ]

    def steps(self, pauses: Collection[int] = ()) -> Iterator[list[float]]:
        """Train to the end of the recipe, now and then yielding the latest steps' losses.

        Reading a loss makes the CPU wait for a GPU, so there that is done only every few steps,
        and whenever the number of steps done is one of `pauses`.
        """
        recipe, weights, unread = self.recipe, list(self.model.parameters()), []
        with closing(self.path.losses(range(self.steps_done, recipe.steps))) as losses:
            for loss in losses:
                torch.nn.utils.clip_grad_norm_(weights, recipe.clip)
                for optimizer in self._optimizers:
                    rate = optimizer.defaults["lr"] * recipe._rate_factor(self.steps_done)
                    optimizer.param_groups[0]["lr"] = rate
                    optimizer.step()
                self.steps_done += 1
                unread.append(loss)
                due = len(unread) == self.path.steps_between_reports
                if due or self.steps_done == recipe.steps or self.steps_done in pauses:
                    yield self._finite(distributed.summed([torch.stack(unread)])[0].tolist())
                    unread = []

    def _finite(self, losses: list[float]) -> list[float]:
        for step, loss in enumerate(losses, start=self.steps_done - len(losses) + 1):
            if not math.isfinite(loss):
                raise FloatingPointError(f"training diverged at step {step}")
        return losses

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for i, optimizer in enumerate(self._optimizers):
            for index, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{i}.{index}.{slot}": value for slot, value in slots.items()}
        return tensors | {"steps_done": torch.tensor(self.steps_done)}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.model.load_state_dict(under("model."))
        for i, optimizer in enumerate(self._optimizers):
            state = optimizer.state_dict()
            indices = state["param_groups"][0]["params"]
            state["state"] = {index: under(f"optimizer{i}.{index}.") for index in indices}
            optimizer.load_state_dict(state)
        self.steps_done = int(tensors["steps_done"])
