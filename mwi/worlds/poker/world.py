"""The world `holdem`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from mwi.choices import require_one_of
from mwi.worlds.arrays import check_sample, padded, token_array
from mwi.worlds.base import Episodes, Target, World
from mwi.worlds.poker import cards, grammar, labels, observer, simulate, vocab
from mwi.worlds.poker.betting import BIG_BLIND, SMALL_BLIND
from mwi.worlds.poker.observer import N_BUCKETS
from mwi.worlds.poker.policy import POLICY
from mwi.worlds.poker.vocab import N_CTX, VOCAB

MAX_GAMES = 1_000_000
_MAX_NUMBERS = 2**30
BUCKETS = tuple(f"{b / N_BUCKETS:.3f} to {(b + 1) / N_BUCKETS:.3f}" for b in range(N_BUCKETS))

_HOLDING = re.compile(r"(?:d dh p(\d)|p(\d) sm) ([2-9TJQKA][cdhs])([2-9TJQKA][cdhs])")
_BELIEF_OPTIONS = ("everywhere", "betting", "multiway")
_OPTIONS = {
    "category": ("everywhere",),
    "equity": ("everywhere",),
    "belief": _BELIEF_OPTIONS,
    "belief_buckets": _BELIEF_OPTIONS,
    "posterior_equity": ("everywhere",),
    "revealed_equity": (),
}
_LOSS_WEIGHTS = {"hero": 1.0, "rival": 2.0, "outcome": 0.5, "shown": 0.1, "forced": 0.05}
"""By what comes next. Cards as they are dealt, and the header, carry no loss."""
_KINDS = {
    "hero": "own actions",
    "rival": "rivals' actions",
    "outcome": "outcomes",
    "shown": "cards shown",
    "forced": "forced tokens",
}

_LAPTOP = {
    "steps": 10_000,
    "games_per_step": 48,
    "n_layers": 5,
    "d_model": 128,
    "d_mlp": 384,
    "muon_rate": 0.004,
    "adam_rate": 0.004,
    "weight_decay": 0.05,
    "curriculum_share": 0,
    "telling_share": 0.8,
    "shard_tokens": 768,
}
_TINY_SHAPE = {"n_layers": 3, "n_heads": 4, "d_model": 64, "d_mlp": 192}
_PRESETS = {
    "tiny": _LAPTOP | _TINY_SHAPE | {"steps": 700, "games_per_step": 32},
    "short": _LAPTOP | {"steps": 3000},
    "laptop": _LAPTOP,
}


def built_in(name: str) -> Holdem:
    return Holdem()


@dataclass(frozen=True, eq=False, repr=False)
class Hands(Episodes):
    """Episodes that keep the whole hand behind each view, as tokens lose cards and amounts."""

    _sources: Shaped[np.ndarray, " game"] | None = None
    """The simulator's records, or the fields of PHH files."""

    def _select(self, rows: Any) -> Hands:
        sources = None if self._sources is None else self._sources[rows]
        return replace(super()._select(rows), _sources=sources)


