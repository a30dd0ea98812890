"""Distributed alignment search (Geiger et al., 2023): the subspace that carries a variable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.core.usual_metrics import Answers, tokens_of
from mwi.hooks.steering.interchange import Basis, Interchange, Run, agrees, logits_of
from mwi.inputs import prompts, splits
from mwi.inputs.positions import Positions
from mwi.results import Panel, Result
from mwi.worlds.base import as_array

Targets = Callable[[Int[Tensor, " pair"], int], Float[Tensor, "pair vocab"]]
"""From some pairs' numbers and the number of logits, to what the model should predict."""


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Result):
    """A subspace that carries a variable, with its test on held-out pairs.

    `find_subspace` returns it.

    Attributes:
        basis: Orthonormal columns that span it, as a tensor `[d, k]`.
        df: The interchange accuracy of the subspace, of a random one and of no swap. It is given
            for all the pairs, and apart for those whose answer has to change and for the others.

    Examples:
        >>> model, (base, source) = mwi.load("classic-6x6"), mwi.world("classic-6x6").pairs(5)
        >>> mwi.find_subspace(model, base, source, "e3", layer=4, k=2, steps=2).basis.shape
        torch.Size([256, 2])

    Guide: [finding a subspace](steering.md#finding-a-subspace).
    """

    basis: Float[Tensor, "d k"]
    df: pd.DataFrame

    @property
    def accuracy(self) -> float:
        """The share of held-out pairs that the swap puts right, of those that are wrong without."""
        return float(self.df.query("pairs == 'changed' and arm == 'subspace'")["value"].item())

    @property
    def caption(self) -> str:
        return (
            f"Interchange accuracy on held-out pairs: how often the model gives the target once "
            f"{self.basis.shape[1]} of {len(self.basis)} dimensions are taken from the source. The "
            "changed pairs are those on which it does not give the target without a swap."
        )

    def _figure(self) -> Panel:
        return results.bars("figure", self.caption, self.df, x="pairs", by="arm", y="accuracy")


@tool
def find_subspace(
    model: Hookable,
    base: inputs.Games,
    source: inputs.Games,
    target: Answers,
    *,
    layer: int | None = None,
    k: int = 1,
    site: str = "resid_post",
    pos: Positions = -1,
    source_pos: Positions = None,
    steps: int = 300,
    batch_size: int = 32,
    rate: float = 0.01,
    holdout: float = 0.2,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> Subspace:
    """Distributed alignment search (DAS): find the directions in which a model keeps a variable.

    The model runs on a *base* input, with `k` directions of one activation taken from a *source*
    input. If those directions carry the variable, it then answers as if the base had the source's
    value of it. DAS fits the directions to that answer, and leaves the model as it is.

    Args:
        model: Any model that mwi's tools take.
        base: Games or prompts, in any form that `prompts` takes.
        source: A partner for each, of any length.
        target: What the model should predict at each base's last token after the swap: a token for
            each pair, as a word or a number; or `[pair, vocab]` probabilities, or a mask of the
            tokens that are right.
        layer: The layer at which to swap.
        k: The number of directions.
        site: The place in that layer.
        pos: The one [position](hooks.md#positions) of each base at which to swap. The default is
            its last.
        source_pos: The one position of each source to take from. The default is the same as `pos`.
        steps: How many steps of Adam to take, on the cross-entropy with `target`.
        batch_size: The pairs in a step.
        rate: The learning rate, which falls to zero over the second half of the steps.
        holdout: The share of the pairs to test on.
        groups: A name or a number for each pair. Pairs that share one stay on one side of the
            split, as copies of a pair always do. With one pair alone, the accuracy is NaN.
        seed: Of the split, the first directions and the random control.

    Returns:
        A `Subspace`. A pair counts as right if the model's likeliest token is the target's. Where N
        tokens are tied for that place, as legal moves are, they must be the model's first N.

    Examples:
        >>> model, (base, source) = mwi.load("classic-6x6"), mwi.world("classic-6x6").pairs(5)
        >>> found = mwi.find_subspace(model, base, source, "e3", layer=4, steps=2)
        >>> found.df["arm"].unique().tolist()
        ['no swap', 'random subspace', 'subspace']

    Guide: [finding a subspace](steering.md#finding-a-subspace).
    """
    for name, value in {"k": k, "steps": steps}.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name} is {value!r}; it must be a whole number, 1 or more")
    if not 0 < rate < np.inf:
        raise ValueError(f"rate is {rate}; it must be finite and above 0")
    text, point = prompts.whole(model, base), sites.locate(model, site, layer)
    targets = _targets(model, target, len(text))
    sources = prompts.whole(model, source)
    source_pos = pos if source_pos is None else source_pos
    pairs = Interchange(model, text, sources, point, pos, source_pos)
    same = splits.numbered(zip(splits.copies(text), splits.copies(sources), strict=True))
    fitted, held_out = map(
        torch.from_numpy, splits.split(splits.joined(same, groups), holdout, seed)
    )
    if k > (width := pairs.sources.shape[1]):
        raise ValueError(f"k is {k}, and {point.name} has only {width} dimensions")
    start, control = (random_basis(width, k, seed + i) for i in range(2))
    basis = descend(
        pairs.runs(fitted[: steps * batch_size], batch_size), targets, start, steps, rate
    )

    arms = {"no swap": start[:, :0], "random subspace": control, "subspace": basis}
    right = [torch.zeros(0, dtype=torch.bool)] * len(arms)
    if len(held_out):
        runs = pairs.runs(held_out)
        found = (logits_of(runs, each) for each in arms.values())
        right = [agrees(logits, targets(held_out, logits.shape[1])) for logits in found]
    kinds = {"changed": ~right[0], "unchanged": right[0], "all": torch.ones_like(right[0])}
    counted = torch.stack([*kinds.values()], 1)[..., None].numpy()
    hits = counted & torch.stack(right, 1)[:, None].numpy()
    return Subspace(basis, stats.table(hits, counted, {"pairs": [*kinds], "arm": [*arms]}))


