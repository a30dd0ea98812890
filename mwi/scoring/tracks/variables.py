"""The variables track: a method gives the subspace that carries a variable of the world."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Num
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access import sites
from mwi.hooks.probes.training import fit_probe
from mwi.hooks.steering.interchange import Basis, Interchange, agrees, at_one_token, logits_of
from mwi.hooks.steering.subspaces import Subspace, find_subspace, random_basis
from mwi.inputs import prompts
from mwi.scoring.tracks.stored import SCORING, Entry, Stored, as_games, for_each
from mwi.worlds.base import Episodes, as_array

ABOUT = "A method gives a subspace, which is then swapped from one game into another."
MEANINGS = {
    "accuracy": "how often the model then predicts what the world would, where that changes",
    "harm": "the accuracy that is lost on pairs that agree on the variable, where lower is better",
    "kl": "the KL divergence from the world's prediction where it changes, in nats",
}


@dataclass(frozen=True, eq=False)
class VariableTask:
    name: str
    model: Any
    base: inputs.Games
    source: inputs.Games
    target: Float[Tensor, "pair vocab"]
    value: Num[Tensor, "pair *entry"]
    layer: int
    site: str
    k: int

    def __repr__(self) -> str:
        place = f"{self.site} of layer {self.layer}"
        return f"<task {self.name}: {self.k} directions at {place}, {len(self.base):,} pairs>"


def task(stored: Stored, model: Any, split: str) -> VariableTask:
    data, settings = stored.split(split), stored.settings
    base, source = data["base"], data["source"]
    target = data["target"].float() / data["target"].float().sum(1, keepdim=True)
    place = {key: settings[key] for key in ("layer", "site", "k")}
    return VariableTask(stored.name, model, base, source, target, data["value"], **place)


def from_data(
    model: Any,
    *,
    base: inputs.Games,
    source: inputs.Games,
    target: Any,
    value: Any,
    layer: int,
    k: int = 1,
    site: str = "resid_post",
    changed: Any = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a user's task, and its data with a row for each pair."""
    games, width = as_games(model, base), sites.width(model, sites.locate(model, site, layer))
    if not isinstance(k, int) or not 1 <= k <= (width or k):
        raise ValueError(f"k is {k!r}; it must be a whole number from 1 to {width}")
    probs = torch.tensor(for_each(np.atleast_2d(as_array(target)), len(games), "target")).float()
    fits = probs.shape[1:] == (inputs.n_logits(model) or probs.shape[1],)
    if not (fits and (probs >= 0).all() and (probs.sum(1) > 0).all()):
        raise ValueError("target is [pair, vocab]: probabilities, or a mask of the right tokens")
    if changed is None:
        if not (isinstance(games, Episodes) and games.world.probs_hold_for(games)):
            raise ValueError("give changed=, as no world says what follows each base as it is")
        before = torch.tensor(games.world.next_token_probs(games)[games.last()])
        changed = (_likeliest(before) != _likeliest(probs[:, : before.shape[1]])).any(1)
    marked = torch.tensor(for_each(changed, len(games), "changed")).bool()
    values = torch.tensor(for_each(value, len(games), "value"))
    if not marked.any():
        raise ValueError("no pair's target has other likeliest tokens than its base has already")
    data = {"base": games, "source": as_games(model, source), "target": probs, "changed": marked}
    data["value"] = values.float() if values.is_floating_point() else values.long()
    return {"layer": layer, "site": site, "k": k}, data


def _likeliest(probs: Float[Tensor, "pair vocab"]) -> Bool[Tensor, "pair vocab"]:
    return probs >= (1 - 1e-4) * probs.amax(1, keepdim=True)


class Judge:
    def __init__(self, stored: Stored, model: Any) -> None:
        self._task, self._data = (own := task(stored, model, SCORING)), stored.split(SCORING)
        texts = [prompts.whole(model, games) for games in (own.base, own.source)]
        pairs = Interchange(model, texts[0], texts[1], sites.locate(model, own.site, own.layer))
        self._runs, self._width = pairs.runs(torch.arange(len(own.base))), pairs.sources.shape[1]
        self._before = agrees(logits_of(self._runs, torch.zeros(self._width, 0)), own.target)

    def __call__(self, answer: Any) -> pd.DataFrame:
        logits = logits_of(self._runs, _basis(answer, self._width, self._task.k))
        target, changed = self._task.target, self._data["changed"]
        right = after = agrees(logits, target)
        if "sides" in self._data:  # 1 at the moves of the source's variant, and -1 at the other's
            right = (logits.softmax(1) * self._data["sides"]).sum(1) > 0
        kl = (torch.xlogy(target, target) - target * logits.log_softmax(1)).sum(1)
        values = torch.stack([right.float(), self._before.float() - after.float(), kl], 1)
        counted = torch.stack([changed, ~changed, changed], 1)
        return stats.table((values * counted).numpy(), counted.numpy(), {"metric": [*MEANINGS]})