class Holdem(World):
    vocab = VOCAB
    label_names = tuple(_OPTIONS)
    name = "holdem"
    n_ctx = N_CTX
    pages = "poker"

    def sample(self, n: int, seed: int = 0) -> Hands:
        """Draw `n` hands. The first hands of a seed are the same whatever `n` is."""
        check_sample(n, seed, MAX_GAMES, "hands")
        records, tokens = simulate.hands(n, seed)
        return Hands(self, tokens, tokens != vocab.PAD, _sources=records)

    def from_tokens(self, tokens: ArrayLike) -> Hands:
        """Hands from tokens padded with 0, or from text such as `"N2 S100 AT1 As Ks P2 R100"`."""
        array = token_array(_from_text(tokens), len(self.vocab))
        for game, row in enumerate(array):
            try:
                grammar.check(np.trim_zeros(row, "b").tolist() or [vocab.PAD])
            except ValueError as error:
                raise ValueError(f"game {game}, {error}") from None
        return Hands(self, array, array != vocab.PAD)

    def read(
        self,
        path: str | os.PathLike[str],
        *,
        skip_invalid: bool = False,
        seat: int | Literal["all"] | None = None,
    ) -> Hands:
        """Hands from a `.phh` or `.phhs` file, or a folder of them, as PHH's `p<seat>` sees them.

        By default that is the first seat whose cards are known; `"all"` takes each such seat.
        """
        from mwi.worlds.poker.io import reading

        tokens, origins, sources, skipped = reading.read(
            Path(path).expanduser(), seat, skip_invalid
        )
        return Hands(self, tokens, tokens != vocab.PAD, None, origins, skipped, sources)

    def write(self, games: Episodes, path: str | os.PathLike[str]) -> None:
        """Write the whole hands behind `games`, all seats' cards included, as `.phh` or `.phhs`."""
        from mwi.worlds.poker.io import writing

        if not isinstance(games, Hands) or games._sources is None:
            raise ValueError("tokens lose cards and amounts; write hands that were sampled or read")
        writing.write(games._sources, Path(path).expanduser())

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        """Exact heads-up. At a larger table the rivals' cards are taken as independent."""
        return observer.observe(self._tokens(games))[0]

    def target(self, games: Episodes, name: str, **options: Any) -> Target:
        """A label's values wherever the tokens tell them, masked to the token that it is read at.

        That is a rival's actor token for the beliefs and `ME` for the rest, unless `everywhere`.
        """
        require_one_of(name, _OPTIONS, "label")
        if extra := sorted(options.keys() - {*_OPTIONS[name]}):
            raise ValueError(f"the label {name!r} has no option {extra[0]!r}")
        tokens = self._tokens(games)
        if name == "revealed_equity":
            found = labels.revealed_equity(tokens, _holdings(games))
            return Target(found, ~np.isnan(found), "numbers")
        read_at = vocab.is_rival(tokens) if name.startswith("belief") else tokens == vocab.ME
        read_at |= options.get("everywhere", False)
        if name == "category":
            found = labels.category(tokens)
            return Target(found, read_at & (found >= 0), "classes", cards.CATEGORIES)
        if not name.startswith("belief"):
            found = (labels.uniform_equity if name == "equity" else labels.posterior_equity)(tokens)
            return Target(found, read_at & ~np.isnan(found), "numbers")

        names = cards.HOLDING_NAMES if name == "belief" else BUCKETS
        if tokens.size * len(names) > _MAX_NUMBERS:
            most = _MAX_NUMBERS // (len(names) * tokens.shape[1])
            raise ValueError(f"{name} would need over 4 GB; take at most {most:,} hands at a time")
        betting, multiway = options.get("betting", True), options.get("multiway", False)
        found = labels.belief(tokens, len(names), betting=betting, multiway=multiway)
        return Target(found, read_at & ~np.isnan(found[..., 0]), "distributions", names)

    def _tokens(self, games: Episodes) -> Int[np.ndarray, "game pos"]:
        if games.world.vocab != self.vocab:
            raise ValueError(f"these games are from {games.world.name}, not {self.name}")
        return games.tokens * games.mask

    def sample_to_show(self, n: int, seed: int) -> Episodes:
        """Hands of two, with some betting to go by."""
        hands = self.sample(10 * n, seed)
        return hands[hands.target("belief_buckets").mask.sum(1) >= 3][:n]

    def probs_hold_for(self, games: Episodes) -> bool:
        return games.origins is None  # real players have policies of their own

    def loss_weights(self, games: Episodes) -> Float[np.ndarray, "game pos"]:
        rows = next_kinds(self._tokens(games))
        return np.select([rows[kind] for kind in _LOSS_WEIGHTS], [*_LOSS_WEIGHTS.values()])

    def token_kinds(self, games: Episodes) -> Mapping[str, Int[np.ndarray, "game pos"]]:
        """For actions, the six rows are before or after the flop, by 0, 1 or more bets so far."""
        tokens = self._tokens(games)
        bets = ((tokens > vocab.ACTION + 1) & (tokens < vocab.SHOW)).cumsum(1)
        dealt = np.maximum.accumulate(bets * vocab.is_card(tokens), axis=1)
        row = 3 * (vocab.streets(tokens) > 0) + np.minimum(bets - dealt, 2)
        return {
            _KINDS[kind]: np.where(mask, row if kind in ("hero", "rival") else 0, -1)
            for kind, mask in next_kinds(tokens).items()
        }

    def sample_revealing(self, n: int, seed: int, first_share: float) -> Episodes:
        tokens = simulate.hands(n, seed, lively=True)[1]
        return Episodes(self, tokens, tokens != vocab.PAD)

    def token_parts(self) -> tuple[Float[np.ndarray, "vocab _"], ...]:
        card = np.arange(len(VOCAB))[:, None] - vocab.CARD
        ranks = card // 4 == np.arange(13)
        suits = (card % 4 == np.arange(4)) & ranks.any(1)[:, None]
        return ranks.astype(np.float32), suits.astype(np.float32)

    def augment_games(self, games: Episodes, rng: np.random.Generator) -> Episodes:
        suits = rng.permuted(np.tile(np.arange(4), (len(games), 1)), axis=1)
        suit = (games.tokens - vocab.CARD) % 4
        moved = games.tokens - suit + np.take_along_axis(suits, suit, 1)
        return replace(games, tokens=np.where(vocab.is_card(games.tokens), moved, games.tokens))

    def read_for_training(
        self, path: str | os.PathLike[str], *, skip_invalid: bool = False
    ) -> Hands:
        return self.read(path, skip_invalid=skip_invalid, seat="all")

    def training_presets(self) -> Mapping[str, Mapping[str, Any]]:
        return _PRESETS

    def card_fields(self) -> dict[str, Any]:
        return {"blinds": [SMALL_BLIND, BIG_BLIND], "policy": POLICY._asdict()}

    def card_notes(self, settings: Mapping[str, Any]) -> list[str]:
        telling_share = settings["telling_share"]
        weights = ", ".join(f"{kind} {weight:g}" for kind, weight in _LOSS_WEIGHTS.items())
        revealing = (
            f"{telling_share:.0%} of hands were mostly heads-up, with fewer folds and all-ins than "
            "the policy's; in three quarters of those, the board and some of the hero's cards came "
            "from a stripped deck. The targets still assume the policy."
        )
        return [
            "A card's embedding is the sum of its rank's, its suit's and its own, and the first "
            "layer starts out attending to cards of the same rank or suit. Both are priors.",
            f"The header and the deal carry no loss. The other tokens weigh: {weights}.",
            *([revealing] if telling_share else []),
        ]


