"""A user's own variant of Othello."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from mwi.worlds import registry
from mwi.worlds.othello.rule_sets import COMPASS, USUAL_START, compose
from mwi.worlds.othello.world import Othello


def othello_variant(
    name: str,
    *,
    directions: Iterable[str] = COMPASS,
    legal: str | Callable[..., Any] = "run",
    effect: str | Callable[..., Any] = "flip",
    start: Sequence[str | Sequence[str]] = USUAL_START,
    tokens: Callable[[int, int], int] | None = None,
) -> Othello:
    """Define a variant of Othello, whose name then works wherever `"classic"` does.

    A *run* is a line of opposing discs that starts beside the new disc and ends at one of the
    mover's. The defaults are Classic's rules. A model's card stores the rules, so its checkpoint
    opens anywhere. That is not so if one of them is a function: then make this call first.

    Args:
        name: Letters, digits, `_` and `-`. It replaces an earlier variant of that name, and lasts
            as long as the Python process. It takes the suffix `-6x6`, and mixes by `+`.
        directions: The ways to look from the new disc, of `"n"`, `"ne"`, `"e"`, `"se"`, `"s"`,
            `"sw"`, `"w"` and `"nw"`. North is towards row 1, and east towards column h.
        legal: An empty square is legal if it has a `"run"`, or if one of the mover's discs is next
            to it (`"touch"`), in one of the directions. Or a function `legal(board)` that returns
            true or false for each square. `board[row, column]` is a numpy array, with 0 for an
            empty square, 1 for the mover's disc and 2 for the other side's.
        effect: What happens to each run: all of it flips (`"flip"`), its two ends do
            (`"flip_ends"`), or it leaves the board (`"remove"`). Or a function
            `effect(board, row, column)` that returns the board once the mover has played there.
        start: Black's squares and White's on the 8x8 board. The 6x6 board is the middle of that.
        tokens: A function `tokens(move, n)` that shuffles the numbers from 0 to `n - 1`, where the
            moves are the squares row by row and then the pass. A move's token is that number plus
            1. By default they are in order.

    Returns:
        The variant on the 8x8 board, as a `World`.

    Examples:
        >>> mwi.othello_variant("straight", directions=["n", "e", "s", "w"])
        <world straight>
        >>> mwi.world("classic+straight-6x6").sample(5).labels("posterior").shape
        (5, 32, 2)

    Guide: [your own rules](worlds.md#your-own-rules).
    """
    parts: dict[str, Any] = {"legal": legal, "effect": effect, "start": start, "tokens": tokens}
    make = partial(Othello, {compose(name, directions=directions, **parts): 1}, 8)
    registry.require_free(name)
    if ((made := make()).sample(1).tokens == made.vocab.index("pass")).all():
        raise ValueError(f"in {name}, neither side has a legal move at the start")
    registry.register_world(name, make)
    return made
