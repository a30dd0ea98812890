"""How close a model's predictions come to its world's exact next-token distribution."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.inputs import prompts, splits
from mwi.inputs.batches import batches, with_progress
from mwi.results import Panel, Result
from mwi.worlds.base import FIT_SEED, Episodes, World

METRICS = ("alpha", "top1_legal", "legal_mass", "kl")
_ALL = (*METRICS, "loss")
_GAMES_FOR_KINDS = 2000
_LEAST_ROOM = 1e-3  # nats between the truth and a uniform guess


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """How well a model predicts the next token. `evaluate` returns it.

    The scores are means over every position that has a next token and fits the model's context.
    Below, p is the world's exact distribution of the next token, and q is the model's. In a world
    that has no exact distribution, all but `loss` are NaN.

    Attributes:
        alpha: `1 - KL(p, q) / KL(p, uniform)`. It is 1 for an exact predictor and 0 for a uniform
            guess, and can be negative. Positions at which p is uniform itself are left out of it.
        top1_legal: How often the model's likeliest token is a legal move.
        legal_mass: The probability that the model puts on legal moves.
        kl: `KL(p, q)`, in nats.
        loss: The cross-entropy on the tokens that were played, in nats.
        intervals: For each of those five names, the two ends of its 95% interval.
        games: How many games were scored.
        positions: How many predictions were scored.
        positions_past_context: How many were left out, as they do not fit the context.
        by_kind: In a world whose tokens are of several kinds, as in poker, a table of the loss on
            each kind, beside that of a frequency table counted on the other games. Otherwise None.

    Examples:
        >>> scores = mwi.evaluate(mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(5))
        >>> scores.positions, scores.alpha > 0.98
        (155, True)

    Guide: [predictions](hooks.md#predictions).
    """

    alpha: float
    top1_legal: float
    legal_mass: float
    kl: float
    loss: float
    intervals: dict[str, tuple[float, float]]
    games: int
    positions: int
    positions_past_context: int
    _scores: Float[np.ndarray, "game metric pos"]
    _scored: Bool[np.ndarray, "game pos"]
    by_kind: pd.DataFrame | None = None

    @cached_property
    def df(self) -> pd.DataFrame:
        """Each metric after each move, counted from 1, with its 95% interval."""
        axes = {"metric": _ALL, "move": range(1, self._scored.shape[1] + 1)}
        return stats.means(np.where(self._scored[:, None], self._scores, np.nan), axes)

    @property
    def caption(self) -> str:
        scored = f"Next-token predictions at {self.positions:,} positions of {self.games:,} games"
        if self.positions_past_context:
            scored += f", leaving out {self.positions_past_context:,} past the context"
        if self.by_kind is not None:
            scored += ". The overall loss mixes easy and hard kinds of token, so read it by kind"
        return (
            f"{scored}. alpha is 1 for the exact distribution and 0 for a uniform guess; "
            "top1_legal is how often the top token is legal, and legal_mass the probability on "
            "legal tokens; kl, from the exact distribution, and loss are in nats."
        )

    def _figure(self) -> Panel:
        metrics = ["loss"] if np.isnan(self.alpha) else ["alpha", "top1_legal"]
        shown, about = self.df[self.df["metric"].isin(metrics)], "The scores after each move."
        return results.curves("figure", about, shown, x="move", by="metric", y="mean over games")

    def _summary(self) -> pd.DataFrame:
        rows = [(name, getattr(self, name), *self.intervals[name]) for name in _ALL]
        if self.by_kind is not None:
            for row in self.by_kind.query("arm != 'difference'").itertuples():
                rows.append((f"loss on {row.kind}: {row.arm}", row.value, row.low, row.high))
        return pd.DataFrame(rows, columns=["metric", "value", "low", "high"])


def alpha_and_kl(
    p: Float[Tensor, "*batch vocab"], log_q: Float[Tensor, "*batch vocab"]
) -> tuple[Float[Tensor, "*batch"], Float[Tensor, "*batch"]]:
    """`1 - KL(p, q) / KL(p, uniform)` (Chawla, Hall and Lovato, 2026), and `KL(p, q)` in nats.

    Where p is uniform itself, alpha is not defined, and is NaN.
    """
    log_q = log_q.masked_fill(log_q == -torch.inf, np.log(1e-10))
    negative_entropy = torch.xlogy(p, p).sum(-1)
    kl = negative_entropy - (p * log_q).sum(-1)
    room = negative_entropy + np.log(p.shape[-1])
    return torch.where(room > _LEAST_ROOM, 1 - kl / room, torch.nan), kl


def true_probabilities(
    model: Any, games: Any, rows: np.ndarray
) -> Float[Tensor, "game pos vocab"] | None:
    """The exact next-token distribution in some of the games, if their world knows it."""
    if isinstance(games, Episodes):
        with suppress(NotImplementedError):
            return torch.from_numpy(_truth(model, games.world).next_token_probs(games[rows]))
    return None


def _truth(model: Any, world: World) -> World:
    """A mixture's model is not told that the games come from just some of its variants."""
    trained_on = inputs.world_of(model)
    if trained_on and trained_on.includes_world(world) and not world.includes_world(trained_on):
        return trained_on
    return world


def _against_exact(
    log_q: Float[Tensor, "game pos vocab"], games: Episodes, truth: World
) -> Float[np.ndarray, "game metric pos"]:
    n_pos = log_q.shape[1]
    p = torch.from_numpy(truth.next_token_probs(games)[:, :n_pos])
    log_q = log_q[..., : p.shape[2]]
    legal = p > 0
    if "legal" in games.world.label_names:
        ruled_out = games.labels("legal")[:, :n_pos] == 0  # where unknown, it reads -1
        legal &= torch.from_numpy(~ruled_out)
    alpha, kl = alpha_and_kl(p, log_q)
    top1 = legal.gather(-1, log_q.argmax(-1, keepdim=True))[..., 0]
    return np.stack([alpha, top1, (log_q.exp() * legal).sum(-1), kl], axis=1)


@tool
def evaluate(model: Any, games: inputs.Games) -> Evaluation:
    """Measure how well a model predicts the next token, against the world's exact distribution.

    The main score is *alpha*, which is 1 for a model that gives every token its true probability
    and 0 for a uniform guess. In a mixture, the truth is the mixture's distribution, and a move is
    legal if the variant that made the game allows it. In poker, the header and the deal are not
    scored, and real hands get only a loss.

    Args:
        model: Any model that returns logits over the world's tokens.
        games: `Episodes` that the model was not trained on. Bare tokens are read in the world that
            the model's card names.

    Returns:
        An `Evaluation`.

    Examples:
        >>> scores = mwi.evaluate(mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(5))
        >>> scores.alpha > 0.98 and scores.top1_legal > 0.98
        True

    Guide: [predictions](hooks.md#predictions).
    """
    scorer = Scorer(model, prompts.as_episodes(model, games))
    for batch in with_progress(batches(model, scorer.text), "scoring"):
        scorer.add(batch.span, batch.spread(batch.run(model)))
    return scorer.result()


class Scorer:
    """It is given the logits a batch at a time, so that one pass can serve other measures too."""

    def __init__(self, model: Any, games: Episodes) -> None:
        self.text = prompts.fitted(model, games)
        self._followed = games.mask[:, 1:] & (games.world.loss_weights(games)[:, :-1] > 0)
        self._scored = self._followed[:, : self.text.mask.shape[1]]
        if not self._scored.any():
            raise ValueError("nothing to score: every game has just one move")
        n_pos = self._scored.shape[1]
        self._games, self._truth = games, _truth(model, games.world)
        self._scores = np.full((len(games), len(_ALL), n_pos), np.nan, dtype=np.float32)

    def add(self, rows: slice, logits: Float[Tensor, "game pos vocab"]) -> None:
        games, scored = self._games[rows], self._scored[rows]
        log_q = logits[:, : scored.shape[1]].cpu().double().log_softmax(-1)
        if (broken := log_q.isnan().any(2).numpy() & scored).any():
            raise ValueError(
                f"the model's logits are NaN in game {rows.start + broken.any(1).argmax()}"
            )
        played = torch.from_numpy(games.tokens[:, 1 : scored.shape[1] + 1] * scored).long()
        self._scores[rows, -1] = -log_q.gather(-1, played[..., None])[..., 0].numpy()
        if self._truth.probs_hold_for(games):
            self._scores[rows, :-1] = _against_exact(log_q, games, self._truth)

    def result(self) -> Evaluation:
        scored, scores = self._scored, np.where(self._scored[:, None], self._scores, 0)
        counts = (scored[:, None] & ~np.isnan(scores)).sum(2)
        value, low, high = stats.ratio(np.nansum(scores, 2, dtype=float), counts).tolist()
        return Evaluation(
            **dict(zip(_ALL, value, strict=True)),
            intervals=dict(zip(_ALL, zip(low, high, strict=True), strict=True)),
            games=len(scored),
            positions=int(scored.sum()),
            positions_past_context=int(self._followed.sum() - scored.sum()),
            _scores=scores,
            _scored=scored,
            by_kind=_by_kind(self._games, scores[:, -1], scored),
        )


def _by_kind(
    games: Episodes, losses: Float[np.ndarray, "game pos"], scored: Bool[np.ndarray, "game pos"]
) -> pd.DataFrame | None:
    """Views and copies of one game count as one, in the table's counts and in the intervals."""
    if not (kinds := games.world.token_kinds(games)):
        return None
    # Which tokens a kind has is the world's to say. Read off the games, it would give them away.
    sampled = games.world.sample(_GAMES_FOR_KINDS, FIT_SEED)
    places, source, tables = games.world.token_kinds(sampled), splits.copies(games), {}
    for kind, rows in kinds.items():
        game, pos = np.nonzero(scored & (rows[:, : scored.shape[1]] >= 0))
        if not len(game):
            continue
        n_tokens = max(len(np.unique(sampled.tokens[:, 1:][places[kind][:, :-1] >= 0])), 1)
        own, row = splits.numbered(source[game]), rows[game, pos]
        cell = row * len(games.world.vocab) + games.tokens[game, pos + 1]
        hits, total = (_in_other_games(own, key) for key in (cell, row))
        model, table = losses[game, pos], -np.log((hits + 0.5) / (total + 0.5 * n_tokens))
        sums = [np.bincount(own, each) for each in (model, table, model - table)]
        axes = {"arm": ["model", "frequency table", "difference"]}
        found = stats.table(np.stack(sums, 1), np.bincount(own)[:, None], axes)
        tables[kind] = found.assign(positions=len(game))
    return stats.stack(tables, "kind") if tables else None


def _in_other_games(game: np.ndarray, key: np.ndarray) -> np.ndarray:
    """How often each case's key comes up outside its own game."""
    _, same, counts = np.unique(
        game * (key.max() + 1) + key, return_inverse=True, return_counts=True
    )
    return np.bincount(key)[key] - counts[same]