def _basis(answer: Any, width: int, k: int) -> Basis:
    given = as_array(answer.basis if isinstance(answer, Subspace) else answer)
    columns = (
        given[:, None] if given.ndim == 1 else given if given.shape[:1] == (width,) else given.T
    )
    fits = columns.ndim == 2 and len(columns) == width and 1 <= columns.shape[1] <= k
    if not fits or given.dtype.kind not in "biuf":
        found = f"shape {[*given.shape]}" if given.ndim else f"a {type(answer).__name__}"
        raise ValueError(f"it returned {found}, and not up to {k} directions as [{width}, {k}]")
    if not (np.isfinite(columns).all() and columns.any()):
        raise ValueError("its directions are zero, NaN or infinite")
    left, sizes, _ = torch.linalg.svd(torch.tensor(columns.astype(float)), full_matrices=False)
    return left[:, sizes > 1e-6 * sizes[0]].float()


def _sources(task: VariableTask) -> Float[Tensor, "pair d"]:
    text = prompts.whole(task.model, task.source)
    point = sites.locate(task.model, task.site, task.layer)
    return at_one_token(task.model, text, point, text.last())


def _differences(by_class: Float[Tensor, "class d"], k: int) -> Basis:
    centred = by_class - by_class.mean(0)
    return torch.linalg.svd(centred, full_matrices=False).Vh[: min(k, len(by_class) - 1)].T


def _probe(task: VariableTask) -> Basis:
    weight = fit_probe(_sources(task), task.value).weight[0]
    if task.value.is_floating_point():
        return torch.linalg.svd(weight.reshape(len(weight), -1), full_matrices=False).U[:, : task.k]
    return _differences(weight.T[task.value.unique()], task.k)


def _means(task: VariableTask) -> Basis:
    acts, value = _sources(task), task.value
    classes = value
    if value.is_floating_point():  # a number is high or low, and a vector has a largest entry
        classes = value > value.median() if value.ndim == 1 else value.argmax(1)
    return _differences(torch.stack([acts[classes == c].mean(0) for c in classes.unique()]), task.k)


def _das(task: VariableTask) -> Subspace:
    place: dict[str, Any] = {"layer": task.layer, "site": task.site, "k": task.k}
    return find_subspace(task.model, task.base, task.source, task.target, holdout=0.02, **place)


def _permuted(task: VariableTask) -> Subspace:
    order = np.random.default_rng(0).permutation(len(task.target))
    return _das(replace(task, target=task.target[order]))


def _random(task: VariableTask) -> Basis:
    return random_basis(_sources(task).shape[1], task.k, 0)


# Poker has so few actions that any swap which changes the action is often right by luck.
BUILT_IN = {
    "random": Entry(_random, "floor", roles={"equity": "control"}),
    "DAS, permuted targets": Entry(_permuted, "control", roles={"equity": "floor"}),
    "DAS, untrained model": Entry(_das, "control", untrained=True),
    "probe": Entry(_probe),
    "difference of means": Entry(_means),
    "DAS": Entry(_das),
    "DAS, on the scoring pairs": Entry(_das, "ceiling", SCORING),
}
METHODS = {
    "random": "takes random directions",
    "DAS, permuted targets": "is DAS given each pair another's target. It is the floor of "
    "equity, where few actions make many swaps right by luck",
    "DAS, untrained model": "is DAS on a model with random weights",
    "probe": "takes the directions of a linear probe for the variable",
    "difference of means": "takes the directions between the mean activations of the "
    "variable's values",
    "DAS": "is distributed alignment search, which learns the subspace by "
    "gradient descent on the swap's result",
    "DAS, on the scoring pairs": "is DAS fitted to the very pairs that are scored",
}
