"""Does the model use the board that a probe reads? Edit it, and see whether the moves follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable
from mwi.hooks.probes.probe import Probe
from mwi.hooks.steering.interventions import STRENGTH, run_arms, towards
from mwi.hooks.steering.responses import check_comparable
from mwi.inputs import prompts
from mwi.inputs.batches import games_per_batch
from mwi.results import Panel, Result
from mwi.worlds.base import Episodes
from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.variants import CLASSES, EMPTY, MINE, YOURS, Variant

KINDS = ("flip", "place", "remove")
NEUTRAL = "same legal moves"
ARMS = ("no edit", "random direction", "probe")
_FIRST_POS = 4
_TRIES_PER_CASE = 20


@dataclass(frozen=True, eq=False)
class Case:
    """One square changed on the board after position `pos` of a game."""

    kind: str
    game: int
    pos: int
    square: int
    boards: Int[np.ndarray, "2 square"]
    legal: Bool[np.ndarray, "2 vocab"]
    """Like `boards`: before the edit, then after."""
    rules: Variant


@dataclass(frozen=True, eq=False, repr=False)
class EditScore(Result):
    """How well a model's moves follow edits of the board inside it. `score_edits` returns it.

    Where the edited board has k legal moves, an edit's *error* counts the illegal moves among the
    model's k likeliest, and the legal moves that are missing from them.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> score = mwi.score_edits(model, probe, mwi.world("classic-6x6").sample(10), n=9)
        >>> score.error_removed > 0.5
        True

    Guide: [editing Othello boards](steering.md#othello-boards).
    """

    _cases: list[Case]
    _probs: Float[np.ndarray, "case arm vocab"]
    _arms: tuple[str, ...]

    @cached_property
    def df(self) -> pd.DataFrame:
        """For each kind of edit and each arm: mean `error`, and the share of it `removed`.

        The kind "all" pools the edits that change the legal moves.
        """
        legal = np.array([case.legal[1] for case in self._cases])[:, None]
        ranks = (-self._probs).argsort(-1, kind="stable").argsort(-1)
        errors = ((ranks < legal.sum(-1, keepdims=True)) != legal).sum(-1)
        kinds = np.array([case.kind for case in self._cases])
        groups = {"all": kinds != NEUTRAL} | {kind: kinds == kind for kind in (*KINDS, NEUTRAL)}
        member = np.stack(list(groups.values()), axis=1)[..., None]

        _, game = np.unique([case.game for case in self._cases], return_inverse=True)
        totals, counts = np.zeros((2, game.max() + 1, len(groups), len(self._arms)))
        np.add.at(totals, game, member * errors[:, None])
        np.add.at(counts, game, member)
        axes, unedited = {"kind": list(groups), "arm": self._arms}, totals[..., :1]
        error = stats.table(totals, counts, axes)
        removed = stats.table(unedited - totals, unedited, axes)
        error["cases"] = removed["cases"] = counts.sum(0).astype(int).ravel()
        removed = removed[(removed["kind"] != NEUTRAL) & (removed["arm"] != ARMS[0])]
        return stats.stack({"error": error, "removed": removed}, "metric")

    @property
    def error_removed(self) -> float:
        """The share of the no-edit error that the probe's edit removes."""
        rows = self.df.query("metric == 'removed' and kind == 'all' and arm == 'probe'")
        return float(rows["value"].item())

    @property
    def caption(self) -> str:
        return (
            "The wrong or missing moves on an edited board (error), over the edits that change the "
            "legal moves, and the share of the unedited model's error that each arm takes away "
            "(removed). The random direction is a control as long as the probe's edit."
        )

    def _figure(self) -> Panel:
        errors, about = self.df[self.df["metric"] == "error"], "The error, by kind of edit."
        return results.bars("figure", about, errors, x="kind", by="arm", y="wrong or missing moves")

    def _summary(self) -> pd.DataFrame:
        return self.df.query("kind == 'all'").drop(columns="kind")


class NoEditsError(ValueError):
    """The games offer no edit that changes the legal moves."""


@tool
def score_edits(
    model: Hookable,
    probe: Probe,
    games: inputs.Games,
    *,
    n: int = 300,
    strength: float = STRENGTH,
    seed: int = 0,
    others: Mapping[str, Probe] | None = None,
) -> EditScore:
    """Test whether a model uses the Othello board that a probe reads, by editing that board.

    Each edit flips, places or removes one disc inside the model with `intervene`. The model is then
    scored on the legal moves of the edited board. The same cases are run with no edit, and with a
    random direction as long as the edit.

    Args:
        model: A model of Othello.
        probe: A linear or logistic probe of its board.
        games: The games whose positions are edited.
        n: About how many edits to draw that change the legal moves. A third as many that do not are
            drawn too, to show any harm done.
        strength: As for `intervene`.
        seed: Of the edits and of the random directions.
        others: More probes by name, such as another variant's. Each drives the same edits.

    Returns:
        An `EditScore`.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> score = mwi.score_edits(model, probe, mwi.world("classic-6x6").sample(10), n=9)
        >>> score.df["arm"].unique().tolist()
        ['no edit', 'random direction', 'probe']

    Guide: [Othello boards](steering.md#othello-boards).
    """
    games = prompts.as_episodes(model, games)
    world = games.world
    if not isinstance(world, BoardWorld) or (probe.names, probe.features) != (
        CLASSES,
        world.squares,
    ):
        raise ValueError(f"board edits need Othello games and their board's probe, not {probe}")
    if n < 1:
        raise ValueError(f"n is {n}; it must be 1 or more")
    if set(others := others or {}) & set(ARMS):
        raise ValueError(f"the other probes need other names than {', '.join(ARMS)}")
    check_comparable(model, probe, others)
    probes, arms = {"probe": probe, **others}, (*ARMS, *others)
    seen = np.all([each._seen.numpy() for each in probes.values()], axis=0)
    tokens = prompts.fitted(model, games).tokens
    rng = np.random.default_rng(seed)
    cases = _draw(world, games, tokens.shape[1], seen, n, rng)

    order = np.argsort([case.pos for case in cases])  # short prefixes then share short batches
    probs = np.empty((len(cases), len(arms), len(world.vocab)), dtype=np.float32)
    for rows in inputs.row_batches(len(cases), games_per_batch(model, tokens.shape[1]), "editing"):
        chosen = [cases[i] for i in order[rows]]
        batch = tokens[[case.game for case in chosen]].to(inputs.device(model))
        probs[order[rows]] = _predict(model, probes, batch, chosen, strength, rng).cpu().numpy()
    return EditScore(cases, probs, arms)


def _draw(
    world: BoardWorld,
    games: Episodes,
    n_pos: int,
    seen: Bool[np.ndarray, "square class"],
    n: int,
    rng: np.random.Generator,
) -> list[Case]:
    """Uniform edits of uniform prefixes, among those that the probe has a direction for."""
    room = dict.fromkeys((*KINDS, NEUTRAL), -(-n // len(KINDS)))
    cases: list[Case] = []
    for attempt in range(_TRIES_PER_CASE * (n + 10)):
        if not any(room.values()):
            break
        kind, index = KINDS[attempt % len(KINDS)], int(rng.integers(len(games)))
        game = games[index]
        n_scored = min(n_pos, int(game.mask.sum()) - 1)
        if n_scored <= _FIRST_POS or not (room[kind] or room[NEUTRAL]):
            continue
        pos = int(rng.integers(_FIRST_POS, n_scored))
        variant = world._variant_of(game)
        board = game.labels("board", variant=variant.name)[0, pos]
        eligible = np.flatnonzero((board == EMPTY) == (kind == "place"))
        if not eligible.size:  # a full board, before the passes that end a game
            continue
        square = int(rng.choice(eligible))
        boards = np.stack([board, board])
        flipped, placed = MINE + YOURS - board[square], rng.choice([MINE, YOURS])
        boards[1, square] = {"flip": flipped, "place": placed, "remove": EMPTY}[kind]
        legal = world._legal_on(variant, boards)
        case = Case(kind, index, pos, square, boards, legal, variant)
        if (legal[0] == legal[1]).all():
            case = replace(case, kind=NEUTRAL)
        if room[case.kind] and seen[square, boards[1, square]]:
            room[case.kind] -= 1
            cases.append(case)
    if all(case.kind == NEUTRAL for case in cases):
        raise NoEditsError(f"no board to edit: it takes a game of more than {_FIRST_POS + 1} moves")
    return cases


def _predict(
    model: Hookable,
    probes: Mapping[str, Probe],
    tokens: Int[Tensor, "case pos"],
    cases: list[Case],
    strength: float,
    rng: np.random.Generator,
) -> Float[Tensor, "case arm vocab"]:
    pos, squares = [case.pos for case in cases], [case.square for case in cases]
    to = [int(case.boards[1, case.square]) for case in cases]
    shifts = {name: towards(probe, squares, to, strength) for name, probe in probes.items()}
    with inputs.without_dropout(model):
        output, each = partial(model, tokens[:, : max(pos) + 1]), np.array(pos)[:, None]
        where = each == np.arange(max(pos) + 1)
        arms = run_arms(model, output, probes["probe"].site, shifts, where, None, rng)
    logits = torch.stack([arm[range(len(cases)), pos] for arm in arms.values()], dim=1)
    if logits.isnan().any():
        raise ValueError("the model's logits are NaN, with an edit or without")
    return logits.float().softmax(-1)
