"""A rule for every neuron of a layer, in a label's own words, after Singh et al. (2025)."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import evaluation, inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.hooks.core.units import units_at, whose
from mwi.hooks.engine.block import precise
from mwi.hooks.explanations.conditions import Condition, Conditions, Labels
from mwi.hooks.explanations.trees import Trees, grown
from mwi.hooks.features.splicing import predicts_tokens
from mwi.inputs import splits
from mwi.inputs.batches import Batch, batches, with_progress
from mwi.results import Panel, Result

_LEAST_IN_A_LEAF, _DEEPEST, _GOOD = 20, 8, 0.7
_MAX_ACTIVATIONS = 2**30


@dataclass(frozen=True, eq=False, repr=False)
class Rules(Result):
    """A rule for each neuron or latent of one layer. `explain_neurons` returns it.

    Attributes:
        df: A row for each `unit`. `r2` is the share of its variance that its tree explains on
            held-out games, with its interval. `rule` is the branch of that tree which explains most
            by itself, and `rule_r2` is how much that is. The unit's mean is `active`
            where the rule holds, which is at a share `often` of tokens.
        stand_ins: The KL divergence of the model's prediction on held-out games, with the layer
            intact, with the trees in place of its units, and with their means; and `recovered`.
        site: Where the units are.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(30)
        >>> rules = mwi.explain_neurons(model, games, ["board", "played"], layer=5)
        >>> rules.df.columns.tolist()
        ['layer', 'unit', 'r2', 'low', 'high', 'rule', 'rule_r2', 'active', 'often']

    Guide: [rules for neurons](explanations.md#rules-for-neurons).
    """

    df: pd.DataFrame
    stand_ins: pd.DataFrame
    site: str
    _trees: Trees
    _named: list[Condition]
    _whose: object

    @property
    def recovered(self) -> float:
        """How much of the prediction survives when the trees stand in for the units.

        It is 1 if they do as well as the units, and 0 if no better than the units' means. It is NaN
        if the means do no clear harm, or if the model does not predict a next token.
        """
        return float(self.stand_ins.set_index("arm")["value"].get("recovered", math.nan))

    @property
    def caption(self) -> str:
        text = (
            f"Of {len(self.df):,} units at {self.site}, {(self.df['r2'] > _GOOD).sum():,} have a "
            f"tree with a held-out R² above {_GOOD}; the best ten are shown, each with its "
            "strongest branch as its rule."
        )
        if math.isnan(self.recovered):
            return text
        return (
            f"{text} In place of the units, the trees recover {self.recovered:.2f} of their work."
        )

    def search(self, *phrases: str) -> pd.DataFrame:
        """Return the rows of `df` whose rule has all of some phrases, the best first.

        Args:
            *phrases: Whole words, such as `"c3"` or `"d3 yours"`.
        """
        rows = self.df
        for phrase in phrases:
            rows = rows[rows["rule"].str.contains(rf"(?<!\w){re.escape(phrase)}(?!\w)")]
        return rows.sort_values("rule_r2", ascending=False)

    def tree(self, unit: int) -> pd.DataFrame:
        """Return every branch of one unit's tree, with its `mean` there and how `often` it holds.

        Args:
            unit: The unit's number.
        """
        trees, unit = self._trees, sites.index(unit, len(self.df), "unit")
        shares = trees.counts[:, unit] / trees.counts[:, unit].sum()
        rows = [
            (
                _said(self._named, trees.path(unit, len(trees.asks) + leaf)),
                float(trees.means[leaf, unit]),
                share,
            )
            for leaf, share in enumerate(shares.tolist())
            if share
        ]
        table = pd.DataFrame(rows, columns=["branch", "mean", "often"])
        return table.sort_values("mean", ascending=False, ignore_index=True)

    def _about(self, unit: int) -> str:
        row = self.df.iloc[sites.index(unit, len(self.df), "rule for unit")]
        if pd.isna(row["rule_r2"]):
            return "no rule, as it did not vary in the games that rules are scored on"
        return f"{row['rule']} (R² {row['rule_r2']:.2f})"

    def _figure(self) -> Panel:
        curves = {}
        for arm, column in {"its tree": "r2", "its rule alone": "rule_r2"}.items():
            ranked = np.sort(self.df[column].dropna().clip(lower=0))[::-1]
            curves[arm] = pd.DataFrame({"value": ranked, "low": np.nan, "high": np.nan})
            curves[arm]["units, the best first"] = np.arange(len(ranked)) + 1
        table, about = stats.stack(curves, "arm"), "How much of each unit is explained."
        axes = {"x": "units, the best first", "by": "arm", "y": "held-out R²"}
        return results.curves("figure", about, table, **axes)

    def _summary(self) -> pd.DataFrame:
        return self.df.nlargest(10, "r2")[["unit", "r2", "rule_r2", "rule"]]


@tool
def explain_neurons(
    model: Hookable,
    games: inputs.Games,
    labels: Labels,
    *,
    layer: int | None = None,
    dictionary: Any = None,
    site: str | None = None,
    depth: int = 4,
    holdout: float = 0.2,
    groups: Any = None,
    seed: int = 0,
) -> Rules:
    """Give every neuron or latent of a layer a short rule, such as "c3 empty and d3 yours".

    A small regression tree is fitted to each unit, from yes-or-no conditions on the labels. The
    trees are scored on held-out games, and then tested by running the model with them in place of
    the units.

    Args:
        model: Any model that mwi's tools take.
        games: Games or prompts, in any form that `prompts` takes. Some hundreds are enough.
        labels: One label or a list of them, each a name, a `Target` or a function. `"token"` is the
            token at each position. A dict gives them names, which the rules then say. Only
            positions at which every label is known are used.
        layer: The layer, counted from 0, unless a dictionary names its own site.
        dictionary: A sparse autoencoder or a transcoder, to explain its latents.
        site: What the units belong to: by default `"mlp_post"`, or a dictionary's own site.
        depth: The most conditions in a rule, from 1 to 8.
        holdout: The share of the games that is held out.
        groups: A name or a number for each game. Games that share one stay on one side.
        seed: Of that split.

    Returns:
        `Rules`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(60)
        >>> rules = mwi.explain_neurons(model, games, ["board", "flipped", "played"], layer=5)
        >>> about_b3 = rules.search("b3 empty")
        >>> rules.recovered > 0.5
        True

    Guide: [rules for neurons](explanations.md#rules-for-neurons).
    """
    if not isinstance(depth, int) or not 1 <= depth <= _DEEPEST:
        raise ValueError(f"depth is {depth!r}; it must be a whole number from 1 to {_DEEPEST}")
    point, data = units_at(model, layer, site, dictionary), Conditions.of(model, games, labels)
    joined = splits.joined(data.groups, groups)
    fitted, held_out = splits.split(joined, holdout, seed)
    splits.require_held_out(held_out)
    if min(data.known[fitted].sum() // (2 * _LEAST_IN_A_LEAF), data.known[held_out].sum()) < 1:
        raise ValueError(
            f"the labels are known at {data.known[fitted].sum()} tokens to fit on and "
            f"{data.known[held_out].sum()} to score; a rule takes {2 * _LEAST_IN_A_LEAF} or more"
        )
    holds, acts = _at_known_tokens(model, data, point, fitted)
    with inputs.progress("growing trees", 1, "layer"):
        trees = grown(holds, acts, depth, _LEAST_IN_A_LEAF)
    mean, under = acts.mean(0), trees.under
    shares = under @ trees.counts / len(acts)
    means = under @ (trees.counts * trees.means) / (shares * len(acts))
    explained = (shares * (means - mean) ** 2 / (1 - shares)).where(shares < 1, 0)
    # A rule says when a unit is on, and not when it is off: that is the side further from zero.
    best = explained.where(means.abs() >= (mean - shares * means).abs() / (1 - shares), 0).argmax(0)
    active, often = (each.gather(0, best[None])[0] for each in (means, shares))
    otherwise = ((mean - often * active) / (1 - often)).where(often < 1, mean)
    by_condition = holds.T.contiguous().numpy()
    rules = [
        _said(data.named, _shortest(data.named, by_condition, trees.path(unit, own)))
        for unit, own in enumerate(best.tolist())
    ]

    holds, acts = _at_known_tokens(model, data, point, held_out)
    leaves, tally = trees.leaves(holds), stats.Tally()
    alone = torch.where(under[best, leaves] > 0, active, otherwise)
    sums = {"tree": (acts - trees.means.gather(0, leaves)) ** 2, "rule": (acts - alone) ** 2}
    sums |= {"spread": (acts - mean) ** 2, "offset": acts - mean, "n": torch.ones(len(acts), 1)}
    tally.add(np.repeat(joined[held_out], data.known[held_out].sum(1)), **sums)
    spread = [tally[name] for name in ("spread", "offset", "n")]
    table = stats.tidy(stats.bootstrap(_r2, tally["tree"], *spread), {"unit": range(len(mean))})
    table = table.rename(columns={"value": "r2"}).assign(
        rule=rules,
        rule_r2=_r2(*(each.sum(0) for each in (tally["rule"], *spread))),
        active=active.numpy(),
        often=often.numpy(),
    )
    table.insert(0, "layer", point.layer or 0)
    stand_ins = _stand_ins(model, games, data, point, held_out, joined, trees, mean)
    return Rules(table, stand_ins, point.name, trees, data.named, whose(model, point))


def _at_known_tokens(
    model: Hookable, data: Conditions, point: Point, rows: np.ndarray
) -> tuple[Bool[Tensor, "n condition"], Float[Tensor, "n unit"]]:
    known, found = data.known[rows], []
    for span, (acts,) in capture.stream(model, data.text, [point], "reading", rows):
        if (size := int(known.sum()) * acts[0, 0].numel()) > _MAX_ACTIVATIONS:
            raise ValueError(
                f"these are {size:,} activations, and the limit is {_MAX_ACTIVATIONS:,}; use fewer "
                "games"
            )
        found.append(acts.flatten(2).cpu()[known[span]])
        capture.require_finite(found[-1], point.name, int(rows[span].min()))
    return torch.from_numpy(data.holds[rows][known]), torch.cat(found)


def _r2(error: np.ndarray, spread: np.ndarray, offset: np.ndarray, n: np.ndarray) -> np.ndarray:
    """NaN for a unit that never varies."""
    variance = spread - offset**2 / n
    return 1 - error / np.where(variance > 1e-6 * spread, variance, np.nan)


def _shortest(
    named: list[Condition], holds: Bool[np.ndarray, "condition n"], path: list[tuple[int, bool]]
) -> list[tuple[int, bool]]:
    """The same tokens in fewer words: "c3 not empty and c3 not mine" is "c3 yours"."""

    def tokens(steps: list[tuple[int, bool]]) -> np.ndarray:
        return np.all([holds[index] == answer for index, answer in steps], axis=0)

    wanted = tokens(path)
    for subject in dict.fromkeys(named[index].subject for index, answer in path if not answer):
        alike = (i for i, each in enumerate(named) if each.subject == subject)
        rest = [step for step in path if named[step[0]].subject != subject]
        shorter = ([*rest, (index, True)] for index in alike)
        path = next((steps for steps in shorter if np.array_equal(tokens(steps), wanted)), path)
    for step in [*path]:
        if (rest := [x for x in path if x != step]) and np.array_equal(tokens(rest), wanted):
            path = rest
    return path


def _said(named: list[Condition], path: list[tuple[int, bool]]) -> str:
    return " and ".join(named[index].said(answer) for index, answer in path) or "always"


def _stand_ins(
    model: Hookable,
    games: inputs.Games,
    data: Conditions,
    point: Point,
    rows: np.ndarray,
    groups: np.ndarray,
    trees: Trees,
    mean: Tensor,
) -> pd.DataFrame:
    """The KL is from the truth where a world knows it, and otherwise from the intact model."""
    served, tally = batches(model, data.text, rows), stats.Tally()
    decodes = getattr(point.via, "decodes", True)
    if not (decodes and predicts_tokens(model, served[0], point)):
        return pd.DataFrame(columns=["arm", "value", "low", "high"])

    def predicted(batch: Batch, at: Tensor, units: Tensor | None) -> Float[Tensor, "n vocab"]:
        def stand_in(acts: Tensor) -> Tensor:
            new = acts.flatten(2).clone()
            new[at] = new[at] if units is None else units.to(new)
            return new.view_as(acts)

        with hooked(model, {point: stand_in}):
            return precise(batch.run(model)[at]).log_softmax(-1).cpu()

    for batch in with_progress(served, "testing the rules"):
        own = batch.rows.numpy()
        at, holds = (batch.packed(torch.from_numpy(x[own])) for x in (data.known, data.holds))
        log_q = [predicted(batch, at, units) for units in (None, trees(holds[at]), mean)]
        truth = evaluation.true_probabilities(model, games, own)
        p = log_q[0].exp() if truth is None else batch.packed(truth[:, : data.known.shape[1]])[at]
        kl = [(p.xlogy(p) - (p * x[:, : p.shape[1]]).where(p > 0, 0)).sum(1) for x in log_q]
        tally.add(groups[own[at.nonzero()[:, 0]]], kl=torch.stack(kl, 1), n=torch.ones(len(p)))
    table = stats.table(tally["kl"], tally["n"][:, None], {"arm": ["intact", "trees", "means"]})
    intact, with_trees, with_means = tally["kl"].T
    if with_means.sum() > intact.sum() and stats.differ(with_means, intact):
        table.loc[3] = ["recovered", *stats.ratio(with_means - with_trees, with_means - intact)]
    return table
