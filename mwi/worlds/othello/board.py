"""What the Othello worlds share, whichever tokens they have for their moves."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from jaxtyping import Bool, Int

from mwi.worlds.base import Episodes, World
from mwi.worlds.othello.variants import Variant


class BoardWorld(World):
    """Board edits, the report and the explorer work on any of these."""

    size: int
    squares: tuple[str, ...]
    variants: tuple[str, ...]

    @abstractmethod
    def _drawn(self) -> list[Variant]:
        """The rules of each variant that games are drawn from."""

    @abstractmethod
    def _variant_of(self, game: Episodes) -> Variant:
        """The variant that made one game or, if its tokens cannot tell, the first that may have."""

    @abstractmethod
    def _move_tokens(self, rules: Variant) -> Int[np.ndarray, " move"]:
        """The token of each square, and then of the pass. It is padding where there is none."""

    @abstractmethod
    def _legal_on(
        self, rules: Variant, boards: Int[np.ndarray, "n square"]
    ) -> Bool[np.ndarray, "n vocab"]:
        """The tokens that may come next on any boards, reachable or not."""

    @abstractmethod
    def _black_moved(self, games: Episodes) -> Bool[np.ndarray, "game pos"]:
        """Whether Black made the move at each position."""
