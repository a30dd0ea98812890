"""One training step after another: next-token prediction, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi.models.config import Config
from mwi.models.gpt import PlainGPT
from mwi.models.tied import TiedGPT
from mwi.train.gpt import distributed
from mwi.train.gpt.batches import draw
from mwi.train.gpt.muon import Muon
from mwi.train.gpt.recipe import Recipe
from mwi.worlds.base import Episodes, World

MAX_SEED = 2**30 - 1
_GPU_SHARD_TOKENS = 32_768


def build(recipe: Recipe, world: World, seed: int) -> TiedGPT | PlainGPT:
    """The model that a run starts from."""
    images = world._symmetries() if recipe.tied else None
    if images is not None and len(images) > 1 and not recipe.tied_across_tokens:
        images = None
    shape = (recipe.n_layers, recipe.n_heads, recipe.d_model, recipe.d_mlp)
    norm = "LN" if images is None else "RMSPre"
    cfg = Config(*shape, len(world.vocab), world.n_ctx, recipe.activation, norm)
    rng = torch.Generator().manual_seed(seed)
    if images is None:
        return PlainGPT(cfg, rng, world._token_parts())
    return TiedGPT(cfg, torch.from_numpy(images), rng)


class Trainer:
    """The games of a step depend on the seed and its number alone, so `state` is all of a run."""

    def __init__(
        self,
        recipe: Recipe,
        world: World,
        seed: int,
        device: torch.device,
        recorded: Episodes | None = None,
    ) -> None:
        if not isinstance(seed, int) or not 0 <= seed <= MAX_SEED:
            raise ValueError(f"the seed is {seed!r}; use a whole number from 0 to {MAX_SEED}")
        self.recipe, self.world, self.seed, self.device = recipe, world, seed, device
        self.model = build(recipe, world, seed).to(device)
        self.tied = isinstance(self.model, TiedGPT)
        self.recorded, self.steps_done = recorded, 0

        matrices = self.model.matrices()
        others = [p for p in self.model.parameters() if all(p is not m for m in matrices)]
        adam: dict[str, Any] = {"lr": recipe.adam_rate, "betas": recipe.betas, "fused": True}
        decay = recipe.weight_decay
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, weight_decay=0, **adam),
            Muon(matrices, lr=recipe.muon_rate, momentum=recipe.momentum, weight_decay=decay)
            if recipe.optimizer == "muon"
            else torch.optim.AdamW(matrices, weight_decay=decay, **adam),
        ]

    def steps(self) -> Iterator[float]:
        """Train to the end of the recipe, yielding each step's KL from its targets."""
        weights = list(self.model.parameters())
        with _shard_pool(self.device) as pool:
            while self.steps_done < self.recipe.steps:
                arrays = draw(self.recipe, self.world, self.seed, self.steps_done, self.recorded)
                tokens, *rest = (torch.tensor(array, device=self.device) for array in arrays)
                size = self.recipe.shard_tokens if tokens.is_cpu else _GPU_SHARD_TOKENS
                n_shards = min(
                    len(tokens), max(math.ceil(tokens.numel() / size), distributed.size())
                )
                shards = [distributed.share(t.tensor_split(n_shards)) for t in (tokens, *rest)]

                # The shards are fixed and summed in order, so the thread count changes nothing.
                results = pool.map(self._loss_and_gradients, *shards)
                total = next(results, None) or [*map(torch.zeros_like, [rest[0].sum(), *weights])]
                for result in results:
                    torch._foreach_add_(total, result)
                loss, *gradients = distributed.summed(total)
                if not loss.isfinite():
                    raise FloatingPointError(f"training diverged at step {self.steps_done + 1}")

                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient.contiguous()
                torch.nn.utils.clip_grad_norm_(weights, self.recipe.clip)
                for optimizer in self._optimizers:
                    rate = optimizer.defaults["lr"] * self.recipe.rate_factor(self.steps_done)
                    optimizer.param_groups[0]["lr"] = rate
                    optimizer.step()
                self.steps_done += 1
                yield loss.item()

    def _loss_and_gradients(
        self,
        tokens: Int[Tensor, "game pos"],
        p: Float[Tensor, "game pos vocab"],
        weight: Float[Tensor, "game pos #vocab"],
    ) -> list[Tensor]:
        if not self.tied:  # games of one shard are about as long as each other; skip their padding
            n_pos = int(weight.any(2).any(0).cumsum(0).argmax()) + 1
            tokens, p, weight = tokens[:, :n_pos], p[:, :n_pos], weight[:, :n_pos]
        with torch.enable_grad():
            log_q = self.model(tokens).log_softmax(-1)
            # The terms sum to KL(p, q), and each is least at q = p, so weights move no optimum.
            loss = (weight * (torch.xlogy(p, p) - p * log_q + log_q.exp() - p)).sum()
        return [loss.detach(), *torch.autograd.grad(loss, list(self.model.parameters()))]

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


@contextmanager
def _shard_pool(device: torch.device) -> Iterator[ThreadPoolExecutor]:
    """Threads that take a shard each: these matrices are too small for torch to split well."""
    n_threads = torch.get_num_threads()
    n_workers = n_threads if device.type == "cpu" else 1
    pool = ThreadPoolExecutor(n_workers, initializer=torch.set_num_threads, initargs=(1,))
    torch.set_num_threads(1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(n_threads)
