"""How much of a behaviour a circuit reproduces alone, as MIB (Mueller et al., 2025) measures it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.circuit import Circuit, numbers_in
from mwi.hooks.circuits.edge_ablation import Cutter
from mwi.hooks.circuits.edge_scores import EdgeScores
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.circuits.random_circuits import random_circuit
from mwi.hooks.core.metrics import Metric, MetricFunction, Values, count_aloud
from mwi.results import Panel, Result

SIZES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_MEANING = "Faithfulness is 1 for the whole model's metric and 0 for that with no edges"


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Result):
    """The share of a behaviour that a circuit reproduces. `faithfulness` returns it.

    Attributes:
        df: The faithfulness of the circuit, and the mean of random circuits of its size, with
            intervals. The second covers the draw of those circuits too.
        full: The metric of the whole model.
        empty: The metric with every edge cut.
        replacement: What the cut edges carried.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> mwi.faithfulness(model, [], clean, corrupt, metric).value
        0.0

    Guide: [faithfulness](circuits.md#faithfulness).
    """

    df: pd.DataFrame
    full: float
    empty: float
    replacement: str

    @property
    def value(self) -> float:
        """`(circuit - empty) / (full - empty)`, each a mean over games. It can pass 1."""
        return float(self.df["value"].iloc[0])

    @property
    def caption(self) -> str:
        return (
            f"{_MEANING}: here {self.full:.4g} and {self.empty:.4g}. Each edge outside the circuit "
            f"carries its {self.replacement} value.{_unbounded(self.df)}"
        )

    def _figure(self) -> Panel:
        return results.bars(
            "figure",
            self.caption,
            self.df.astype({"edges": str}),
            x="edges",
            by="arm",
            y="faithfulness",
        )


@dataclass(frozen=True, eq=False, repr=False)
class FaithfulnessCurve(Result):
    """Faithfulness by the size of the circuit. `faithfulness_curve` returns it.

    Attributes:
        df: The faithfulness at each `size`, a share of all edges, for edges ranked by signed score,
            by size of score, and at random.
        areas: MIB's two summaries with their intervals, beside those of the random edges.
        replacement: What the cut edges carried.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> edges = mwi.patch_edges(model, clean, corrupt, metric)
        >>> mwi.faithfulness_curve(model, edges, clean, corrupt, metric, sizes=[0.1, 1]).cpr > 0.8
        True

    Guide: [faithfulness](circuits.md#faithfulness).
    """

    df: pd.DataFrame
    areas: pd.DataFrame
    replacement: str

    @property
    def cpr(self) -> float:
        """The circuit performance ratio: the area under the signed curve. Higher is better."""
        return float(self.areas["value"].iloc[0])

    @property
    def cmd(self) -> float:
        """The circuit-model distance: the area between 1 and the curve by size. Lower is better."""
        return float(self.areas["value"].iloc[2])

    @property
    def caption(self) -> str:
        return (
            f"{_MEANING}, and size is the share of edges that are kept. The others carry their "
            f"{self.replacement} value. CPR is {self.cpr:.3g} and CMD is {self.cmd:.3g}."
            f"{_unbounded(self.df)}"
        )

    def _figure(self) -> Panel:
        shown = self.df.assign(**{"share of edges": self.df["size"].map(lambda x: f"{100 * x:g}%")})
        axes = {"x": "share of edges", "by": "arm", "y_title": "faithfulness"}
        return Panel("figure", self.caption, shown, "curves", axes)

    def _summary(self) -> pd.DataFrame:
        return self.df.pivot_table("value", "size", "arm", sort=False)


@tool
def faithfulness(
    model: Hookable,
    circuit: Circuit | Iterable[str] | Iterable[tuple[int, int]],
    clean: inputs.Games,
    corrupt: inputs.Games,
    metric: MetricFunction,
    *,
    replacement: str = "corrupt",
    controls: int = 5,
    seed: int = 0,
) -> Faithfulness:
    """Test a circuit: run it alone, and measure what share of the model's behaviour is left.

    The model runs on `clean` with every edge outside the circuit cut. Use other pairs than those on
    which the circuit was found.

    Args:
        model: A transformer of a [known family](models.md#what-works-where).
        circuit: A `Circuit`, or a list of edges or of `(layer, head)` pairs, as `mwi.circuit`
            takes.
        clean: Games or prompts on which the model does the thing of interest.
        corrupt: A partner for each, of the same length, on which it does not.
        metric: A function from logits to a number for each game, as for `patch`.
        replacement: What a cut edge carries: its writer's output on the `"corrupt"` partner, that
            output's `"mean"` over all of `corrupt` at the same position, or `"zero"`.
        controls: How many random circuits of the same size to run beside it. Each is a union of
            random paths from the input to the logits.
        seed: Of those circuits.

    Returns:
        A `Faithfulness`, whose `value` is 1 for all the edges and 0 for none.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> circuit = mwi.patch_edges(model, clean, corrupt, metric).top(600)
        >>> mwi.faithfulness(model, circuit, clean, corrupt, metric).value > 0.5
        True

    Guide: [faithfulness](circuits.md#faithfulness).
    """
    tester = Tester(model, clean, corrupt, metric, replacement)
    kept = numbers_in(tester.graph, circuit)
    if not isinstance(controls, int) or not 1 <= controls <= 1000:
        raise ValueError(f"controls is {controls!r}; it must be a whole number from 1 to 1,000")
    rng = np.random.default_rng(seed)
    others = [random_circuit(tester.graph, len(kept), rng) for _ in range(controls)]

    def shares(gained: np.ndarray, gap: np.ndarray) -> np.ndarray:
        random = gained[:, 1:]
        if len(gained) > 1:  # these are resamples of the games, and take one of the circuits too
            random = np.take_along_axis(random, rng.integers(controls, size=random.shape), 1)
        return np.stack([gained[:, 0], random.mean(1)], 1) / gap[:, None]

    cells = stats.bootstrap(shares, tester.gains([kept, *others]), tester.gap)
    table = tester.bounded(
        stats.tidy(cells, {"arm": ["circuit", "random circuits"], "edges": [len(kept)]})
    )
    return Faithfulness(table, float(tester.full.mean()), float(tester.empty.mean()), replacement)


@tool
def faithfulness_curve(
    model: Hookable,
    edges: EdgeScores,
    clean: inputs.Games,
    corrupt: inputs.Games,
    metric: MetricFunction,
    *,
    sizes: Sequence[float] = SIZES,
    replacement: str = "corrupt",
    greedy: bool = False,
    seed: int = 0,
) -> FaithfulnessCurve:
    """Measure `faithfulness` for circuits of growing size, beside random edges.

    Args:
        model: A transformer of a [known family](models.md#what-works-where).
        edges: What `patch_edges` returned for all the edges, on other pairs.
        clean: Games or prompts on which the model does the thing of interest.
        corrupt: A partner for each, of the same length, on which it does not.
        metric: A function from logits to a number for each game, as for `patch`.
        sizes: Rising shares of all the edges. CPR and CMD are areas over these, and can be compared
            with MIB's only for the default.
        replacement: What a cut edge carries, as for `faithfulness`.
        greedy: Grow each circuit from the logits, as `EdgeScores.top` can.
        seed: Of the random edges.

    Returns:
        A `FaithfulnessCurve`.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> edges = mwi.patch_edges(model, clean, corrupt, metric)
        >>> curve = mwi.faithfulness_curve(model, edges, clean, corrupt, metric, sizes=[0, 1])
        >>> curve.df["value"].round(3).tolist()
        [0.0, 1.0, 0.0, 1.0, 0.0, 1.0]

    Guide: [faithfulness](circuits.md#faithfulness).
    """
    shares = np.asarray(sizes, dtype=float)
    if (
        shares.ndim != 1
        or len(shares) < 2
        or not (np.diff(shares) > 0).all()
        or shares[0] < 0
        or shares[-1] > 1
    ):
        raise ValueError(f"sizes is {sizes!r}; give two or more rising shares from 0 to 1")
    tester = Tester(model, clean, corrupt, metric, replacement)
    if len(edges.edges) != (n_edges := len(tester.graph.edges)):
        raise ValueError(
            f"a curve needs scores for all {n_edges:,} edges, not {len(edges.edges):,}"
        )
    counts = (shares * n_edges + 1e-6).astype(int).tolist()
    rankings = {
        name: numbers_in(tester.graph, edges.top(counts[-1], signed=signed, greedy=greedy))
        for name, signed in [("signed score", True), ("size of score", False)]
    } | {"random edges": np.random.default_rng(seed).permutation(n_edges).tolist()}
    gains = tester.gains([order[:n] for order in rankings.values() for n in counts])

    def areas(gained: np.ndarray, gap: np.ndarray) -> np.ndarray:
        curves = (gained / gap[:, None]).reshape(len(gap), 3, -1)
        return np.trapezoid(np.hstack([curves[:, ::2], abs(1 - curves[:, 1:])]), shares)

    table = stats.table(gains, tester.gap[:, None], {"arm": [*rankings], "size": shares.tolist()})
    table.insert(2, "edges", counts * len(rankings))
    axes = {"measure": ["CPR", "CMD"], "arm": ["scores", "random edges"]}
    summaries = stats.tidy(stats.bootstrap(areas, gains, tester.gap), axes)
    return FaithfulnessCurve(tester.bounded(table), tester.bounded(summaries), replacement)


def _unbounded(table: pd.DataFrame) -> str:
    noise = " Those two differ by no more than noise, so the share could be anything."
    return noise if np.isinf(table["high"]).any() else ""


class Tester:
    def __init__(
        self,
        model: Hookable,
        clean: inputs.Games,
        corrupt: inputs.Games,
        metric: MetricFunction,
        replacement: str,
    ) -> None:
        pairs = Pairs.of(model, clean, corrupt)
        self._cutter = Cutter(model, pairs.donors, replacement)
        self._metric = Metric(model, pairs.text, metric)
        self.graph = self._cutter.graph
        self.full = self._metric.baseline(map(self._metric.output, self._metric.batches))
        self.empty = self._run([])
        self.gap = (self.full - self.empty).numpy()
        if not abs(self.gap.mean()) > 1e-5 * max(float(self.full.abs().mean()), 1e-3):
            raise ValueError(
                f"the metric is {self.full.mean():.4g} with all edges and {self.empty.mean():.4g} "
                "with none, so there is no behaviour to reproduce"
            )

    def gains(self, circuits: list[list[int]]) -> np.ndarray:
        """`[#game, circuit]`: the metric of each circuit alone, less that with no edges."""
        known, values = {0: self.empty, len(self.graph.edges): self.full}, []
        with inputs.progress("running circuits", len(circuits), "circuit") as bar:
            for kept in circuits:
                values.append(known[len(kept)] if len(kept) in known else self._run(kept))
                bar.update()
        count_aloud(found := torch.stack(values, 1))
        return (found - self.empty[:, None]).numpy()

    def bounded(self, table: pd.DataFrame) -> pd.DataFrame:
        """A share of a gap that may be 0 may be anything, however its resamples fall (Fieller)."""
        if not stats.differ(self.full.numpy(), self.empty.numpy()):
            table.loc[table["low"] < table["high"], ["low", "high"]] = -np.inf, np.inf
        return table

    def _run(self, kept: list[int]) -> Values:
        with self._cutter.cutting(self.graph.matrix(kept, others=True)):
            return self._metric.measure()
