"""Logistic and MLP probes for every layer at once, by gradient descent in one pass of the model.

Running the model costs more than fitting, so activations are not recomputed for each epoch. They
pass through a window of fixed size, and every step draws from the window.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.probes.labels import Schema
from mwi.hooks.probes.ridge import require_room

_WINDOW_NUMBERS, _FEWEST_ROWS, _MOST_ROWS = 2**24, 2048, 2**16
_ROWS_PER_STEP, _FEWEST_STEPS = 256, 400
_FLOOR = 0.01  # under the correlations' eigenvalues, so that whitening does not blow noise up
_RATES = {"logistic": 0.02, "mlp": 0.006}


class DescentFitter:
    def __init__(
        self,
        schema: Schema,
        n_rows: int,
        *,
        hidden: int | None,
        l2: float,
        epochs: float,
        seed: int,
    ) -> None:
        """`n_rows` is about how many positions will come."""
        self._schema, self._hidden, self._penalty = schema, hidden, l2 / n_rows
        self._n_steps = max(math.ceil(epochs * n_rows / _ROWS_PER_STEP), _FEWEST_STEPS)
        self._rng = torch.Generator().manual_seed(seed)
        self._n_seen = self._step = 0
        self._weights: list[Tensor] = []

    def update(
        self, acts: Float[Tensor, "layer n d"], targets: Float[Tensor, "n target"], done: float
    ) -> None:
        """`done` is the share of the data that has come, with this batch."""
        if not self._n_seen:
            n_layers, _, d = acts.shape
            require_room(n_layers, d, targets.shape[1])
            size = _WINDOW_NUMBERS // (n_layers * d + targets.shape[1])
            size = min(max(size, _FEWEST_ROWS), _MOST_ROWS)
            self._x, self._y = (
                acts.new_empty(n_layers, size, d),
                acts.new_empty(size, targets.shape[1]),
            )
        acts, targets = acts[:, -len(self._y) :], targets[-len(self._y) :]
        rows = (self._n_seen + torch.arange(len(targets))) % len(self._y)
        self._x[:, rows] = (acts - self._centre) @ self._whiten if self._weights else acts
        self._y[rows] = targets.float()
        self._n_seen += len(targets)
        if self._n_seen >= len(self._y):
            self._descend(round(done * self._n_steps))

    def solve(self) -> dict[str, Tensor]:
        """A `Probe`'s tensors, for activations as they are."""
        self._descend(self._n_steps)
        weights = [weight.detach() for weight in self._weights]
        found = {}
        if self._schema.kind != "numbers":
            best = (
                self._outputs(self._x[:, : min(self._n_seen, _FEWEST_ROWS)]).detach().topk(2, dim=2)
            )
            found["margin"] = -best.values.diff(dim=2).flatten(1).mean(1)
        weights[0] = self._whiten @ weights[0]
        weights[1] = weights[1] - self._centre @ weights[0]
        weight, bias = weights[-2:]
        if self._schema.kind == "numbers":
            weight, bias = weight * self._spread, bias * self._spread + self._mean
        else:
            weight, bias = (self._by_class(part).mT.flatten(2) for part in (weight, bias))
        if self._hidden:
            found |= {"hidden_weight": weights[0], "hidden_bias": weights[1][:, 0]}
        return found | {"weight": weight, "bias": bias[:, 0]}

    def _start(self) -> None:
        """Whiten by the first window: a stream's variance spans orders of magnitude."""
        x, y = self._x[:, : self._n_seen], self._y[: self._n_seen]
        n_layers, n, d = x.shape
        self._centre, self._whiten = x.mean(1, keepdim=True), x.new_empty(n_layers, d, d)
        for layer in range(n_layers):
            centred = (x[layer] - self._centre[layer]).double()
            spread = centred.square().mean(0).sqrt()
            spread = spread.clamp(min=max(0.05 * float(spread.median()), 1e-6))
            values, vectors = torch.linalg.eigh((centred / spread).T @ (centred / spread) / n)
            self._whiten[layer] = vectors / spread[:, None] * (values.clamp(min=0) + _FLOOR).rsqrt()
            x[layer] = centred.float() @ self._whiten[layer]

        self._mean, self._spread = y.mean(0), y.std(0, correction=0).clamp(min=1e-6)
        bias = x.new_zeros(n_layers, 1, y.shape[1])
        if self._schema.kind != "numbers":
            bias += (self._mean + 1 / n).log().reshape(-1, self._schema.shape[-1]).T.flatten()
        self._weights = [x.new_zeros(n_layers, self._hidden or d, y.shape[1]), bias]
        if self._hidden:
            first = torch.randn(n_layers, d, self._hidden, generator=self._rng) / d**0.5
            # Most units start switched on, so what is linear is learnt first.
            self._weights[:0] = first.to(x), x.new_ones(n_layers, 1, self._hidden)
        groups: list[dict[str, Any]] = [
            {
                "params": [w.requires_grad_() for w in self._weights[::2]],
                "weight_decay": self._penalty,
            },
            {"params": [b.requires_grad_() for b in self._weights[1::2]]},
        ]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def _by_class(self, outputs: Float[Tensor, "*batch target"]) -> Float[Tensor, "*batch class f"]:
        """Classes go before features here: a softmax over a short last axis is slow."""
        return outputs.unflatten(-1, (self._schema.shape[-1], -1))

    def _outputs(self, x: Float[Tensor, "layer n d"]) -> Float[Tensor, "layer n *target"]:
        if self._hidden:
            x = self._weights[1].baddbmm(x, self._weights[0]).relu()
        outputs = self._weights[-1].baddbmm(x, self._weights[-2])
        return outputs if self._schema.kind == "numbers" else self._by_class(outputs)

    @torch.enable_grad()
    def _descend(self, until: int) -> None:
        if not self._weights:
            self._start()
        for step in range(self._step, until):
            n = min(self._n_seen, len(self._y))
            rows = torch.randint(n, (_ROWS_PER_STEP,), generator=self._rng)
            outputs, y = self._outputs(self._x[:, rows]), self._y[rows]
            if self._schema.kind == "numbers":
                loss = (outputs - (y - self._mean) / self._spread).square().sum() / 2
            else:
                y = y.unflatten(1, (-1, self._schema.shape[-1])).mT.contiguous()
                loss = -(y * F.log_softmax(outputs, 2)).sum()
            self._optimizer.zero_grad()
            (loss / _ROWS_PER_STEP).backward()
            for group in self._optimizer.param_groups:
                rate = _RATES["mlp" if self._hidden else "logistic"]
                group["lr"] = rate * min((step + 1) / 20, 1 - step / self._n_steps)
            self._optimizer.step()
        self._step = max(self._step, until)
