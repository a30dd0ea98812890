"""Ready-made metrics, for `patch`, `ablate`, `path_patch`, `dose_response` and `cross_probe`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable
from mwi.hooks.access.wrapping import require_logits
from mwi.hooks.core.metrics import Metric, MetricFunction, OfActivations
from mwi.inputs import prompts, tokenizing
from mwi.inputs.positions import require_one_each
from mwi.worlds.base import as_array, token_array

Answers: TypeAlias = str | int | Sequence[str] | Sequence[int] | np.ndarray | Tensor


def logit_difference(model: Hookable, right: Answers, wrong: Answers) -> MetricFunction:
    """Make the metric that is one token's logit less another's, at each game's last position.

    Args:
        model: The model, whose tokenizer turns words into tokens.
        right: The token that should win, as a word such as `" Mary"` or by its number. A list gives
            one for each game. A word must be one token, and its leading space matters. A boolean
            mask `[game, vocab]` gives a set of tokens, whose probabilities are summed.
        wrong: The token that it is compared with, in the same form.

    Returns:
        A function from logits to a number for each game.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), ["c2 b2", "c2 d2"]
        >>> metric = mwi.logit_difference(model, ["b3", "e3"], "a1")
        >>> mwi.ablate(model, games, metric, kind="zero", layers=[7]).before > 5
        True

    Guide: [metrics](patching.md#metrics).
    """
    require_logits(model)
    answers = [set_or_tokens(model, each) for each in (right, wrong)]

    def metric(logits: Tensor) -> Tensor:
        last = logits[:, -1]
        for each in answers:
            require_one_each(len(each), len(last), "answers")
        good, bad = (
            last.masked_fill(~each.to(last.device), -torch.inf).logsumexp(1)
            if each.dtype == torch.bool
            else last[torch.arange(len(last)), each]
            for each in answers
        )
        return good - bad

    return metric


@tool
def kl_divergence(model: Hookable, games: inputs.Games) -> MetricFunction:
    """Make the metric that is how far a run's next-token distribution is from that on `games`.

    It is `KL(p, q)` in nats at each game's last position, where p is the model's prediction on
    `games` now and q is its prediction in the run that is measured. So it is 0 for no change.

    Args:
        model: Any model that mwi's tools take.
        games: The games that give p, usually the clean ones.

    Returns:
        A function from logits to a number for each game.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), ["c2 b2", "c2 d2"]
        >>> effects = mwi.ablate(model, games, mwi.kl_divergence(model, games), layers=[7])
        >>> abs(effects.before) < 1e-6
        True

    Guide: [metrics](patching.md#metrics).
    """
    require_logits(model)
    reader = Metric(model, prompts.whole(model, games), lambda logits: logits[:, -1, 0])
    log_p = torch.cat([reader.output(batch)[:, -1] for batch in reader.batches]).log_softmax(-1)

    def metric(logits: Tensor) -> Tensor:
        log_q = logits[:, -1].log_softmax(-1)
        require_one_each(len(log_p), len(log_q), "distributions")
        return torch.where(log_p > -torch.inf, log_p.exp() * (log_p - log_q), 0).sum(-1)

    return metric


def activation_metric(
    function: MetricFunction, *, layer: int | None = None, site: str = "resid_post"
) -> MetricFunction:
    """Make a metric that reads the activations at one place, such as through a probe.

    Args:
        function: From activations `[game, pos, d]` to a number, or to one for each game. As with
            logits, `acts[:, -1]` is each game's own last position.
        layer: The layer, counted from 0. A hook's full name as `site` needs none.
        site: The place in that layer.

    Returns:
        What any tool takes as its `metric`.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> mine = probe.direction(5, feature="c3", to="mine")
        >>> metric = mwi.activation_metric(lambda acts: acts[:, -1] @ mine, layer=5)
        >>> effects = mwi.patch(model, "c2 b2", "c2 d2", metric, layers=[6])
        >>> float(effects.df["change"].abs().max())  # layer 6 comes too late to matter
        0.0

    Guide: [metrics](patching.md#metrics).
    """
    if not callable(function):
        raise TypeError(f"pass a function of the activations, not a {type(function).__name__}")
    return OfActivations(function, site, layer)


def set_or_tokens(model: Any, answers: Answers) -> Tensor:
    if (given := as_array(answers)).dtype != bool:
        return tokens_of(model, answers)
    sets = torch.tensor(np.atleast_2d(given))
    if sets.ndim != 2 or sets.shape[1] != (inputs.n_logits(model) or sets.shape[1]):
        raise ValueError(
            f"a set of tokens is a mask [game, vocab], and this has shape {[*given.shape]}"
        )
    if not sets.any(1).all():
        raise ValueError(f"the set of tokens of game {sets.any(1).byte().argmin()} is empty")
    return sets


def tokens_of(model: Any, answers: Answers) -> Tensor:
    given = np.atleast_1d(as_array(answers)).ravel().tolist()
    numbers = [tokenizing.single_token(model, x) if isinstance(x, str) else x for x in given]
    return torch.from_numpy(token_array(numbers, inputs.n_logits(model) or 2**62)[0])
