"""Is there one shared board, with a thin feature that marks where the variants conflict?"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import results, stats
from mwi.evaluation import alpha_and_kl
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.labels import Labelled
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.training import Options, fit
from mwi.hooks.steering.directions import steer
from mwi.results import Panel
from mwi.studies.context import means
from mwi.studies.othello.context import OthelloContext
from mwi.studies.othello.identity import from_tokens_alone
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED, Episodes, Target
from mwi.worlds.othello.variants import EMPTY

_RANKS = (1, 2, 4, 8, 16)


def conflict(context: OthelloContext) -> list[Panel]:
    context.require_rivals()
    model, fitted = context.model, context.ambiguous_prefixes(FIT_SEED, n=2 * context.n_fit).games
    games, tuning = (context.ambiguous_prefixes(seed).games for seed in (TEST_SEED, TUNE_SEED))

    probe, squares = _beside_controls(model, fitted, games, _squares_differ)
    moves = _beside_controls(model, fitted, games, _moves_differ)[1]
    guesses = from_tokens_alone(fitted, _moves_differ(fitted), games)
    moves["tokens alone"] = _area(np.stack([guesses] * len(context.layers)), _moves_differ(games))
    by_square, by_moves = stats.stack(squares, "arm"), stats.stack(moves, "arm")

    layer = int(_auc(model, probe, tuning, _squares_differ(tuning))["value"].argmax())
    basis = torch.linalg.svd(probe.weight[layer], full_matrices=False).U.T
    basis = basis[: int(torch.linalg.matrix_rank(probe.weight[layer], rtol=1e-4))]
    axes = {"x": "layer", "by": "arm", "y": "AUC"}
    return [
        _substrate(context, games),
        results.curves(
            "square differs",
            "Reading whether the two boards differ at a square, on ambiguous prefixes. Discs are "
            "compared only with others on the same square, so occupancy does not help.",
            by_square,
            **axes,
        ),
        Panel(
            "best",
            "At the best layer, chosen on other prefixes.",
            by_square.query(f"layer == {layer}"),
        ),
        results.curves(
            "legal moves differ",
            "Reading whether the legal moves differ.",
            by_moves,
            **axes,
        ),
        _rank(context, probe, layer, basis, games),
        _overlap(context, probe),
        _removal(context, layer, basis),
    ]


def _beside_controls(
    model: Hookable, fitted: Episodes, games: Episodes, label: Callable[[Episodes], Target]
) -> tuple[Probe, dict[str, pd.DataFrame]]:
    data, target = Labelled.of(model, fitted, label), label(games)
    probe, shuffled = (fit(model, each, Options()) for each in (data, data.shuffled(0)))
    arms = {"probe": _auc(model, probe, games, target)}
    arms["shuffled labels"] = _auc(model, shuffled, games, target)
    with as_untrained(model, 0) as blank:
        arms["untrained model"] = _auc(blank, fit(blank, data, Options()), games, target)
    return probe, arms


def _boards(games: Episodes) -> list[np.ndarray]:
    return [games.labels("board", variant=variant) for variant in games.world.variant_worlds()]


def _squares_differ(games: Episodes) -> Target:
    return Target(np.not_equal(*_boards(games)), games.mask, "numbers")


def _moves_differ(games: Episodes) -> Target:
    one, other = (games.labels("legal", variant=v) for v in games.world.variant_worlds())
    return Target((one != other).any(2), games.mask, "numbers")


def _auc(model: Hookable, probe: Probe, games: Episodes, target: Target) -> pd.DataFrame:
    occupied = _boards(games)[0] != EMPTY if target.values.ndim == 3 else None
    return _area(probe.predict(model, games), target, occupied)


def _area(
    scores: Float[np.ndarray, "layer game pos *square"],
    target: Target,
    counted: Bool[np.ndarray, "game pos square"] | None = None,
) -> pd.DataFrame:
    """The area under the ROC curve: a positive's mean rank among its own square's negatives."""
    truth = np.atleast_3d(target.values).astype(bool)
    counted = target.mask[..., None] & (True if counted is None else counted)
    ranks, counts = np.zeros((len(truth), len(scores))), np.zeros((len(truth), 1))
    for square in range(truth.shape[2]):
        game, pos = np.nonzero(counted[..., square])
        positive = truth[game, pos, square]
        if positive.all():
            continue
        np.add.at(counts, game[positive], 1)
        for layer, values in enumerate(scores.reshape(-1, *truth.shape)[:, game, pos, square]):
            negatives = np.sort(values[~positive])
            below = sum(
                negatives.searchsorted(values[positive], side) for side in ("left", "right")
            )
            np.add.at(ranks[:, layer], game[positive], below / (2 * len(negatives)))
    return stats.table(ranks, counts, {"layer": range(len(scores))})


def _substrate(context: OthelloContext, games: Episodes) -> Panel:
    board, other = _boards(games)
    agreed = (board == other) & (board != EMPTY) & games.mask[..., None]
    guesses = [context.board_probe(v).predict(context.model, games) for v in context.variants]
    arms = {
        f"{v} probe right": guess == board
        for v, guess in zip(context.variants, guesses, strict=True)
    }
    arms["the probes agree"] = guesses[0] == guesses[1]
    shares = {
        arm: ((hits & agreed).sum((2, 3)) / agreed.sum((1, 2))).T for arm, hits in arms.items()
    }
    about = "The two variants' probes, on the discs that have the same colour on both boards."
    return results.curves(
        "substrate", about, means(shares, layer=context.layers), x="layer", by="arm", y="share"
    )


def _rank(
    context: OthelloContext, probe: Probe, layer: int, basis: Tensor, games: Episodes
) -> Panel:
    ranks = [*(rank for rank in _RANKS if rank < len(basis)), len(basis)]
    tables = []
    for rank in ranks:
        thin = replace(probe, weight=basis[:rank].T @ basis[:rank] @ probe.weight)
        table = _auc(context.model, thin, games, _squares_differ(games)).query(f"layer == {layer}")
        tables.append(table.assign(rank=rank, arm="probe"))
    about = "The square probe at its best layer, cut down to its leading directions."
    return results.curves(
        "rank", about, pd.concat(tables, ignore_index=True), x="rank", by="arm", y="AUC"
    )


def _overlap(context: OthelloContext, probe: Probe) -> Panel:
    board = context.board_probe(context.variants[0])._rows().flatten(1, 2)
    projector = torch.linalg.pinv(board, rtol=1e-4) @ board
    rows = probe.weight.mT.double()
    inside = ((rows @ projector).square().sum(2) / rows.square().sum(2)).T
    chance = (projector.diagonal(dim1=1, dim2=2).mean(1)).expand_as(inside)
    first = context.titles[0]
    about = f"The share of each conflict direction that lies in the span of {first}'s board probe."
    table = means({"conflict probe": inside, "random direction": chance}, layer=context.layers)
    return results.curves("overlap", about, table, x="layer", by="arm", y="share")


def _removal(context: OthelloContext, layer: int, basis: Tensor) -> Panel:
    prefixes = context.ambiguous_prefixes(TEST_SEED)
    p = torch.from_numpy(prefixes.last(context.world.next_token_probs(prefixes.games)))
    noise = torch.randn(basis.T.shape, generator=torch.Generator().manual_seed(0))
    arms = {
        "no edit": basis[:0],
        "conflict directions": basis,
        "random directions": torch.linalg.qr(noise).Q.T,
    }
    kl = {}
    for arm, directions in arms.items():
        with ExitStack() as edits:
            for direction in directions:
                edits.enter_context(
                    steer(context.model, layer=layer, direction=direction, mode="project_out")
                )
            kl[arm] = alpha_and_kl(p, context.logits(prefixes).double().log_softmax(-1))[1]
    about = f"KL from the truth, with {len(basis)} directions projected out at layer {layer}."
    return results.bars(
        "removal", about, means(kl).assign(prefixes="ambiguous"), x="prefixes", by="arm", y="KL"
    )
