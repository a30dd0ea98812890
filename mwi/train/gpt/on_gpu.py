"""A step's gradients on a GPU, queued without the CPU ever waiting for an answer."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mwi.models.gpt import PlainGPT
from mwi.models.tied import TiedGPT
from mwi.train.gpt import distributed
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.loss import weighted_kl

_DRAWING_THREADS, _STEPS_AHEAD = 4, 8


@dataclass(frozen=True)
class Acceleration:
    """How this path runs. None of it needs a GPU, so a CPU can be held to the same results."""

    precision: torch.dtype | None = None
    """Of the products in the blocks and in Muon. Weights and the stream stay in float32."""
    compile: bool = False
    games_per_draw: int = 128
    tokens_per_pass: int = 65_536
    steps_between_reports: int = 50

    @classmethod
    def best_on(cls, device: torch.device) -> Acceleration:
        """CUDA has bfloat16 in hardware from compute capability 8."""
        if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
            return cls()
        return cls(torch.bfloat16, compile=find_spec("triton") is not None)


class OnGpu:
    def __init__(
        self, model: PlainGPT | TiedGPT, batches: Batches, device: torch.device, how: Acceleration
    ) -> None:
        if (n_games := batches.recipe.games_per_step) < distributed.size():
            raise ValueError(
                f"{n_games} games a step are too few for {distributed.size()} processes"
            )
        self._model, self._batches, self._device, self._how = model, batches, device, how
        self.steps_between_reports = how.steps_between_reports

    def losses(self, steps: range) -> Generator[Float[Tensor, ""], None, None]:
        """For each step, set every weight's `grad` and yield this process's part of the loss."""
        n_ranks, loss_of = distributed.size(), self._compiled(weighted_kl)
        with self._accelerated() as model, closing(self._drawn_ahead(steps)) as drawn:
            for arrays in drawn:
                tokens, weight, total, *targets = (
                    array.to(self._device, non_blocking=True) for array in arrays
                )
                # Each process divided by its own total. DistributedDataParallel takes their mean.
                weight = weight * (n_ranks * total / distributed.summed([total])[0])
                n_passes = math.ceil(tokens.numel() / self._how.tokens_per_pass)
                size, loss = math.ceil(len(tokens) / n_passes), torch.zeros_like(total)
                model.zero_grad()
                for start in range(0, len(tokens), size):
                    rows, last = slice(start, start + size), start + size >= len(tokens)
                    together = nullcontext() if last or n_ranks == 1 else model.no_sync()
                    with together, torch.enable_grad():
                        part = loss_of(model(tokens[rows]), _rows(targets, rows), weight[rows])
                        part.backward()
                    loss += part.detach()
                yield loss / n_ranks

    def _compiled(self, function: Any) -> Any:
        return torch.compile(function) if self._how.compile else function

    @contextmanager
    def _accelerated(self) -> Iterator[Any]:
        """The model is fast only inside the block, so that it is scored in full precision."""
        model, block = self._model, self._model.block
        model.block, model.precision = self._compiled(block), self._how.precision
        try:
            if distributed.size() == 1:
                yield model
            else:
                yield DistributedDataParallel(model, broadcast_buffers=False)
        finally:
            model.block, model.precision = block, None

    def _drawn_ahead(self, steps: range) -> Generator[list[Tensor], None, None]:
        pool = ThreadPoolExecutor(min(_DRAWING_THREADS, os.cpu_count() or 1))
        try:
            ahead = deque(pool.submit(self._draw, step) for step in steps[:_STEPS_AHEAD])
            for step in steps:
                if step + _STEPS_AHEAD in steps:
                    ahead.append(pool.submit(self._draw, step + _STEPS_AHEAD))
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _draw(self, step: int) -> list[Tensor]:
        place = distributed.rank(), distributed.size()
        tokens, targets, weight, total = self._batches.share(step, *place, self._how.games_per_draw)
        arrays = [tokens, weight, np.array(total, dtype=np.float32)]
        arrays += targets if isinstance(targets, tuple) else [targets]
        tensors = [torch.from_numpy(np.asarray(array, order="C")) for array in arrays]
        if self._device.type != "cuda":
            return tensors
        with torch.cuda.device(self._device):  # a copy from pinned memory does not wait for the GPU
            return [tensor.pin_memory() for tensor in tensors]


def _rows(targets: list[Tensor], rows: slice) -> list[Tensor]:
    if len(targets) == 1:
        return [targets[0][rows]]
    sets, chances, bit_of_token = targets
    return [sets[:, rows], chances[:, rows], bit_of_token]
