"""How well each reservoir plays, beside its controls (after Agarwal and others, 2021)."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from mwi import stats
from mwi.reservoirs import networks
from mwi.results import Panel, curves
from mwi.studies.agents.records import Record

Curve = Float[np.ndarray, "rollout 3"]

_BINS, _RESAMPLES = 10, 2000
_FEW = 4


def table(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run. `scaled` is 0 for a random policy, and 1 for the task's best run."""
    runs = pd.DataFrame([vars(record) for record in records]).drop(columns="arrays")
    runs["final"] = [final_reward(record.arrays["curve"]) for record in records]
    gain = runs["score"] - runs["random_score"]
    runs["scaled"] = gain / gain.abs().groupby(runs["task"]).transform("max").replace(0, 1)
    return runs


def final_reward(curve: Curve) -> float:
    return float(pd.Series(binned(curve)[-2:]).mean())


def binned(curve: Curve) -> Float[np.ndarray, " bin"]:
    """The mean training return in equal spans of steps. A span that ends no episode repeats."""
    steps, episodes, means = curve.T
    bins = (np.ceil(steps / steps[-1] * _BINS) - 1).astype(int)
    totals, counts = (
        np.bincount(bins, w, _BINS) for w in (np.nan_to_num(means) * episodes, episodes)
    )
    return pd.Series(totals / np.where(counts, counts, np.nan)).ffill().to_numpy()


def iqm(strata: Sequence[np.ndarray], seed: int = 0) -> Float[np.ndarray, "draw *cell"]:
    """The interquartile mean of all the runs, then of draws that resample each stratum."""
    rng = np.random.default_rng(seed)
    draws = [_resampled(runs, rng) for runs in strata]
    ordered = np.sort(np.concatenate(draws, 1), 1)
    quarter = ordered.shape[1] // 4
    return ordered[:, quarter : ordered.shape[1] - quarter].mean(1)


def summary(draws: Float[np.ndarray, " draw"], *, known: bool = True) -> dict[str, float]:
    """One run for each stratum leaves the interval unknown."""
    low, high = stats.interval(draws[0], draws[1:]) if known else (np.nan, np.nan)
    return {"value": draws[0], "low": low, "high": high}


def panels(records: Sequence[Record], runs: pd.DataFrame) -> Iterator[Panel]:
    several = runs["seed"].nunique() > 1
    draws = {
        name: iqm([part.to_numpy() for _, part in rows.groupby("task")["scaled"]], seed)
        for seed, (name, rows) in enumerate(runs.groupby("reservoir", sort=False))
    }
    overall = [{"reservoir": name, **summary(draws[name], known=several)} for name in draws]
    yield Panel(
        "overall",
        "The interquartile mean over tasks and seeds of the held-out return, scaled so that a "
        "random policy has 0 and the task's best run 1. Seeds are resampled within each task.",
        pd.DataFrame(overall).sort_values("value", ascending=False, ignore_index=True),
    )

    if pairs := with_controls(runs):
        rows = [
            {
                "system": name,
                "control": kind,
                **summary(draws[name] - draws[control], known=several),
            }
            for name, kind, control in pairs
        ]
        yield Panel(
            "controls",
            "That score for a system, less the same for a control of its width. With few seeds the "
            "intervals are too narrow, and they are not corrected for their number.",
            _judged(pd.DataFrame(rows)),
        )
    if genes := [pair for pair in pairs if pair[0] in networks.GENE_NETWORKS]:
        yield Panel(
            "biology",
            "A gene network's held-out return less that of its control, averaged over the "
            "networks. Networks and seeds are both resampled. Networks of one width share their "
            "identity and random controls.",
            biology(runs, genes, "score"),
        )

    cells = [
        {
            "task": task,
            "reservoir": name,
            "steps": rows["steps"].iloc[0],
            **summary(iqm([rows["score"].to_numpy()]), known=several),
            "training": rows["final"].mean(),
            "random": rows["random_score"].iloc[0],
        }
        for (task, name), rows in runs.groupby(["task", "reservoir"], sort=False)
    ]
    yield Panel(
        "returns",
        "The interquartile mean over seeds of the deterministic policy's held-out return. training "
        "is the paper's final reward: that of the sampling policy in the last fifth of the run.",
        pd.DataFrame(cells),
    )
    for task, rows in runs.groupby("task", sort=False):
        yield from _curves(task, [records[index] for index in rows.index])


