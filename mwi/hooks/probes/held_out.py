"""A probe tested on held-out games, beside its controls."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from mwi import inputs, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.labels import Label, Labelled
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.probe_score import ProbeScore, by_layer
from mwi.hooks.probes.regression_score import RegressionScore
from mwi.hooks.probes.training import Options, fit
from mwi.inputs import splits
from mwi.inputs.positions import Positions
from mwi.results import Panel, Result


@dataclass(frozen=True, eq=False, repr=False)
class ProbeEvaluation(Result):
    """A probe's held-out score in each layer, beside its controls'. `evaluate_probe` returns it.

    Attributes:
        probe: The `Probe`, fitted on the games that were not held out.
        score: Its `ProbeScore` or `RegressionScore` on the held-out games.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(10)
        >>> mwi.evaluate_probe(model, games, "board").df["arm"].unique().tolist()
        ['probe', 'untrained model', 'shuffled labels', 'majority class']

    Guide: [controls](probes.md#controls).
    """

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

    def by_class(self) -> pd.DataFrame:
        """Return each class's F1 and balanced accuracy, for the probe and for its controls."""
        if not isinstance(self.score, ProbeScore):
            raise ValueError(f"{self.probe} does not read classes")
        scores = {arm: s for arm, s in self._scores.items() if isinstance(s, ProbeScore)}
        return stats.stack({arm: score.by_class() for arm, score in scores.items()}, "arm")

    @property
    def caption(self) -> str:
        measure = "accuracy" if isinstance(self.score, ProbeScore) else "R² (variance explained)"
        return (
            f"The probe's {measure} on held-out games in each layer. Its controls are the same "
            "probe on an untrained model, a probe fitted to other games' labels, and the best "
            "constant guess. Only the margin over them is the model's doing."
        )

    @property
    def _scores(self) -> dict[str, ProbeScore | RegressionScore]:
        return {"probe": self.score, **self._controls}

    def _figure(self) -> Panel:
        y = self.score._HEADLINE[0]
        return by_layer(self.caption, self.df, by="arm", y=y)

    def _summary(self) -> pd.DataFrame:
        return self.df.pivot_table("value", [*self.probe._axes], "arm", sort=False)


@tool
def evaluate_probe(
    model: Hookable,
    games: inputs.Games,
    label: Label,
    *,
    holdout: float = 0.2,
    groups: ArrayLike | None = None,
    variant: str | None = None,
    pos: Positions = None,
    seed: int = 0,
    **options: Any,
) -> ProbeEvaluation:
    """Fit a probe on some games and score it on the others, beside three controls.

    The controls are the same probe fitted on an `untrained` model, the same probe fitted to other
    games' labels, and the best constant guess. No game is on both sides of the split.

    Args:
        model: Any model that mwi's tools take.
        games: Games or prompts, in any form that `prompts` takes. They are split in two.
        label: What to read, in any form that `train_probe` takes.
        holdout: The share of the games to score on.
        groups: A name or a number for each game. Games that share one stay on one side of the
            split, as copies of a game always do.
        variant: In a mixture, label every game by this variant's rules, for as long as they fit.
        pos: The [positions](hooks.md#positions) to read, as for `train_probe`.
        seed: Of the split, the controls and gradient descent.
        **options: The other options of `train_probe`, such as `site` and `kind`.

    Returns:
        A `ProbeEvaluation`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(40)
        >>> best = mwi.evaluate_probe(model, games, "board").df.groupby("arm")["value"].max()
        >>> bool(best["probe"] > best["untrained model"] + 0.2)
        True

    Guide: [controls](probes.md#controls).
    """
    settings, data = Options(**options, seed=seed), Labelled.of(model, games, label, variant, pos)
    points = sites.resolve(model, settings.site)
    fitted, held_out = data.split(holdout, seed, groups)
    splits.require_held_out(held_out.rows)
    probe = fit(model, fitted, settings)
    score = probe._score(model, points, held_out)
    with as_untrained(model, seed) as blank:
        controls = {"untrained model": fit(blank, fitted, settings)._score(blank, points, held_out)}
    shuffled = fit(model, fitted.shuffled(seed), settings)
    controls["shuffled labels"] = shuffled._score(model, points, held_out)
    probe = replace(probe, label=label if isinstance(label, str) else None, variant=variant)
    return ProbeEvaluation(probe, score, controls)