def next_kinds(tokens: Int[np.ndarray, "game pos"]) -> dict[str, np.ndarray]:
    """Masks of the positions before each kind of token that is not dealt."""
    shown, rival = vocab.from_show_on(tokens), vocab.is_rival(tokens)
    n_cards = (vocab.is_card(tokens) | (tokens == vocab.MUCK)).cumsum(1)
    dealt = n_cards >= 2 + np.take(simulate.DEALT, vocab.streets(tokens), mode="clip")
    after_rival = np.roll(rival, 1, axis=1) & vocab.is_card(tokens)
    kinds = {
        "hero": tokens == vocab.ME,
        "rival": rival & ~shown,
        "outcome": tokens == vocab.SHOW,
        "shown": shown & (rival | after_rival),
    }
    going_on = dealt & (tokens != vocab.PAD) & (tokens != vocab.END)
    return kinds | {"forced": going_on & ~np.any(list(kinds.values()), axis=0)}


def _holdings(games: Episodes) -> Int[np.ndarray, "game seat"]:
    """Each seat's holding where the whole hand tells it, and otherwise -1."""
    from mwi.worlds.poker.io import writing

    found, sources = np.full((len(games), vocab.MAX_SEATS), -1), getattr(games, "_sources", None)
    for row, fields in zip(found, () if sources is None else writing.fields(sources), strict=False):
        for entry in fields["actions"]:
            if told := _HOLDING.match(" ".join(entry.split()).replace("10", "T")):
                first, second = map(cards.NAMES.index, told.groups()[2:])
                row[int(told[1] or told[2]) - 1] = cards.HOLDING[first, second]
    return found


def _from_text(tokens: Any) -> Any:
    lines = [tokens] if isinstance(tokens, str) else tokens
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        return tokens
    hands = [line.split() for line in lines]
    for game, words in enumerate(hands):
        for pos, word in enumerate(words):
            if word not in vocab.TOKEN:
                raise ValueError(f"game {game}, position {pos}: {word!r} is no token of holdem")
    return padded([[vocab.TOKEN[word] for word in words] for words in hands])
