"""Hypothesis tests of a circuit, after Shi et al. (2024)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binom

from mwi import inputs, results
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.circuit import Circuit, numbers_in
from mwi.hooks.circuits.faithfulness import Tester
from mwi.hooks.circuits.random_circuits import Paths, random_circuit
from mwi.hooks.core.metrics import MetricFunction
from mwi.results import Panel, Result

NULLS = {
    "sufficiency": "a random circuit alone is as near to the model",
    "necessity": "removing a random circuit harms as much",
    "equivalence": "it is above the model on 40% to 60% of the pairs",
    "minimality": "each edge matters more than 90% of added ones",
}
_LEVEL, _MARGIN, _MOST_ADDED, _SHARE_BEATEN = 0.05, 0.1, 30, 0.9


@dataclass(frozen=True, eq=False, repr=False)
class CircuitCheck(Result):
    """The tests of one circuit. `check_circuit` returns it.

    Attributes:
        df: A row for each `test`, with its `statistic`, the p-value `p` of its `null` hypothesis,
            and whether the circuit `passes` at 0.05. That is missing where the test had too little
            to go on to come out either way.
        edges: The edges that minimality tried. Each has the mean `change` of the metric when it is
            cut, the share of added edges that it `beats`, and its own `p`.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> check = mwi.check_circuit(model, [(6, 0)], clean, corrupt, metric, samples=3)
        >>> check.df["test"].tolist()
        ['sufficiency', 'necessity', 'equivalence', 'minimality']

    Guide: [tests of a circuit](circuits.md#tests-of-a-circuit).
    """

    df: pd.DataFrame
    edges: pd.DataFrame

    @property
    def caption(self) -> str:
        return (
            "A small p is evidence against the null. A circuit passes sufficiency and necessity by "
            "refuting theirs, and equivalence and minimality as long as theirs stand."
        )

    def _figure(self) -> Panel:
        arm = self.df["passes"].map({True: "passes", False: "fails"}).fillna("undecided")
        table = self.df.assign(value=self.df["p"], low=np.nan, high=np.nan, arm=arm)
        return results.bars("figure", self.caption, table, x="test", by="arm", y="p")


@tool
def check_circuit(
    model: Hookable,
    circuit: Circuit | Iterable[str] | Iterable[tuple[int, int]],
    clean: inputs.Games,
    corrupt: inputs.Games,
    metric: MetricFunction,
    *,
    tests: Sequence[str] = (*NULLS,),
    samples: int = 99,
    replacement: str = "corrupt",
    seed: int = 0,
) -> CircuitCheck:
    """Test a circuit for sufficiency, necessity, equivalence and minimality, each with a p-value.

    Use other pairs than those on which the circuit was found. All four tests together run the model
    about `3 * samples + 60` times.

    Args:
        model: A transformer of a [known family](models.md#what-works-where).
        circuit: A `Circuit`, or a list of edges or of `(layer, head)` pairs.
        clean: Games or prompts on which the model does the thing of interest.
        corrupt: A partner for each, of the same length, on which it does not.
        metric: A function from logits to a number for each game, as for `patch`.
        tests: Which of the four tests to run.
        samples: How many random circuits to compare it with, so that the least p of the first two
            tests is `1 / (samples + 1)`. Minimality tries at most as many of its edges.
        replacement: What a cut edge carries, as for `faithfulness`.
        seed: Of the random circuits and edges.

    Returns:
        A `CircuitCheck`.

    Examples:
        >>> task = mwi.scoreboard_tasks("circuits")["planted"]
        >>> data = task.clean, task.corrupt, task.metric
        >>> found = mwi.patch_edges(task.model, *data).top(20)
        >>> check = mwi.check_circuit(task.model, found, *data, tests=["sufficiency"], samples=19)
        >>> check.df["p"].tolist()
        [0.05]

    Guide: [tests of a circuit](circuits.md#tests-of-a-circuit).
    """
    for test in (tests := [*dict.fromkeys([tests] if isinstance(tests, str) else tests)]) or [""]:
        require_one_of(test, NULLS, "test")
    if not isinstance(samples, int) or not 1 <= samples <= 10_000:
        raise ValueError(f"samples is {samples!r}; it must be a whole number from 1 to 10,000")
    tester = Tester(model, clean, corrupt, metric, replacement)
    if not (kept := sorted(numbers_in(tester.graph, circuit))):
        raise ValueError("the circuit has no edges, so there is nothing to test")
    # A stream of its own for each use, so that no test's result depends on which others are run.
    for_circuits, for_edges = np.random.default_rng(seed).spawn(2)
    circuits, gap = [kept], tester.gap[:, None]
    if {"sufficiency", "necessity"} & {*tests}:
        circuits += [random_circuit(tester.graph, len(kept), for_circuits) for _ in range(samples)]
    rounding = 1e-5 * max(float(abs(gap).mean()), float(tester.full.abs().mean()))
    rows, edges = [], pd.DataFrame(columns=["edge", "change", "beats", "p"])
    for test in tests:
        if test == "equivalence":
            found = _equivalence(tester.gains([kept])[:, 0] - tester.gap, rounding)
        elif test == "minimality":
            edges, found = _minimality(tester, kept, samples, for_edges, rounding)
        else:
            every, alone = {*range(len(tester.graph.edges))}, test == "sufficiency"
            runs = circuits if alone else [sorted(every - {*each}) for each in circuits]
            far = np.sqrt(((tester.gains(runs) - gap) ** 2).mean(0))
            as_good = (far[1:] - far[0]) * (1 if alone else -1) <= rounding
            p = (1 + as_good.sum()) / (1 + samples)
            passes = p <= _LEVEL if 1 / (1 + samples) <= _LEVEL else None
            found = far[0] / np.sqrt((gap**2).mean()), p, passes
        rows.append((test, *found, NULLS[test]))
    table = pd.DataFrame(rows, columns=["test", "statistic", "p", "passes", "null"])
    return CircuitCheck(table.astype({"passes": "boolean"}), edges)


def _equivalence(above: np.ndarray, rounding: float) -> tuple[float, float, bool | None]:
    """A sign test, with the null at the edge of its margin. Ties fall on neither side."""
    if not (n := int((abs(above) > rounding).sum())):
        return 0.5, 1.0, True

    def p_of(count: int) -> float:
        more, chance = max(count, n - count), 0.5 + _MARGIN
        return min(binom.sf(more - 1, n, chance) + binom.cdf(n - more, n, chance), 1.0)

    p = p_of(count := int((above > rounding).sum()))
    return count / n, p, p > _LEVEL if p_of(n) <= _LEVEL else None


def _minimality(
    tester: Tester, kept: list[int], samples: int, rng: np.random.Generator, rounding: float
) -> tuple[pd.DataFrame, tuple[float, float, bool | None]]:
    """An added edge comes with a random path, as alone it would seldom be connected."""
    paths, inflated = Paths(tester.graph), list[list[int]]()
    for _ in range(20 * _MOST_ADDED):
        if len(inflated) < 2 * min(samples, _MOST_ADDED) and (new := {*paths.one(rng)} - {*kept}):
            inflated += [[*kept, *new], [*kept, *rng.permutation(sorted(new))[1:].tolist()]]
    tried = rng.permutation(kept)[:samples].tolist()
    gains = tester.gains([kept, *([x for x in kept if x != edge] for edge in tried), *inflated])
    own, cut, added = np.split(gains, [1, 1 + len(tried)], 1)
    changes, others = abs(cut - own).mean(0), abs(added[:, ::2] - added[:, 1::2]).mean(0)
    beaten, n = (changes[:, None] > others + rounding).sum(1), len(others)
    table = pd.DataFrame({"edge": [tester.graph.edges[edge] for edge in tried], "change": changes})
    table["beats"] = beaten / (n or np.nan)
    table["p"] = np.minimum(len(tried) * binom.cdf(beaten, n, _SHARE_BEATEN), 1)  # Bonferroni
    p, could_fail = table["p"].min(), len(tried) * binom.cdf(0, n, _SHARE_BEATEN) <= _LEVEL
    found = (table["p"] > _LEVEL).mean(), p, p > _LEVEL if could_fail else None
    return table.sort_values("change", ignore_index=True), found
