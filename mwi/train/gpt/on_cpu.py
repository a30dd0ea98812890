"""A step's gradients on a CPU: a few games to each thread, summed in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi.models.gpt import PlainGPT
from mwi.models.tied import TiedGPT
from mwi.train.gpt import distributed
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.loss import weighted_kl


class OnCpu:
    steps_between_reports = 1

    def __init__(self, model: PlainGPT | TiedGPT, batches: Batches) -> None:
        self._model, self._batches = model, batches

    def losses(self, steps: range) -> Generator[Float[Tensor, ""], None, None]:
        """For each step, set every weight's `grad` and yield this process's part of the loss."""
        weights = list(self._model.parameters())
        with _shard_pool() as pool:
            for step in steps:
                tokens, *rest = (torch.tensor(array) for array in self._batches.whole(step)[:3])
                wanted = math.ceil(tokens.numel() / self._batches.recipe.shard_tokens)
                n_shards = min(len(tokens), max(wanted, distributed.size()))
                shards = [distributed.share(t.tensor_split(n_shards)) for t in (tokens, *rest)]

                # The shards are fixed and summed in order, so the thread count changes nothing.
                results = pool.map(self.loss_and_gradients, *shards)
                total = next(results, None) or [torch.zeros(()), *map(torch.zeros_like, weights)]
                for result in results:
                    torch._foreach_add_(total, result)
                for weight, gradient in zip(weights, distributed.summed(total[1:]), strict=True):
                    weight.grad = gradient.contiguous()
                yield total[0]

    def loss_and_gradients(
        self,
        tokens: Int[Tensor, "game pos"],
        p: Float[Tensor, "game pos vocab"],
        weight: Float[Tensor, "game pos #vocab"],
    ) -> list[Tensor]:
        if isinstance(self._model, PlainGPT):
            # Games of one shard are about as long as each other, so their padding can be skipped.
            n_pos = int(weight.any(2).any(0).cumsum(0).argmax()) + 1
            tokens, p, weight = tokens[:, :n_pos], p[:, :n_pos], weight[:, :n_pos]
        with torch.enable_grad():
            loss = weighted_kl(self._model(tokens), [p], weight)
        return [loss.detach(), *torch.autograd.grad(loss, list(self._model.parameters()))]


@contextmanager
def _shard_pool() -> Iterator[ThreadPoolExecutor]:
    """Threads that take a shard each: these matrices are too small for torch to split well."""
    n_threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(n_threads, initializer=torch.set_num_threads, initargs=(1,))
    torch.set_num_threads(1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(n_threads)
