"""Do a gene network's properties go with its reward? The paper's tests, and a stricter one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Bool, Float
from scipy.stats import binomtest, false_discovery_control, fisher_exact

from mwi import stats
from mwi.reservoirs import networks
from mwi.results import Panel

Has = Bool[np.ndarray, " network"]

_FEWEST_NETWORKS, _SHUFFLES = 6, 100_000
_PRIMITIVES = {
    "stabilisation": "CartPole Pendulum HumanoidStandup",
    "energy pumping": "Acrobot MountainCar Pendulum",
    "target reaching": "Reacher Acrobot PointMaze MountainCar Pusher HumanoidStandup",
    "periodic motion": "Swimmer Hopper HalfCheetah finger-spin",
    "survival": "CartPole Hopper",
    "many-joint coordination": "Pusher HumanoidStandup HalfCheetah",
    "manipulation": "Pusher finger-spin",
    "rich contact": "Pusher finger-spin Hopper",
}
_HYPOTHESES = {
    ("oscillatory", "periodic motion"): "helps",
    ("circadian", "periodic motion"): "helps",
    ("negative-feedback", "periodic motion"): "helps",
    ("ultrasensitive", "periodic motion"): "hurts",
    ("complex-formation", "manipulation"): "helps",
}


def panels(runs: pd.DataFrame) -> Iterator[Panel]:
    systems = runs[runs["reservoir"].isin(networks.SYSTEMS)]
    every = systems.pivot_table("final", "reservoir", "task", sort=False).dropna(axis=1)
    rewards = every[every.index.isin(networks.GENE_NETWORKS)]
    if len(rewards) < _FEWEST_NETWORKS or rewards.empty:
        return
    tags = pd.Series({name: networks.SYSTEMS[name]["tags"] for name in rewards.index})
    tagged = tags.str.get_dummies(" ").astype(bool)
    # Not to oscillate is to oscillate with the sign changed: one test, not two.
    tagged = tagged.drop(columns="non-oscillatory", errors="ignore")
    properties = {name: has.to_numpy() for name, has in tagged.items() if not has.all()}
    scores = ((rewards - rewards.mean()) / rewards.std()).fillna(0)

    yield Panel(
        "properties",
        "The mean final reward of networks with a property, less that of the others, in deviations "
        "within each task. p is exact over all ways to hand the property to as many networks; q "
        "is Benjamini-Hochberg's. Properties are confounded with width and with the chosen scales.",
        _corrected([_effect(name, has, scores.mean(axis=1)) for name, has in properties.items()]),
    )
    yield Panel(
        "sign test",
        "The paper's: the share of tasks in which the median reward is higher with the property, "
        "with a Wilson interval. It counts tasks as independent, though one set of networks plays.",
        _corrected([_signs(name, has, rewards) for name, has in properties.items()]),
    )
    cells = [
        _contingency(name, task, has, rewards[task])
        for name, has in properties.items()
        for task in rewards
    ]
    yield Panel(
        "contingency",
        "The log odds that a network with the property is in a task's better half; Fisher's test.",
        _corrected(cells),
        "signed_heatmap",
        {"x": "task", "y": "property", "centre": 0, "title": "log odds"},
    )
    yield from _primitives(properties, every.rank(ascending=False).loc[rewards.index])


def permutation_test(has: Has, values: Float[np.ndarray, " network"], sign: int = 0) -> float:
    """Exact, of the difference in means: two-sided, or for a difference of the given sign."""
    found = scipy.stats.permutation_test(
        (values[has] - values.mean(), values[~has] - values.mean()),
        lambda own, _, axis: sign * own.sum(axis) if sign else abs(own.sum(axis)),
        n_resamples=np.inf,
        alternative="greater",
    )
    return float(found.pvalue)


def _corrected(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table = table.assign(**{end: np.nan for end in ("low", "high") if end not in table})
    return table.assign(q=false_discovery_control(table["p"]))


def _effect(name: str, has: Has, scores: pd.Series) -> dict[str, Any]:
    rng, groups = np.random.default_rng(0), (scores[has], scores[~has])
    with_it, without = (rng.choice(group, (2000, len(group))).mean(1) for group in groups)
    low, high = stats.interval(value := groups[0].mean() - groups[1].mean(), with_it - without)
    difference = {"value": value, "low": low, "high": high}
    p = permutation_test(has, scores.to_numpy())
    return {"property": name, "networks": has.sum(), **difference, "p": p}


def _signs(name: str, has: Has, rewards: pd.DataFrame) -> dict[str, Any]:
    leads = rewards[has].median() - rewards[~has].median()
    wins, tasks = int((leads > 0).sum()), int((leads != 0).sum())
    found = {
        "property": name,
        "tasks": tasks,
        "value": np.nan,
        "low": np.nan,
        "high": np.nan,
        "p": 1,
    }
    if tasks:
        test = binomtest(wins, tasks)
        found |= {"value": wins / tasks, **test.proportion_ci(method="wilson")._asdict()}
        found["p"] = test.pvalue
    return found


def _contingency(name: str, task: str, has: Has, rewards: pd.Series) -> dict[str, Any]:
    better = (rewards > rewards.median()).to_numpy()
    counts = np.array([[np.sum(a & b) for b in (better, ~better)] for a in (has, ~has)])
    odds, error = np.log(counts + 0.5).ravel() @ [1, -1, -1, 1], np.sqrt(np.sum(1 / (counts + 0.5)))
    ends = {"low": odds - 1.96 * error, "high": odds + 1.96 * error}
    return {"property": name, "task": task, "value": odds, **ends, "p": fisher_exact(counts).pvalue}


def _primitives(properties: dict[str, Has], ranks: pd.DataFrame) -> Iterator[Panel]:
    played = {
        primitive: [task for task in ranks if any(word in task for word in words.split())]
        for primitive, words in _PRIMITIVES.items()
    }
    means = {name: ranks[tasks].mean(axis=1).to_numpy() for name, tasks in played.items() if tasks}
    if not means:
        return

    def row(name: str, primitive: str, sign: int = 0) -> dict[str, Any]:
        has, rank = properties[name], means[primitive]
        biserial = np.sign(rank[~has][:, None] - rank[has]).mean()
        p = permutation_test(has, -rank, sign)
        return {"property": name, "primitive": primitive, "value": biserial, "p": p}

    tags, values = np.array([*properties.values()]), np.transpose([*means.values()])
    contrast = tags / tags.sum(1, keepdims=True) - ~tags / (~tags).sum(1, keepdims=True)
    omnibus = scipy.stats.permutation_test(
        (np.arange(len(values)),),
        lambda order, axis: np.square(contrast @ values[order.astype(int)]).sum((-2, -1)),
        permutation_type="pairings",
        n_resamples=_SHUFFLES,
        alternative="greater",
        random_state=0,
    ).pvalue
    yield Panel(
        "primitives",
        "The rank-biserial r of a property with the mean rank on a kind of task, positive "
        f"where it helps. For all cells at once, against shuffled tags, p is {omnibus:.3f}.",
        _corrected([row(name, primitive) for name in properties for primitive in means]),
        "signed_heatmap",
        {"x": "primitive", "y": "property", "centre": 0, "title": "r"},
    )
    hypotheses = [
        {"expected": expected, **row(name, primitive, 1 if expected == "helps" else -1)}
        for (name, primitive), expected in _HYPOTHESES.items()
        if name in properties and primitive in means
    ]
    if hypotheses:
        yield Panel("hypotheses", "The paper's one-sided hypotheses.", _corrected(hypotheses))
