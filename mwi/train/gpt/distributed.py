"""The processes that `torchrun` starts for one run. Without it, there is just one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's device. No process leaves the block before the others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
        dist.barrier()
    finally:
        dist.destroy_process_group()


def size() -> int:
    joined = "TORCHELASTIC_RUN_ID" in os.environ and dist.is_initialized()
    return dist.get_world_size() if joined else 1


def rank() -> int:
    return 0 if size() == 1 else dist.get_rank()


def leads() -> bool:
    """Only the leader writes files and reports."""
    return rank() == 0


def share(shards: Sequence[Tensor]) -> Sequence[Tensor]:
    return shards[rank() :: size()]


def summed(tensors: list[Tensor]) -> list[Tensor]:
    """Over all processes, in one message."""
    if size() == 1:
        return tensors
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def total(number: float, device: torch.device) -> float:
    """Over all processes."""
    return number if size() == 1 else float(summed([torch.tensor(number, device=device)])[0])
