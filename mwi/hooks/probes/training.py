"""Fitting probes in one pass over the games, and testing them beside their controls."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from mwi import inputs, stats
from mwi.choices import require_one_of
from mwi.hooks.core import sites
from mwi.hooks.core.controls import untrained
from mwi.hooks.core.sites import Hookable
from mwi.hooks.probes.descent import DescentFitter
from mwi.hooks.probes.labels import Label, Labelled
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.probe_score import ProbeScore
from mwi.hooks.probes.regression_score import RegressionScore
from mwi.hooks.probes.ridge import RidgeFitter

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

KINDS = ("linear", "logistic", "mlp")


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
) -> Probe:
    """Fit a probe from `site` to `label`, at every layer: a name, a Target or a function.

    `"linear"` is ridge regression, in closed form. `"logistic"` and `"mlp"` take `epochs` of
    gradient descent.
    """
    options = Options(site, kind, l2, hidden, epochs, seed)
    probe = fit(model, Labelled.of(model, games, label, variant), options)
    return replace(probe, label=label if isinstance(label, str) else None, variant=variant)


@dataclass(frozen=True)
class Options:
    site: str = "resid_post"
    kind: str = "linear"
    l2: float = 1.0
    hidden: int = 128
    epochs: float = 4
    seed: int = 0

    def __post_init__(self) -> None:
        require_one_of(self.kind, KINDS, "kind of probe")
        for name in ("l2", "hidden", "epochs"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be positive and finite")


@torch.no_grad()
def fit(model: Hookable, data: Labelled, options: Options) -> Probe:
    points, schema = sites.resolve(model, options.site), data.schema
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

    total, n_rows, n_games = torch.zeros((), dtype=torch.float64), 0, 0
    for batch in data.batches(model, points, "fitting probes"):
        acts, targets = batch.known(schema)
        total = total + targets.sum(0, dtype=torch.float64)
        n_rows, n_games = n_rows + len(targets), n_games + len(batch.mask)
        if descent:
            descent.update(acts, targets, n_games / len(data.rows))
        else:
            ridge = ridge or RidgeFitter(len(acts), acts.shape[2], targets.shape[1])
            ridge.update(acts, targets)
    if not n_rows:
        raise ValueError("nothing to fit: the label is masked at every position")

    found: dict[str, Any] = descent.solve() if descent else {}
    if ridge:
        found["weight"], found["bias"] = ridge.solve(options.l2)
    for name in ("weight", "bias"):
        found[name] = found[name].reshape((*found[name].shape[:-1], *schema.shape)).contiguous()
    total = total.reshape(schema.shape)
    return Probe(
        **found,
        mean=total / n_rows,
        counts=total.long() if schema.kind == "classes" else None,
        names=schema.names,
        features=schema.features,
        site=options.site,
        label=None,
        variant=None,
        fingerprint=sites.fingerprint(model),
        processing=sites.processing(model),
        kind=options.kind,
        predicts=schema.kind,
    )


@dataclass(frozen=True, eq=False, repr=False)
class ProbeEvaluation:
    probe: Probe
    score: ProbeScore | RegressionScore
    _controls: dict[str, ProbeScore | RegressionScore]

    @cached_property
    def df(self) -> pd.DataFrame:
        """Held-out accuracy, or R² for numbers and distributions, by `arm` and layer."""
        metric, constant = self.score._HEADLINE
        arms = {arm: s.df[s.df["metric"] == metric] for arm, s in self._scores.items()}
        guess = self.score.df[self.score.df["metric"] == constant].assign(metric=metric)
        return stats.stack(
            {**arms, "majority class" if constant == "majority" else "mean": guess}, "arm"
        )

    def plot(self) -> Figure:
        from mwi.viz.charts import curves

        return curves(self.df, x="layer", by="arm", y_title=self.score._HEADLINE[0])

    @property
    def _scores(self) -> dict[str, ProbeScore | RegressionScore]:
        return {"probe": self.score, **self._controls}

    def _wide(self) -> pd.DataFrame:
        return self.df.pivot_table("value", "layer", "arm", sort=False)

    def __repr__(self) -> str:
        return self._wide().round(4).to_string()

    def _repr_html_(self) -> str:
        return self._wide().to_html()


def evaluate_probe(
    model: Hookable,
    games: inputs.Games,
    label: Label,
    *,
    holdout: float = 0.2,
    variant: str | None = None,
    seed: int = 0,
    **options: Any,
) -> ProbeEvaluation:
    """Fit a probe on some games and score it on the others, beside its controls.

    They are the same probe fitted on an untrained model, and on other games' labels, and the best
    constant guess. `options` are those of `train_probe`.
    """
    settings, data = Options(**options, seed=seed), Labelled.of(model, games, label, variant)
    points = sites.resolve(model, settings.site)
    fitted, held_out = (data.only(rows) for rows in inputs.split(len(data.rows), holdout, seed))
    probe = fit(model, fitted, settings)
    score = probe._score(model, points, held_out)
    with untrained(model, seed) as blank:
        controls = {"untrained model": fit(blank, fitted, settings)._score(blank, points, held_out)}
    shuffled = fit(model, fitted.shuffled(seed), settings)
    controls["shuffled labels"] = shuffled._score(model, points, held_out)
    probe = replace(probe, label=label if isinstance(label, str) else None, variant=variant)
    return ProbeEvaluation(probe, score, controls)