def _judged(differences: pd.DataFrame) -> pd.DataFrame:
    sides = [differences["low"] > 0, differences["high"] < 0]
    verdicts = np.select(sides, ["system better", "control better"], "no clear difference")
    return differences.assign(verdict=verdicts)


def biology(runs: pd.DataFrame, pairs: Sequence[tuple[str, str, str]], score: str) -> pd.DataFrame:
    """Networks are resampled, and so are each reservoir's seeds, a shared control's only once."""
    rng, rows = np.random.default_rng(0), []
    for task, own in runs.groupby("task", sort=False):
        means = {
            name: _resampled(seeds.to_numpy(), rng).mean(1)
            for name, seeds in own.groupby("reservoir")[score]
        }
        for kind in dict.fromkeys(kind for _, kind, _ in pairs):
            leads = np.stack([means[a] - means[b] for a, k, b in pairs if k == kind], 1)
            draws = np.take_along_axis(leads, _resampled(np.arange(leads.shape[1]), rng), 1).mean(1)
            known = len(own) > len(means) or leads.shape[1] > 1
            rows.append({"control": kind, "task": task, **summary(draws, known=known)})
    return _judged(
        pd.DataFrame(rows).sort_values(
            "control", kind="stable", key=_as_they_come, ignore_index=True
        )
    )


def _as_they_come(column: pd.Series) -> pd.Series:
    return pd.Series(pd.factorize(column)[0], column.index)


def _resampled(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The values themselves, and then each draw from them."""
    return np.concatenate([[values], rng.choice(values, (_RESAMPLES, len(values)))])


def with_controls(runs: pd.DataFrame) -> list[tuple[str, str, str]]:
    """Each system, with the kind and the name of each control of its width that was run."""
    systems, present = (
        runs[runs["species"].map(bool)].drop_duplicates("reservoir"),
        {*runs["reservoir"]},
    )
    return [
        (name, kind, control)
        for name, width in zip(systems["reservoir"], systems["width"], strict=True)
        for kind, control in networks.controls(name, width).items()
        if control in present
    ]


def _group(name: str) -> str:
    if name in networks.GENE_NETWORKS:
        return "gene networks"
    kind, dash, _ = name.partition("-")
    return f"{kind} controls" if dash and kind in ("identity", "clamp", "random") else name


def _curves(task: str, records: Sequence[Record]) -> Iterator[Panel]:
    def learning(names: Sequence[str]) -> pd.DataFrame:
        tables, steps = {}, records[0].steps * np.arange(1, _BINS + 1) // _BINS
        for name in dict.fromkeys(names):
            runs = np.array(
                [
                    binned(r.arrays["curve"])
                    for r, own in zip(records, names, strict=True)
                    if own == name
                ]
            )
            draws = iqm([runs])
            with warnings.catch_warnings(action="ignore"):  # a span with no episode has no interval
                ends = stats.interval(draws[0], draws[1:]) * (1 if len(runs) > 1 else np.nan)
            tables[name] = stats.tidy(np.vstack([draws[0], ends]), {"steps": steps.tolist()})
        return stats.stack(tables, "reservoir")

    names = [record.reservoir for record in records]
    about = "The interquartile mean over runs of the training return, in ten spans of steps."
    many = len(set(names)) > _FEW
    grouped = learning([_group(name) for name in names] if many else names)
    yield curves(f"learning {task}", about, grouped, x="steps", by="reservoir", y="return")
    if many:
        axes = {
            "x": "steps",
            "y": "reservoir",
            "title": "return",
            "centre": records[0].random_score,
        }
        about = "The same for each reservoir. White is a random policy's return."
        yield Panel(f"learning by reservoir {task}", about, learning(names), "signed_heatmap", axes)
