"""Fitting probes, in one pass over a model's games or over activations that are at hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture, edits
from mwi.hooks.probes import ownership
from mwi.hooks.probes.descent import DescentFitter
from mwi.hooks.probes.labels import Batch, Label, Labelled
from mwi.hooks.probes.probe import Probe, heads_apart
from mwi.hooks.probes.ridge import PatternFitter, RidgeFitter
from mwi.inputs.positions import Positions
from mwi.worlds.base import Target, as_array

KINDS = ("linear", "logistic", "mlp")
_ROWS_AT_ONCE = 2000


@tool
def train_probe(
    model: Hookable,
    games: inputs.Games,
    label: Label,
    *,
    site: str = "resid_post",
    kind: str = "linear",
    variant: str | None = None,
    l2: float = 1.0,
    hidden: int = 128,
    epochs: float = 4,
    seed: int = 0,
    batch_size: int | None = None,
    pos: Positions = None,
    by_head: bool = False,
) -> Probe:
    """Fit a probe: a small model that reads a label from activations, one for every layer.

    The model runs over the games once, and no activations are kept, so memory does not grow with
    the games. Score the probe on other games, or use `evaluate_probe`, which also runs controls.

    Args:
        model: Any model that mwi's tools take.
        games: The games or prompts to fit on, in any form that `prompts` takes.
        label: What to read: the name of one of the world's labels, such as `"board"`; a `Target`
            for these games; a function from a batch of games to a `Target`; or a list with one
            value for each game, in which floats are numbers and anything else is a class.
        site: The place in each layer to read from, or one hook's full name.
        kind: `"linear"` is ridge regression, solved exactly. `"logistic"`, for classes and
            distributions, and `"mlp"`, with one hidden layer, are fitted by gradient descent.
        variant: In a mixture, label every game by this variant's rules, for as long as they fit.
        l2: The penalty on the squared weights, beside the loss summed over all positions.
        hidden: The width of an `"mlp"` probe's hidden layer.
        epochs: How many times, on average, gradient descent uses each position.
        seed: Of gradient descent.
        batch_size: Games in a batch. By default a batch has about 2,000 tokens.
        pos: Read only these [positions](hooks.md#positions). The default is all of them or, with
            one value for each game, its last.
        by_head: At a site with heads, such as `"z"`, fit a probe to each head alone.

    Returns:
        A `Probe`.

    Examples:
        >>> model, world = mwi.load("classic-6x6"), mwi.world("classic-6x6")
        >>> probe = mwi.train_probe(model, world.sample(40, seed=0), "board")
        >>> probe.score(model, world.sample(5, seed=1)).accuracy[5] > 0.9
        True

    Guide: [probes](probes.md).
    """
    options = Options(site, kind, l2, hidden, epochs, seed, batch_size, by_head)
    probe = fit(model, Labelled.of(model, games, label, variant, pos), options)
    return replace(probe, label=label if isinstance(label, str) else None, variant=variant)


@tool
def fit_probe(
    acts: Tensor | ArrayLike,
    labels: Target | Tensor | ArrayLike,
    *,
    site: str = "resid_post",
    kind: str = "linear",
    l2: float = 1.0,
    hidden: int = 128,
    epochs: float = 4,
    seed: int = 0,
) -> Probe:
    """Fit a probe to activations that you already have, from `activations` or from anywhere else.

    Args:
        acts: With a `Target`, they are `[layer, game, pos, d]`, as `activations` returns them, or
            `[game, pos, d]`. With an array of labels, they are `[layer, n, d]` or `[n, d]`.
        labels: A `Target`, whose mask says which positions count; or an array `[n, ...]`, in which
            integers and booleans are classes and floats are numbers.
        site: Where the activations came from, for when the probe is later used on a model. If they
            are of one layer, give that hook's full name, such as `"blocks.5.hook_resid_post"`.
        kind: `"linear"`, `"logistic"` or `"mlp"`, as for `train_probe`.
        l2: The penalty on the squared weights, beside the loss summed over all positions.
        hidden: The width of an `"mlp"` probe's hidden layer.
        epochs: How many times, on average, gradient descent uses each position.
        seed: Of gradient descent.

    Returns:
        A `Probe` with as many layers as `acts`, or with one if they have no layer axis.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(20)
        >>> acts = mwi.activations(model, games, layers=[4, 5])
        >>> probe = mwi.fit_probe(acts, games.target("board"))
        >>> probe.decode(acts).shape  # layer, game, position, square
        torch.Size([2, 20, 32, 36])

    Guide: [probes on activations](probes.md#probes-on-activations).
    """
    options = Options(site, kind, l2, hidden, epochs, seed)
    given, target = _paired(edits.as_tensor(acts).detach(), labels)
    every = np.ones(given.shape[1:3], dtype=bool)

    def batches(data: Labelled) -> Iterator[Batch]:
        chunks = inputs.row_batches(
            len(every), max(_ROWS_AT_ONCE // every.shape[1], 1), "fitting probes"
        )
        stream = ((rows, capture.for_summing(given[:, data.rows[rows]])) for rows in chunks)
        return data.beside(stream, site)

    return _fit(batches, Labelled.of_target(None, every, target), options)


def _paired(acts: Tensor, labels: Target | Tensor | ArrayLike) -> tuple[Tensor, Target]:
    """Activations `[layer, game, pos, ...]`, and their Target. Rows are games of one position."""
    shape = [*acts.shape]
    if isinstance(labels, Target):
        acts, (n, n_pos) = acts[None] if acts.ndim == 3 else acts, labels.mask.shape
        fits, wanted = acts.ndim > 3 and acts.shape[2] <= n_pos, f"{n}, {n_pos}"
    else:
        values = np.atleast_1d(as_array(labels))
        n, kind = len(values), "numbers" if values.dtype.kind == "f" else "classes"
        labels = Target(values[:, None], np.ones((n, 1)), kind)  # type: ignore[arg-type]
        fits, wanted = acts.ndim in (2, 3), str(n)
        acts = (acts[None] if acts.ndim == 2 else acts).unsqueeze(-2) if fits else acts
    if not (fits and acts.shape[1] == n and acts.numel()):
        raise ValueError(
            f"the activations have shape {shape}; these labels need [layer, {wanted}, d] or "
            f"[{wanted}, d]"
        )
    return acts, labels


@dataclass(frozen=True)
class Options:
    site: str = "resid_post"
    kind: str = "linear"
    l2: float = 1.0
    hidden: int = 128
    epochs: float = 4
    seed: int = 0
    batch_size: int | None = None
    by_head: bool = False

    def __post_init__(self) -> None:
        require_one_of(self.kind, KINDS, "kind of probe")
        for name in ("l2", "hidden", "epochs"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be positive and finite")


def fit(model: Hookable, data: Labelled, options: Options) -> Probe:
    points = sites.resolve(model, options.site)

    def batches(served: Labelled) -> Iterator[Batch]:
        return served.batches(model, points, "fitting probes", options.batch_size)

    n_heads = None
    if options.by_head:
        if points[0].kind not in sites.HEAD_VECTORS:
            raise ValueError(f"{options.site} has no heads to probe apart; use site='z'")
        n_heads = sites.n_heads(model, points[0])
    return fitted_on(model, _fit(batches, data, options, n_heads))


def fitted_on(model: Hookable, probe: Probe) -> Probe:
    """The probe, marked as this model's own."""
    return replace(
        probe,
        fingerprint=sites.fingerprint(model),
        processing=sites.processing(model),
        _witness=ownership.witness(model, sites.resolve(model, probe.site)),
    )


def _fit(
    batches: Callable[[Labelled], Iterator[Batch]],
    data: Labelled,
    options: Options,
    n_heads: int | None = None,
) -> Probe:
    schema = data.schema
    if (options.kind, schema.kind) == ("logistic", "numbers"):
        raise ValueError("a logistic probe needs classes or distributions; use 'linear' or 'mlp'")
    ridge = descent = None
    if options.kind != "linear":
        data = data.only(np.random.default_rng(options.seed).permutation(len(data.rows)))
        descent = DescentFitter(
            schema,
            max(int(data.mask[data.rows].sum()), 1),
            hidden=options.hidden if options.kind == "mlp" else None,
            l2=options.l2,
            epochs=options.epochs,
            seed=options.seed,
        )

    slopes = None if schema.kind == "classes" else PatternFitter()
    total, n_rows, n_games = torch.zeros((), dtype=torch.float64), 0, 0
    for batch in batches(data):
        acts, targets = batch.known(schema)
        acts = heads_apart(acts, n_heads)
        if slopes:
            usual = capture.ordinary(batch.mask, *batch.acts)[batch.mask]
            slopes.update(acts[:, usual], targets[usual])
        total = total + targets.sum(0, dtype=torch.float64)
        n_rows, n_games = n_rows + len(targets), n_games + len(batch.mask)
        if descent:
            descent.update(acts, targets, n_games / len(data.rows))
        else:
            ridge = ridge or RidgeFitter(len(acts), acts.shape[2], targets.shape[1], acts.device)
            ridge.update(acts, targets)
    if not n_rows:
        raise ValueError("nothing to fit: the label is masked at every position")

    found: dict[str, Any] = descent.solve() if descent else {}
    if ridge:
        found["weight"], found["bias"] = ridge.solve(options.l2)
    if slopes:
        found["pattern"] = slopes.solve()
    for name in found.keys() & {"weight", "bias", "pattern"}:
        found[name] = found[name].reshape((*found[name].shape[:-1], *schema.shape)).contiguous()
    found, total = {name: t.cpu() for name, t in found.items()}, total.cpu().reshape(schema.shape)
    return Probe(
        **found,
        mean=total / n_rows,
        counts=total.long() if schema.kind == "classes" else None,
        names=schema.names,
        features=schema.features,
        site=options.site,
        label=None,
        variant=None,
        fingerprint="",
        kind=options.kind,
        predicts=schema.kind,
        n_heads=n_heads,
    )
