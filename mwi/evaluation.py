"""How close a model's predictions come to its world's exact next-token distribution."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs, results, stats
from mwi.results import Panel, Result
from mwi.undo import tool
from mwi.worlds.base import Episodes, World

METRICS = ("alpha", "top1_legal", "legal_mass", "kl")
_ALL = (*METRICS, "loss")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """How well a model predicts the next token. `evaluate` returns it.

    The scores are means over every position that has a next token and fits the model's context.
    Below, p is the world's exact distribution of the next token, and q is the model's. In a world
    that has no exact distribution, all but `loss` are NaN.

    Attributes:
        alpha: `1 - KL(p, q) / KL(p, uniform)`. It is 1 for an exact predictor and 0 for a uniform
            guess, and can be negative.
        top1_legal: How often the model's likeliest token is a legal move.
        legal_mass: The probability that the model puts on legal moves.
        kl: `KL(p, q)`, in nats.
        loss: The cross-entropy on the tokens that were played, in nats.
        intervals: For each of those five names, the two ends of its 95% interval.
        games: How many games were scored.
        positions: How many predictions were scored.
        positions_past_context: How many were left out, as they do not fit the context.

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

    @cached_property
    def df(self) -> pd.DataFrame:
        """Each metric after each move, counted from 1, with its 95% interval."""
        axes = {"metric": _ALL, "move": range(1, self._scored.shape[1] + 1)}
        return stats.table(self._scores, self._scored[:, None], axes)

    @property
    def caption(self) -> str:
        scored = f"Next-token predictions at {self.positions:,} positions of {self.games:,} games"
        if self.positions_past_context:
            scored += f", leaving out {self.positions_past_context:,} past the context"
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
        return pd.DataFrame(rows, columns=["metric", "value", "low", "high"])


def alpha_and_kl(
    p: Float[Tensor, "*batch vocab"], log_q: Float[Tensor, "*batch vocab"]
) -> tuple[Float[Tensor, "*batch"], Float[Tensor, "*batch"]]:
    """`1 - KL(p, q) / KL(p, uniform)` (Chawla, Hall and Lovato, 2026), and `KL(p, q)` in nats."""
    log_q = log_q.masked_fill(log_q == -torch.inf, np.log(1e-10))
    negative_entropy = torch.xlogy(p, p).sum(-1)
    kl = negative_entropy - (p * log_q).sum(-1)
    return 1 - kl / (negative_entropy + np.log(p.shape[-1])), kl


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
    games = inputs.right_padded(inputs.as_episodes(model, games))
    tokens, _ = inputs.tokens_and_mask(model, games)
    followed = games.mask[:, 1:] & (games.world.loss_weights(games)[:, :-1] > 0)
    scored = followed[:, : tokens.shape[1]]
    if not scored.any():
        raise ValueError("nothing to score: every game has just one move")

    n_pos, truth = scored.shape[1], _truth(model, games.world)
    scores = np.full((len(games), len(_ALL), n_pos), np.nan, dtype=np.float32)
    for rows, batch in inputs.batches(model, tokens[:, :n_pos], "scoring"):
        with inputs.without_dropout(model):
            log_q = model(batch).cpu().double().log_softmax(-1)
        if (broken := log_q.isnan().any(2).numpy() & scored[rows]).any():
            raise ValueError(
                f"the model's logits are NaN in game {rows.start + broken.any(1).argmax()}"
            )
        played = torch.from_numpy(games.tokens[rows, 1 : n_pos + 1] * scored[rows]).long()
        scores[rows, -1] = -log_q.gather(-1, played[..., None])[..., 0].numpy()
        if truth.probs_hold_for(games):
            scores[rows, :-1] = _against_exact(log_q, games[rows], truth)
    scores = np.where(scored[:, None], scores, 0)

    value, low, high = stats.ratio(scores.sum(2, dtype=float), scored.sum(1)[:, None]).tolist()
    return Evaluation(
        **dict(zip(_ALL, value, strict=True)),
        intervals=dict(zip(_ALL, zip(low, high, strict=True), strict=True)),
        games=len(games),
        positions=int(scored.sum()),
        positions_past_context=int(followed.sum() - scored.sum()),
        _scores=scores,
        _scored=scored,
    )
