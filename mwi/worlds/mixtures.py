"""A world that draws each game from one of several others, with the exact posterior over them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from scipy.special import softmax

from mwi.choices import require_one_of
from mwi.worlds.arrays import check_sample
from mwi.worlds.base import FIT_SEED, Episodes, Target, World

_MAX_GAMES = 1_000_000
_GAMES_FOR_FIRST_TOKENS = 20_000
_OWN_LABELS = ("variant", "posterior")


def name_of(names: Sequence[str], weights: Collection[float]) -> str:
    if len(set(weights)) == 1:
        return "+".join(names)
    written = (np.format_float_positional(float(weight), trim="-") for weight in weights)
    return "+".join(f"{name}:{weight}" for name, weight in zip(names, written, strict=True))


def agreed(
    labels: Sequence[Shaped[np.ndarray, "game pos *feature"]],
    candidates: Bool[np.ndarray, "variant game pos"],
    blank: float = -1,
) -> tuple[Shaped[np.ndarray, "game pos *feature"], Bool[np.ndarray, "game pos"]]:
    """Each position's label where its candidate variants agree, else `blank`; and that mask."""
    values, mask = labels[0].copy(), candidates.sum(0) > 0
    for label, candidate in zip(labels[1:], candidates[1:], strict=True):
        values[candidate] = label[candidate]
    for label, candidate in zip(labels[:-1], candidates[:-1], strict=True):
        mask &= ~candidate | (values == label).all(axis=tuple(range(2, values.ndim)))
    values[~mask] = blank
    return values, mask


