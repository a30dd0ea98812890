"""The explanations track: a method ranks the units behind one prediction."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access import sites
from mwi.hooks.circuits.patching import ablate
from mwi.hooks.core.activations import activations
from mwi.hooks.core.units import units_by_layer
from mwi.hooks.core.usual_metrics import tokens_of
from mwi.hooks.explanations.tracing import trace
from mwi.hooks.features.autoencoders import train_sae
from mwi.scoring.tracks.stored import SCORING, Entry, Stored, as_games, for_each

TOP = 10
ABOUT = (
    "A method ranks the units behind one predicted move, and its top "
    f"{TOP} at the last token are zeroed."
)
MEANINGS = {
    "specific": "the share of the move's lead that is lost, less that lost in the other game",
    "removed": "the share of the move's lead over illegal moves that is lost",
    "spared": "the share that it keeps in another game, where another line makes it legal",
}
METHODS = {
    "random": "ranks the active neurons at random",
    "gradient": "ranks neurons by their activation times the plain gradient of the lead",
    "trace": "ranks neurons by that product with patterns, scales and gains held",
    "trace, transcoders": "does that for transcoders' latents, in the later half of the layers",
    "exact ablation": "zeroes each neuron alone, and ranks them by how much of the lead is lost",
}
Explain = Callable[[Any, int, list[int]], Any]


@dataclass(frozen=True, eq=False)
class ExplanationTask:
    name: str
    model: Any
    games: inputs.Games
    tokens: Tensor
    against: Tensor

    def __repr__(self) -> str:
        return f"<task {self.name}: {len(self.games):,} predictions>"


def task(stored: Stored, model: Any, split: str) -> ExplanationTask:
    data = stored.split(split)
    parts = (torch.as_tensor(data[name]) for name in ("token", "against"))
    return ExplanationTask(stored.name, model, data["games"], *parts)


def from_data(
    model: Any, *, games: inputs.Games, others: inputs.Games, token: Any, against: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a user's task, and its data with a row for each prediction."""
    data: dict[str, Any] = {"games": as_games(model, games), "others": as_games(model, others)}
    data["token"] = for_each(tokens_of(model, token), n := len(data["games"]), "token")
    data["against"] = sets = for_each(np.atleast_2d(against), n, "against")
    if sets.dtype != bool or sets.shape[1:] != (inputs.n_logits(model),):
        raise ValueError("against is a boolean mask [game, vocab] of the tokens to compare with")
    if (bad := sets[np.arange(n), data["token"]] | ~sets.any(1)).any():
        raise ValueError(f"against is empty in game {bad.argmax()}, or holds the token itself")
    return {}, data


class Judge:
    def __init__(self, stored: Stored, model: Any) -> None:
        self._task, self._others = task(stored, model, SCORING), stored.split(SCORING)["others"]

    def asked(self, explain: Explain) -> list[Any]:
        """A method returns a function, whose answers are part of its cost."""
        if not callable(explain):
            raise TypeError("it must return a function of a game, a token and those it is against")
        return [explain(*case) for case in self._cases()]

    def __call__(self, answers: list[Any]) -> pd.DataFrame:
        lost = []
        for row, (answer, case) in enumerate(zip(answers, self._cases(), strict=True)):
            ranked, dictionaries = answer if isinstance(answer, tuple) else (answer, None)
            game, metric = case[0], _lead(*case[1:])
            options: Any = {"kind": "zero", "pos": -1, "together": True, "dictionary": dictionaries}
            chosen = _top(getattr(ranked, "df", ranked), int(game.mask.sum()) - 1)
            for each in (game, self._others[row]):
                found = ablate(self._task.model, each, metric, neurons=chosen, **options)
                lost.append(np.clip(1 - found.values.item() / found.before, 0, 1))
        own, other = np.reshape(lost, (-1, 2)).T
        return stats.plain_means(
            np.stack([own - other, own, 1 - other], 1), {"metric": [*MEANINGS]}
        )

    def _cases(self) -> Iterator[tuple[Any, int, list[int]]]:
        given: Any = self._task
        for row, (token, against) in enumerate(zip(given.tokens, given.against, strict=True)):
            yield given.games[row], int(token), against.nonzero()[:, 0].tolist()


def _top(table: Any, last: int) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame) or not {"layer", "unit", "score"} <= {*table}:
        raise ValueError("its function must return a table with the columns layer, unit and score")
    table = table[table["pos"].isin([last, -1])] if "pos" in table else table
    if table.empty or not np.isfinite(table["score"]).all():
        raise ValueError("it scored no unit at the last token, or a score is NaN or infinite")
    return table.nlargest(TOP, "score")[["layer", "unit"]]


def _lead(token: int, against: list[int]) -> Callable[[Tensor], Tensor]:
    return lambda logits: logits[:, -1][:, token] - logits[:, -1][:, against].mean(1)


def _active(model: Any, game: Any) -> pd.DataFrame:
    acts = activations(model, game, site="mlp_post")[:, 0, -1].cpu()
    return pd.DataFrame(acts.nonzero().numpy(), columns=["layer", "unit"])


def _at_random(task: ExplanationTask) -> Explain:
    rng = np.random.default_rng(0)
    return lambda game, *_: _active(task.model, game).assign(score=lambda x: rng.random(len(x)))


def _by_ablation(method: str, task: ExplanationTask) -> Explain:
    def explain(game: Any, token: int, against: list[int]) -> pd.DataFrame:
        units, metric = _active(task.model, game), _lead(token, against)
        found = ablate(task.model, game, metric, kind="zero", neurons=units, pos=-1, method=method)
        return units.assign(score=found.before - found.values.numpy())

    return explain


def _by_trace(task: ExplanationTask, dictionaries: Any = None) -> Explain:
    def explain(game: Any, token: int, against: list[int]) -> Any:
        options = {"against": against, "dictionaries": dictionaries, "measure": 0}
        return trace(task.model, game, token=token, **options), dictionaries

    return explain


def _by_transcoders(task: ExplanationTask) -> Explain:
    layers = [*units_by_layer(task.model, None)]
    width = sites.width(task.model, sites.locate(task.model, "resid_pre", 0)) or 256
    options: Any = {"transcoder": True, "units": 4 * width, "k": min(32, width), "samples": 200_000}
    later = layers[len(layers) // 2 :]
    return _by_trace(
        task, {i: train_sae(task.model, task.games, layer=i, **options) for i in later}
    )


BUILT_IN = {
    "random": Entry(_at_random, "floor"),
    "gradient": Entry(partial(_by_ablation, "attribution")),
    "trace": Entry(_by_trace),
    "trace, transcoders": Entry(_by_transcoders),
    "exact ablation": Entry(partial(_by_ablation, "exact"), "ceiling"),
}
