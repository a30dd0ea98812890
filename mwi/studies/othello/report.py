"""The measurements behind `mwi report`: predictions, probes and edits, each beside its control."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs, stats
from mwi.cleanup import tool
from mwi.evaluation import METRICS, Evaluation, Scorer, evaluate
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture
from mwi.hooks.core.controls import untrained
from mwi.hooks.engine.transformer import transformer_of
from mwi.hooks.probes.labels import Labelled
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.probe_score import ProbeScore
from mwi.hooks.probes.stored import load_probe, probe_path
from mwi.hooks.probes.training import train_probe
from mwi.inputs.prompts import Prompts
from mwi.models.catalogue import locate
from mwi.models.loading import load
from mwi.studies.othello.board_edits import EditScore, NoEditsError, score_edits
from mwi.worlds.base import FIT_SEED, TUNE_SEED, Episodes, World

PROBE_GAMES = 1000
_MOST_EDITS = 3000
_CONTROL_FILE = "untrained-control.safetensors"


@dataclass(frozen=True, eq=False)
class Report:
    name: str
    card: dict[str, Any]
    games: Episodes
    source: str
    evaluation: Evaluation
    untrained: Evaluation
    probes: pd.DataFrame
    probes_by_move: pd.DataFrame
    probe_games: int
    tune_games: int
    best_layer: int
    edits: EditScore | None
    shown: int
    """The game that is drawn move by move."""
    guesses: Int[np.ndarray, "layer pos square"]
    probs: Float[np.ndarray, "pos vocab"]

    @property
    def games_past_context(self) -> int:
        return int((self.games.mask.sum(1) > self.card["config"]["n_ctx"]).sum())

    def summary(self) -> dict[str, Any]:
        """The figures as plain JSON values; one that is not defined is None."""

        def by_layer(metric: str) -> list[float]:
            return self.probes.loc[self.probes["metric"] == metric, "value"].tolist()

        summary = {
            "model": self.name,
            "world": self.games.world.name,
            "games": len(self.games),
            "skipped": len(self.games.skipped),
            "skipped_reasons": self.games.skipped,
            "games_past_context": self.games_past_context,
            "positions": self.evaluation.positions,
            "positions_past_context": self.evaluation.positions_past_context,
            **{metric: getattr(self.evaluation, metric) for metric in METRICS},
            "intervals": self.evaluation.intervals,
            "untrained": {metric: getattr(self.untrained, metric) for metric in METRICS},
            "best_layer": self.best_layer,
            "probe_accuracy": by_layer("per square"),
            "probe_occupied_accuracy": by_layer("occupied squares"),
            "probe_whole_board_accuracy": by_layer("whole board"),
            "probe_untrained_accuracy": by_layer("untrained model"),
            "probes": self.probes.to_dict("records"),
            "error_removed": self.edits and self.edits.error_removed,
            "edits": self.edits.df.to_dict("records") if self.edits else [],
        }
        return json.loads(json.dumps(summary), parse_constant=lambda _: None)


def fit_board_probe(model: Hookable, world: World, n: int = PROBE_GAMES) -> Probe:
    """The recipe of the shipped probes, and of their control."""
    return train_probe(model, world.sample(n, FIT_SEED), "board")


def control_probe(name: str, control: Hookable, world: World, n: int, *, keep: bool) -> Probe:
    """The untrained model's. The usual one is kept with the checkpoint, where that can be done."""
    if not keep or n != PROBE_GAMES:
        return fit_board_probe(control, world, n)
    path = locate(name) / _CONTROL_FILE
    if path.exists() and (probe := load_probe(path)).fingerprint == sites.fingerprint(control):
        return probe
    probe = fit_board_probe(control, world, n)
    with suppress(OSError):
        probe.save(path, half=True)
        return load_probe(path)  # rounded, as the next report will find it
    return probe


@tool
def in_one_pass(model: Any, probe: Probe, games: Episodes) -> tuple[Evaluation, ProbeScore]:
    """The stream that the probe reads also gives the logits."""
    if probe.site != "resid_post":
        return evaluate(model, games), probe.score(model, games)
    points, scorer = probe._check(model), Scorer(model, games)
    data, engine = (
        Labelled.of(model, games, "board"),
        transformer_of(model, "a report"),
    )
    assert data.text is not None

    def stream(text: Prompts) -> Iterator[tuple[slice, Tensor]]:
        for rows, acts in capture.stream(model, text, points, "scoring"):
            scorer.add(rows, engine.logits(acts[-1]))
            yield rows, acts

    batches = data.beside(stream(data.text), probe.site)
    guessed = ((probe._read(batch.acts, classes=True), batch) for batch in batches)
    score = ProbeScore(probe._schema, probe.mean, guessed)
    return scorer.result(), score


def measure(
    name: str,
    games: Episodes,
    source: str,
    shown: int = 0,
    *,
    probe_games: int = PROBE_GAMES,
    device: str = "cpu",
) -> Report:
    """Study the model `name` on `games`. A board probe is fitted if the model has none.

    The best layer is chosen on a tenth as many games as `probe_games`, and at least three edits
    are tried for each of those.
    """
    model, world, tune_games = load(name, device=device), games.world, max(probe_games // 10, 1)
    card = model.card
    stored = "revision" in card and probe_path(name, "board").exists()
    probe = load_probe(name, "board") if stored else fit_board_probe(model, world, probe_games)
    best_layer = int(np.argmax(probe.score(model, world.sample(tune_games, TUNE_SEED)).accuracy))
    evaluation, score = in_one_pass(model, probe, games)

    control = untrained(model)
    blank_probe = control_probe(name, control, world, probe_games, keep="revision" in card)
    control_evaluation, control_score = in_one_pass(control, blank_probe, games)
    tables = {metric: rows.drop(columns="metric") for metric, rows in score.df.groupby("metric")}
    probes = {
        "per square": tables["accuracy"],
        "occupied squares": score.among(["mine", "yours"]),
        "whole board": tables["all_correct"],
        "untrained model": control_score.among(probe.names),
        "majority class": tables["majority"],
    }

    try:
        edits = score_edits(
            model, probe, games, n=min(max(len(games), 3 * tune_games), _MOST_EDITS)
        )
    except NoEditsError:
        edits = None

    game = inputs.cut(games[shown], min(int(games.mask[shown].sum()), model.cfg.n_ctx))
    return Report(
        name=name,
        card=card,
        games=games,
        source=source,
        evaluation=evaluation,
        untrained=control_evaluation,
        probes=stats.stack(probes, "metric"),
        probes_by_move=score.by_move(),
        probe_games=probe_games,
        tune_games=tune_games,
        best_layer=best_layer,
        edits=edits,
        shown=shown,
        guesses=probe.predict(model, game)[:, 0],
        probs=model(game.tensor().to(device))[0].softmax(-1).detach().cpu().numpy(),
    )
