"""What the Othello worlds share, whichever tokens they have for their moves."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from mwi.worlds.base import Episodes, World, as_array
from mwi.worlds.othello.variants import CLASSES, Variant

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

OF_SQUARES = {
    "board": CLASSES,
    "colour": ("empty", "black", "white"),
    "flipped": ("not flipped", "flipped"),
    "played": ("not played", "played"),
}
"""The labels that have a class for each square."""


class BoardWorld(World):
    """Board edits, the report and the explorer work on any of these."""

    size: int
    squares: tuple[str, ...]
    variants: tuple[str, ...]
    pages = "othello"

    def parse(self, text: str) -> list[int]:
        """Return the tokens of a `text` that names them, or that is a transcript such as "F5D6"."""
        if all(name in self.vocab for name in text.split()):
            return super().parse(text)
        return self.from_tokens(text).tokens[0].tolist()

    def plot(self, values: ArrayLike, *, titles: Sequence[str] | None = None) -> Figure:
        """Draw a number for each square as a board, and return the plotly figure.

        Args:
            values: One for each square, as `[square]` or `[row, column]`; or one for each token,
                such as logits. With one more axis in front, up to 64 boards are drawn on one scale.
            titles: A name for each board.
        """
        import pandas as pd

        from mwi.viz.squares import boards

        array, grid = as_array(values).astype(float), (self.size, self.size)
        array = np.atleast_2d(
            array.reshape(*array.shape[:-2], -1) if array.shape[-2:] == grid else array
        )
        names = {len(self.vocab): self.vocab, len(self.squares): self.squares}.get(array.shape[-1])
        if names is None or array.ndim > 2 or not 1 <= len(array) <= 64:
            raise ValueError(
                f"the values have shape {np.shape(as_array(values))}; give {len(self.squares)} for "
                f"the squares or {len(self.vocab)} for the tokens, for up to 64 boards"
            )
        if titles is None:
            titles = [""] if len(array) == 1 else [*map(str, range(len(array)))]
        if len({*titles}) != len(array) or len(titles) != len(array):
            raise ValueError(f"give a different title for each of the {len(array)} boards")
        index = pd.MultiIndex.from_product([[*titles], names], names=["board", "feature"])
        return boards(
            pd.DataFrame({"value": array.ravel()}, index).reset_index(), by="board", title=""
        )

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
