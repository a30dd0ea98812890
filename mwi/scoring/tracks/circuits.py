"""The circuits track: a method gives each edge a score."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from mwi import inputs, stats
from mwi.hooks.circuits.edge_scores import EdgeScores
from mwi.hooks.circuits.edges import patch_edges
from mwi.hooks.circuits.faithfulness import faithfulness_curve
from mwi.hooks.circuits.graph import Graph
from mwi.hooks.core.metrics import MetricFunction
from mwi.hooks.core.usual_metrics import logit_difference
from mwi.hooks.engine.transformer import transformer_of
from mwi.scoring.tracks.stored import SCORING, Entry, Stored, as_games, for_each
from mwi.worlds.base import as_array

ABOUT = "A method gives a score to each edge of a model's graph."
MEANINGS = {
    "agreement": "the correlation of the scores with each edge's exact effect on held-out pairs",
    "cpr": "the area under the faithfulness of circuits of growing size, ranked by signed score",
    "cmd": "the area between 1 and that curve, ranked by size of score, where lower is better",
    "auroc": "the chance that a planted edge has a larger score, of either sign, than another edge",
}


@dataclass(frozen=True, eq=False)
class CircuitTask:
    name: str
    model: Any
    clean: inputs.Games
    corrupt: inputs.Games
    metric: MetricFunction
    edges: list[str]

    def __repr__(self) -> str:
        return f"<task {self.name}: {len(self.edges):,} edges, {len(self.clean)} pairs>"


def task(stored: Stored, model: Any, split: str) -> CircuitTask:
    data = stored.split(split)
    metric = logit_difference(model, data["right"], data["wrong"])
    pairs = data["clean"], data["corrupt"]
    return CircuitTask(stored.name, model, *pairs, metric, _graph(model).edges)


def from_data(
    model: Any,
    *,
    clean: inputs.Games,
    corrupt: inputs.Games,
    right: Any,
    wrong: Any,
    planted: Iterable[str] = (),
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a user's task, and its data with a row for each pair."""
    data: dict[str, Any] = {"clean": as_games(model, clean), "corrupt": as_games(model, corrupt)}
    for name, answers in {"right": right, "wrong": wrong}.items():
        data[name] = for_each(answers, len(data["clean"]), name)
    logit_difference(model, data["right"], data["wrong"])
    if unknown := {*(planted := [*planted])} - {*_graph(model).edges}:
        raise ValueError(f"planted has {min(unknown, key=str)!r}, which is no edge of the model")
    return {"planted": planted}, data


class Judge:
    def __init__(self, stored: Stored, model: Any) -> None:
        self._task, self._graph = task(stored, model, SCORING), _graph(model)
        self._planted = stored.settings.get("planted")
        exact = stored.split(SCORING).get("exact")  # [pair or group of pairs, edge]
        exact = _patched("exact", self._task).by_game if exact is None else exact
        self._exact = exact.double().numpy()

    def __call__(self, answer: Any) -> pd.DataFrame:
        given, scores = self._task, _scores(answer, self._task.edges)
        ranked = EdgeScores(given.edges, torch.tensor(scores[None]), "exact", 1, 0, self._graph)
        pairs = given.clean, given.corrupt
        areas = faithfulness_curve(given.model, ranked, *pairs, given.metric).areas
        cpr, cmd = areas.query("arm == 'scores'")[["value", "low", "high"]].to_numpy()
        found = {"agreement": stats.bootstrap(partial(_correlation, scores), self._exact)}
        found |= {"cpr": cpr, "cmd": cmd}
        if self._planted:
            is_planted = np.isin(given.edges, self._planted)
            beats = np.sign(abs(scores[is_planted, None]) - abs(scores[~is_planted])).mean(1)
            found["auroc"] = stats.ratio((1 + beats) / 2, np.ones(1))
        return stats.tidy(np.stack([*found.values()], 1), {"metric": [*found]})


def _graph(model: Any) -> Graph:
    return Graph.of(transformer_of(model, "a circuit"))


def _correlation(scores: Float[np.ndarray, " edge"], exact: np.ndarray) -> np.ndarray:
    scores, exact = scores - scores.mean(), exact - exact.mean(1, keepdims=True)
    return exact @ scores / np.linalg.norm(exact, axis=1) / np.linalg.norm(scores)


def _scores(answer: Any, edges: list[str]) -> Float[np.ndarray, " edge"]:
    answer = answer.df if isinstance(answer, EdgeScores) else answer
    if isinstance(answer, pd.DataFrame) and {"edge", "score"} <= {*answer}:
        answer = answer.set_index("edge")["score"]
    if isinstance(answer, pd.Series) and not pd.api.types.is_integer_dtype(answer.index):
        if not answer.index.is_unique:
            raise ValueError("it gave an edge several scores")
        answer = answer.to_dict()
    if isinstance(answer, Mapping):
        if unknown := answer.keys() - {*edges}:
            raise ValueError(f"it scored {min(unknown, key=str)!r}, which is no edge of the model")
        answer = [float(answer.get(edge, 0)) for edge in edges]
    scores = as_array(answer)
    if scores.shape != (len(edges),) or scores.dtype.kind not in "biuf":
        found = f"shape {[*scores.shape]}" if scores.ndim else f"a {type(answer).__name__}"
        raise ValueError(f"it returned {found}, and not a score for each of {len(edges):,} edges")
    if not np.isfinite(scores).all():
        raise ValueError("some of its scores are NaN or infinite")
    if (scores == scores[0]).all():
        raise ValueError("it gave every edge the same score, so they cannot be ranked")
    return scores / float(abs(scores.astype(float)).max())


def _patched(method: str, task: CircuitTask) -> EdgeScores:
    return patch_edges(task.model, task.clean, task.corrupt, task.metric, method=method)


BUILT_IN = {
    "random": Entry(
        lambda task: np.random.default_rng(0).standard_normal(len(task.edges)), "floor"
    ),
    "EAP": Entry(partial(_patched, "eap")),
    "EAP-IG": Entry(partial(_patched, "eap-ig")),
    "exact": Entry(partial(_patched, "exact")),
    "exact, on the scoring pairs": Entry(partial(_patched, "exact"), "ceiling", SCORING),
}
METHODS = {
    "random": "gives each edge a random score",
    "EAP": "is edge attribution patching, which estimates each edge's effect from one gradient",
    "EAP-IG": "is EAP with integrated gradients, averaged along the way from the "
    "corrupt input to the clean one",
    "exact": "patches each edge alone, and measures the change in the metric",
    "exact, on the scoring pairs": "does that on the very pairs that are scored",
}
