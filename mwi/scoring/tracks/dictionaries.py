"""The dictionaries track: a method gives a dictionary, whose units are read as a board."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.core.activations import activations
from mwi.hooks.core.dictionaries import Dictionary
from mwi.hooks.features import encoders, karvonen, splicing
from mwi.hooks.features.autoencoders import train_sae
from mwi.hooks.probes.labels import Labelled
from mwi.hooks.probes.training import fit_probe
from mwi.scoring.tracks.stored import SCORING, Entry, Stored
from mwi.worlds.base import Episodes

ABOUT = "A method gives a dictionary, whose single units are read as the squares of a board."
MEANINGS = {
    "reconstruction": "the F1 of the board that reliable units assert in held-out games",
    "coverage": "the mean F1 of the best unit for each square and colour, which floors also reach",
    "l0": "the number of units that are active at a token",
    "explained_variance": "the share of the activations' variance that the dictionary rebuilds",
    "loss_recovered": "1 if the rebuilt stream predicts as well as the true one, and 0 for zeros",
}
SAE: dict[str, Any] = {"units": 2048, "l1": 0.7, "samples": 8_000_000, "rate": 0.002}
_UNTRAINED_SAMPLES = 300_000
_GAMES_TO_SPLICE = 200


@dataclass(frozen=True, eq=False)
class DictionaryTask:
    name: str
    model: Any
    games: Episodes
    layer: int
    site: str

    def __repr__(self) -> str:
        return f"<task {self.name}: {self.site} of layer {self.layer}, {len(self.games):,} games>"


def task(stored: Stored, model: Any, split: str) -> DictionaryTask:
    games, settings = stored.games(stored.split(split)["games"]), stored.settings
    return DictionaryTask(stored.name, model, games, settings["layer"], settings["site"])


class Judge:
    def __init__(self, stored: Stored, model: Any) -> None:
        self._task = task(stored, model, SCORING)
        self._data = Labelled.of(model, self._task.games, "board")
        self._halves: dict[str, list[karvonen.Tokens]] = {}

    def __call__(self, answer: Any) -> pd.DataFrame:
        own, data = self._task, self._data
        site = "mlp_post" if isinstance(answer, str) else own.site
        dictionary = Dictionary(own.model, answer, own.layer, site)
        point = (encode := encoders.ByToken(dictionary)).point
        assert data.text is not None
        quality = splicing.measures(own.model, data.text[:_GAMES_TO_SPLICE], dictionary)
        if (site := point.name) not in self._halves:
            halves = (data.only(rows) for rows in data.rows.reshape(2, -1))
            self._halves[site] = [karvonen.Tokens.of(own.model, half, point) for half in halves]
        fitting, scoring = self._halves[site]
        table = pd.concat([karvonen.score(encode, fitting, scoring, data.schema)[0][::-1], quality])
        return table[table["metric"].isin(MEANINGS)]


def _acts(task: DictionaryTask, n_games: int) -> Float[Tensor, "game pos d"]:
    return activations(task.model, task.games[:n_games], site=task.site, layers=[task.layer])[0]


def _principal_components(task: DictionaryTask) -> encoders.Encoder:
    acts = _acts(task, 1000).flatten(0, 1)
    mean, axes = acts.mean(0), torch.linalg.eigh(acts.T.cov()).eigenvectors
    return lambda x: (x - mean) @ torch.cat([axes, -axes], 1)


def _probe(task: DictionaryTask) -> encoders.Encoder:
    probe = fit_probe(_acts(task, 2000), task.games[:2000].target("board"), kind="logistic")
    return lambda x: probe(x).softmax(-1).flatten(1)


def _sae(task: DictionaryTask, **changes: int) -> Any:
    return train_sae(task.model, task.games, layer=task.layer, site=task.site, **SAE | changes)


BUILT_IN = {
    "always on": Entry(lambda task: encoders.constant, "floor"),
    "random": Entry(
        lambda task: encoders.random_directions(1024, task.model.cfg.d_model, 0), "floor"
    ),
    "SAE, untrained model": Entry(
        partial(_sae, samples=_UNTRAINED_SAMPLES), "floor", untrained=True
    ),
    "PCA": Entry(_principal_components),
    "neurons": Entry(lambda task: "neurons"),
    "SAE": Entry(_sae),
    "probe": Entry(_probe, "ceiling"),
}