class Mixture(World):
    """Its games are as long as those of its shortest variant."""

    def __init__(self, weights: Mapping[World, float]) -> None:
        first = next(iter(weights))
        for part in weights:
            if tuple(part.vocab) != tuple(first.vocab):
                raise ValueError(f"cannot mix {first.name} and {part.name}: their tokens differ")
            if not part.has_exact_probs:
                raise ValueError(f"cannot mix {part.name}: a posterior needs its next_token_probs")
        self._parts, self.variants = [*weights], tuple(part.name for part in weights)
        self.prior = np.array([*weights.values()]) / sum(weights.values())
        self.name = name_of(self.variants, weights.values())
        self.vocab, self.padding = first.vocab, first.padding
        self.n_ctx = min(part.n_ctx for part in weights)
        self.label_names = (*_OWN_LABELS, *filter(self._is_shared, first.label_names))

    def sample(self, n: int, seed: int = 0) -> Episodes:
        check_sample(n, seed, _MAX_GAMES, "games")
        rng = np.random.default_rng(seed)
        variant = rng.choice(len(self.prior), n, p=self.prior)
        tokens, mask = np.zeros((n, self.n_ctx), np.int64), np.zeros((n, self.n_ctx), bool)
        for index, (part, firsts) in enumerate(zip(self._parts, self._firsts, strict=True)):
            # The first token is drawn here, and the variant's own games supply what follows. So
            # the posterior is exact also where `firsts` are only frequencies.
            rows = np.flatnonzero(variant == index)
            wanted, size = rng.choice(len(firsts), len(rows), p=firsts), 2 * len(rows) + 16
            while len(rows):
                games = part.sample(min(size, _MAX_GAMES), int(rng.integers(2**62, 2**63)))
                source = _matched(wanted, games.tokens[:, 0])
                found, width = source >= 0, min(games.mask.shape[1], self.n_ctx)
                tokens[rows[found], :width] = games.tokens[source[found], :width]
                mask[rows[found], :width] = games.mask[source[found], :width]
                rows, wanted, size = rows[~found], wanted[~found], 2 * size
                if len(rows) and size > 4 * _MAX_GAMES:
                    token = self.vocab[wanted[0]]
                    raise ValueError(
                        f"{part.name} gives {token!r} a chance to start, and never does"
                    )
        return Episodes(self, tokens, mask, variant)

    def from_tokens(self, tokens: ArrayLike) -> Episodes:
        """Games from tokens or from text. One that no variant can make is an error."""
        self._beliefs(games := super().from_tokens(tokens))
        return games

    def first_token_probs(self) -> Float[np.ndarray, " vocab"]:
        return self.prior @ self._firsts

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        posterior, probs, _ = self._beliefs(games)
        return np.einsum("gpv,vgpt->gpt", posterior, probs)

    def target(
        self, games: Episodes, name: str, *, variant: str | None = None, **options: Any
    ) -> Target:
        """A variant's own label follows the variant that made the game, or the one named."""
        require_one_of(name, self.label_names, "label")
        if name in _OWN_LABELS and (options or variant is not None):
            raise ValueError(f"the label {name!r} has no option {next(iter(options), 'variant')!r}")
        posterior, _, possible = self._beliefs(games)
        if name == "posterior":
            return Target(posterior, games.mask, "distributions", self.variants)

        indices = np.arange(len(self._parts))[:, None]
        if variant is not None:
            require_one_of(variant, self.variants, "variant")
            chosen = indices == self.variants.index(variant)
        elif games.variant is not None and games.world.name == self.name:
            chosen = indices == games.variant
        else:
            chosen = (possible == games.mask).all(2) & (self.prior[:, None] > 0)
        candidates = chosen[..., None] & possible
        if name == "variant":
            each = [np.full(games.mask.shape, index) for index in range(len(self._parts))]
            return Target(*agreed(each, candidates), "classes", self.variants)

        own = [
            part.target(Episodes(part, games.tokens * fits, fits), name, **options)
            for part, fits in zip(self._parts, possible, strict=True)
        ]
        kind, blank = (np.int64, -1) if own[0].kind == "classes" else (float, np.nan)
        values, mask = agreed([target.values.astype(kind) for target in own], candidates, blank)
        mask &= ~(candidates & ~np.array([target.mask for target in own])).any(0)
        return replace(own[0], values=values, mask=mask)

    def loss_weights(self, games: Episodes) -> Float[np.ndarray, "game pos"]:
        return np.mean([part.loss_weights(games) for part in self._parts], axis=0)

    def variant_worlds(self) -> Mapping[str, World]:
        return dict(zip(self.variants, self._parts, strict=True))

    def includes_world(self, other: World) -> bool:
        return other.variant_worlds().keys() <= {*self.variants} or other.name in self.variants

    def definition(self) -> dict[str, Any] | None:
        return {k: v for part in self._parts for k, v in (part.definition() or {}).items()} or None

    @cached_property
    def _firsts(self) -> Float[np.ndarray, "variant vocab"]:
        found = []
        for part in self._parts:
            if (chances := part.first_token_probs()) is None:
                firsts = part.sample(_GAMES_FOR_FIRST_TOKENS, FIT_SEED).tokens[:, 0]
                chances = np.bincount(firsts, minlength=len(self.vocab))
            found.append(chances / np.sum(chances))
        return np.array(found)

    def _is_shared(self, label: str) -> bool:
        """Whether every variant has a label of this name, in one form."""
        if label in _OWN_LABELS or not all(label in part.label_names for part in self._parts):
            return False
        targets = (part.sample(1, FIT_SEED).target(label) for part in self._parts)
        return len({(t.kind, (*t.names,), (*t.features,), t.values.shape[2:]) for t in targets}) < 2

    def _beliefs(
        self, games: Episodes
    ) -> tuple[
        Float[np.ndarray, "game pos variant"],
        Float[np.ndarray, "variant game pos vocab"],
        Bool[np.ndarray, "variant game pos"],
    ]:
        """The posterior, each variant's own prediction, and where each is still possible."""
        if tuple(games.world.vocab) != tuple(self.vocab):
            raise ValueError(f"these games are from {games.world.name}, not {self.name}")
        tokens = games.tokens * games.mask
        probs = np.stack([*map(_own_probs, self._parts, self._firsts, [games] * len(self._parts))])
        later = np.take_along_axis(probs[:, :, :-1], tokens[None, :, 1:, None], 3)[..., 0]
        chances = np.concatenate([self._firsts[:, tokens[:, :1]], later], 2)
        possible = np.logical_and.accumulate((chances > 0) & games.mask, axis=2)
        if (lost := games.mask & ~possible[self.prior > 0].any(0)).any():
            game, pos = np.argwhere(lost)[0]
            raise ValueError(
                f"game {game}, position {pos}: no variant of {self.name} allows "
                f"{self.vocab[tokens[game, pos]]!r} there"
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            joint = (
                np.log(np.where(possible, chances, 0)).cumsum(2) + np.log(self.prior)[:, None, None]
            )
            posterior = np.where(games.mask, softmax(joint, axis=0), 0)
        return np.moveaxis(posterior, 0, 2), np.where(possible[..., None], probs, 0), possible


def _own_probs(
    part: World, firsts: Float[np.ndarray, " vocab"], games: Episodes
) -> Float[np.ndarray, "game pos vocab"]:
    """A variant's predictions. Past a token that it rules out, they mean nothing."""
    tokens = games.tokens * games.mask
    try:
        with np.errstate(all="ignore"):
            return part.next_token_probs(Episodes(part, tokens, games.mask))
    except ValueError:  # it refuses such games, so it is shown each only as far as it allows it
        probs = np.zeros((*tokens.shape, len(firsts)))
    rows = np.flatnonzero(firsts[tokens[:, 0]])
    for pos in range(tokens.shape[1]):
        if pos:
            rows = rows[probs[rows, pos - 1, tokens[rows, pos]] > 0]
        if len(rows := rows[games.mask[rows, pos]]):
            so_far = Episodes(part, tokens[rows, : pos + 1], games.mask[rows, : pos + 1])
            probs[rows, pos] = part.next_token_probs(so_far)[:, -1]
    return probs


def _matched(
    wanted: Int[np.ndarray, " n"], offered: Int[np.ndarray, " m"]
) -> Int[np.ndarray, " n"]:
    """For each wanted token, a place where it is offered that no other takes, or else -1."""
    source = np.full(len(wanted), -1)
    for token in np.unique(wanted):
        asking = np.flatnonzero(wanted == token)
        places = np.flatnonzero(offered == token)[: len(asking)]
        source[asking[: len(places)]] = places
    return source
