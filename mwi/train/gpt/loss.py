"""The one loss of training: how far the model's next-token distribution is from its target."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor


def weighted_kl(
    logits: Float[Tensor, "game pos vocab"],
    targets: Sequence[Tensor],
    weight: Float[Tensor, "game pos #vocab"],
) -> Float[Tensor, ""]:
    """The terms sum to KL(p, q), and each is least at q = p, so the weights move no optimum."""
    p, log_q = unpacked(targets, logits.shape[2]), logits.log_softmax(-1)
    return (weight * (torch.xlogy(p, p) - p * log_q + log_q.exp() - p)).sum()


def unpacked(targets: Sequence[Tensor], n_tokens: int) -> Float[Tensor, "game pos vocab"]:
    """From the tensors of any form that `Batch.targets` takes, on their own device."""
    if len(targets) == 1:
        (given,) = targets
        if given.is_floating_point():
            return given
        return (given[..., None] == torch.arange(n_tokens, device=given.device)).float()
    sets, chances, bit_of_token = targets
    bits = bit_of_token[:, None, None].expand(*sets.shape[:3], -1)
    allowed = (sets.gather(3, bits // 8) >> (bits % 8)) & 1
    return (allowed * chances[..., None]).sum(0)
