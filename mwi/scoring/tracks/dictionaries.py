"""The dictionaries track: a method gives a dictionary, whose units are read as a label."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.core.activations import activations
from mwi.hooks.core.dictionaries import Dictionary
from mwi.hooks.features import encoders, karvonen, splicing
from mwi.hooks.features.autoencoders import train_sae
from mwi.hooks.probes.labels import Labelled
from mwi.hooks.probes.training import fit_probe
from mwi.inputs import prompts
from mwi.scoring.tracks.stored import SCORING, Entry, Stored
from mwi.worlds.base import Episodes

ABOUT = "A method gives a dictionary, whose single units are read as a label, such as a board."
MEANINGS = {
    "reconstruction": "the F1 of the label that reliable units assert in held-out games",
    "coverage": "the mean F1 of the best unit for each feature and class, which floors also reach",
    "l0": "the number of units that are active at a token",
    "explained_variance": "the share of the activations' variance that the dictionary rebuilds",
    "loss_recovered": "1 if the rebuilt stream predicts as well as the true one, and 0 for zeros",
}
_MOST_SAMPLES, _UNTRAINED_SAMPLES, _PASSES, _UNITS_PER_DIMENSION = 8_000_000, 300_000, 20, 8
_GAMES_TO_SPLICE = 200


@dataclass(frozen=True, eq=False)
class DictionaryTask:
    name: str
    model: Any
    games: Episodes
    layer: int
    site: str
    label: str

    def __repr__(self) -> str:
        return f"<task {self.name}: {self.site} of layer {self.layer}, {len(self.games):,} games>"


def task(stored: Stored, model: Any, split: str) -> DictionaryTask:
    games, settings = stored.split(split)["games"], stored.settings
    place = settings["layer"], settings["site"], settings.get("label", "board")
    return DictionaryTask(stored.name, model, games, *place)


def from_data(
    model: Any, *, games: inputs.Games, label: str, layer: int, site: str = "resid_post"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a user's task, and its data with a row for each game."""
    sites.locate(model, site, layer)
    games = prompts.as_episodes(model, games)
    if (kind := games[:1].target(label).kind) != "classes":
        raise ValueError(f"units are read as classes, and the label {label!r} holds {kind}")
    return {"layer": layer, "site": site, "label": label}, {"games": games}


class Judge:
    def __init__(self, stored: Stored, model: Any) -> None:
        self._task = task(stored, model, SCORING)
        self._data = Labelled.of(model, self._task.games, self._task.label)
        self._halves: dict[str, list[karvonen.Tokens]] = {}

    def __call__(self, answer: Any) -> pd.DataFrame:
        own, data = self._task, self._data
        site = "mlp_post" if isinstance(answer, str) else own.site
        dictionary = Dictionary(own.model, answer, own.layer, site)
        point = (encode := encoders.ByToken(dictionary)).point
        assert data.text is not None
        quality = splicing.measures(own.model, data.text[:_GAMES_TO_SPLICE], dictionary)
        if (site := point.name) not in self._halves:
            halves = (data.only(rows) for rows in np.array_split(data.rows, 2))
            self._halves[site] = [karvonen.Tokens.of(own.model, half, point) for half in halves]
        fitting, scoring = self._halves[site]
        table = pd.concat([karvonen.score(encode, fitting, scoring, data.schema)[0][::-1], quality])
        return table[table["metric"].isin(MEANINGS)]


def _acts(task: DictionaryTask, n_games: int) -> Float[Tensor, "game pos d"]:
    games = task.games[:n_games]
    return activations(task.model, games, site=task.site, layers=[task.layer])[0].flatten(2)


def _principal_components(task: DictionaryTask) -> encoders.Encoder:
    acts = _acts(task, 1000)
    acts = acts[task.games.mask[:1000, : acts.shape[1]]]
    mean, axes = acts.mean(0), torch.linalg.eigh(acts.T.cov()).eigenvectors
    return lambda x: (x - mean) @ torch.cat([axes, -axes], 1)


def _probe(task: DictionaryTask) -> encoders.Encoder:
    probe = fit_probe(_acts(task, 2000), task.games[:2000].target(task.label), kind="logistic")
    return lambda x: probe(x).softmax(-1).flatten(1)


def _sae(task: DictionaryTask, most: int = _MOST_SAMPLES) -> Any:
    size: dict[str, Any] = {
        "units": _UNITS_PER_DIMENSION * _acts(task, 1).shape[2],
        "samples": min(_PASSES * int(task.games.mask.sum()), most),
    }
    place: dict[str, Any] = {"layer": task.layer, "site": task.site}
    return train_sae(task.model, task.games, **place, **size, l1=0.7, rate=0.002)


BUILT_IN = {
    "always on": Entry(lambda task: encoders.constant, "floor"),
    "random": Entry(
        lambda task: encoders.random_directions(1024, _acts(task, 1).shape[2], 0), "floor"
    ),
    "SAE, untrained model": Entry(partial(_sae, most=_UNTRAINED_SAMPLES), "floor", untrained=True),
    "PCA": Entry(_principal_components),
    "neurons": Entry(lambda task: "neurons"),
    "SAE": Entry(_sae),
    "probe": Entry(_probe, "ceiling"),
}
METHODS = {
    "always on": "is one unit that is always active",
    "random": "takes 1,024 random directions as units",
    "SAE, untrained model": "is a sparse autoencoder of a model with random weights",
    "PCA": "takes each principal component, and its negative, as units",
    "neurons": "takes the layer's own MLP neurons",
    "SAE": "is a sparse autoencoder with an L1 penalty",
    "probe": "is a logistic probe, which is shown the label",
}