def random_basis(width: int, k: int, seed: int) -> Basis:
    noise = np.random.default_rng(seed).standard_normal((width, k), np.float32)
    return torch.linalg.qr(torch.from_numpy(noise)).Q


def descend(runs: Sequence[Run], targets: Targets, start: Basis, steps: int, rate: float) -> Basis:
    free = start.clone().requires_grad_()
    adam = torch.optim.Adam([free], rate)
    with inputs.progress("searching", steps, "step") as bar:
        for step, run in enumerate(islice(cycle(runs), steps)):
            with torch.enable_grad(), OrdinaryTensors():
                log_q = run.logits(torch.linalg.qr(free).Q).log_softmax(1)
                wanted = targets(run.rows, log_q.shape[1]).to(log_q)
                loss = -(wanted * log_q.where(wanted > 0, 0)).sum(1).mean()
                if not loss.requires_grad:
                    raise ValueError("no gradient reaches the site from the model's output")
                (free.grad,) = torch.autograd.grad(loss, free)
            if not free.grad.isfinite().all():
                raise ValueError(f"the gradient is NaN or infinite at step {step}")
            if not (step or free.grad.any()):
                raise ValueError(
                    "the swap changes nothing: base and source are the same there, or nothing "
                    "carries that position to the last token"
                )
            adam.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
            adam.step()
            bar.update()
    return torch.linalg.qr(free.detach()).Q


def _targets(model: Hookable, target: Answers, n_pairs: int) -> Targets:
    if (given := as_array(target)).ndim < 2 or given.shape[1] == 1:
        table = tokens_of(model, target)
    elif given.ndim > 2 or given.dtype.kind not in "biuf":
        raise ValueError(f"target has shape {[*given.shape]}; give [pair] or [pair, vocab]")
    else:
        table = torch.tensor(given, dtype=torch.float32)
        is_mask = bool(np.isin(given, (0, 1)).all())
        sums = table.sum(1, keepdim=True)
        fine = (table >= 0).all(1) & (sums > 0 if is_mask else abs(sums - 1) < 0.01)[:, 0]
        if not fine.all():
            raise ValueError(
                f"the target of pair {fine.byte().argmin()} is neither probabilities that sum to 1 "
                "nor a mask of some tokens; for logits, take their softmax"
            )
        table /= sums
    if len(table) not in (1, n_pairs):
        raise ValueError(f"there are {len(table)} targets for {n_pairs} pairs")

    def targets(rows: Tensor, n_logits: int) -> Tensor:
        if (table.shape[1] != n_logits) if table.ndim > 1 else (table.max() >= n_logits):
            raise ValueError(f"the targets do not fit the model's {n_logits} logits")
        own = table[rows % len(table)]
        return own if table.ndim > 1 else F.one_hot(own, n_logits).float()

    return targets
