"""The measurements behind `mwi report`: predictions, probes and edits, each beside its control."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mwi import inputs, stats
from mwi.evaluation import METRICS, Evaluation, evaluate
from mwi.hooks.core.controls import untrained
from mwi.hooks.core.sites import Hookable
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.stored import load_probe, probe_path
from mwi.hooks.probes.training import train_probe
from mwi.models.loading import load
from mwi.scoring.board_edits import EditScore, NoEditsError, score_edits
from mwi.worlds.base import FIT_SEED, TUNE_SEED, Episodes, World

PROBE_GAMES = 1000
_MOST_EDITS = 3000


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
    evaluation = evaluate(model, games)
    stored = "revision" in card and probe_path(name, "board").exists()
    probe = load_probe(name, "board") if stored else fit_board_probe(model, world, probe_games)
    best_layer = int(np.argmax(probe.score(model, world.sample(tune_games, TUNE_SEED)).accuracy))
    score = probe.score(model, games)

    control = untrained(model)
    control_score = fit_board_probe(control, world, probe_games).score(control, games)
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
        untrained=evaluate(control, games),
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
