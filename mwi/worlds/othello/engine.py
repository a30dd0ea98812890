"""The rules on bitboards, compiled.

Bit `8 * row + column` is a square; a 6x6 board is the top left corner. A position is `(me, you)`,
the discs of the side to move and of the other. A move is a bit's index, or `PASS`.

The loops over games know the rules only through `legal_squares` and `play`. So they also serve,
uncompiled, for rules that are Python functions; `run` chooses.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt64
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload, register_jitable

from mwi.jit import njit

Bits = np.uint64

DIRECTIONS = ("e", "sw", "s", "se", "w", "ne", "n", "nw")
"""Four that go up the bit order, and then their opposites."""
LEGAL, EFFECTS = ("run", "touch"), ("flip", "flip_ends", "remove")
_RUN, _FLIP_ENDS, _REMOVE = LEGAL.index("run"), EFFECTS.index("flip_ends"), EFFECTS.index("remove")
PASS = 64
NO_MOVE = -1

# Typed constants throughout: numba turns a mix of signed and unsigned integers into floats.
_NONE, _ONE, _FOUR, _ALL = Bits(0), Bits(1), Bits(4), ~Bits(0)
_NOT_A, _NOT_H = Bits(0xFEFEFEFEFEFEFEFE), Bits(0x7F7F7F7F7F7F7F7F)
_LINES = tuple(
    (Bits(line), Bits(step), ahead, behind)
    for line, (step, ahead, behind) in enumerate(
        [(1, _NOT_A, _NOT_H), (7, _NOT_H, _NOT_A), (8, _ALL, _ALL), (9, _NOT_A, _NOT_H)]
    )
)
"""Each line's number and step, and where a step up and a step down can land without wrapping."""


class Rules(NamedTuple):
    directions: Bits
    """A bit for each of `DIRECTIONS` that counts."""
    legal: int
    effect: int
    squares: Bits
    black: Bits
    white: Bits
    redraws: bool
    """Whether a game that ends early is drawn again. If not, it goes on with passes."""


def run(loop: Any, rules: Any, *arguments: Any) -> Any:
    """Call one of the loops below. It is the compiled one unless some rules are in Python."""
    compiled = all(
        isinstance(each, Rules) for each in (rules, *arguments) if hasattr(each, "black")
    )
    return (loop if compiled else loop.py_func)(rules, *arguments)


@njit()
def _count(bits: Bits) -> Bits:
    bits -= (bits >> Bits(1)) & Bits(0x5555555555555555)
    bits = (bits & Bits(0x3333333333333333)) + ((bits >> Bits(2)) & Bits(0x3333333333333333))
    bits = (bits + (bits >> Bits(4))) & Bits(0x0F0F0F0F0F0F0F0F)
    return (bits * Bits(0x0101010101010101)) >> Bits(56)


@njit()
def _runs(origin: Bits, discs: Bits, step: Bits) -> tuple[Bits, Bits]:
    """The unbroken lines of `discs` that start beside `origin`, up and down the bit order."""
    up, down = discs & (origin << step), discs & (origin >> step)
    for _ in range(5):
        up |= discs & (up << step)
        down |= discs & (down >> step)
    return up, down


@njit()
def _counted(rules: Rules, line: Bits) -> tuple[Bits, Bits]:
    """Every bit if the line's direction up the bit order counts, else none; and likewise down."""
    up, down = (rules.directions >> line) & _ONE, (rules.directions >> (line + _FOUR)) & _ONE
    return _ALL * up, _ALL * down


@njit()
def composed_legal_squares(rules: Rules, me: Bits, you: Bits) -> Bits:
    """A direction is as seen from the new disc, so these go from `me` the opposite way."""
    reach = _NONE
    for line, step, ahead, behind in _LINES:
        up, down = _runs(me, you & ahead & behind, step) if rules.legal == _RUN else (me, me)
        looks_up, looks_down = _counted(rules, line)
        reach |= ((up << step) & ahead & looks_down) | ((down >> step) & behind & looks_up)
    return reach & rules.squares & ~(me | you)


@njit()
def composed_play(rules: Rules, me: Bits, you: Bits, disc: Bits) -> tuple[Bits, Bits]:
    hit = _NONE
    for line, step, ahead, behind in _LINES:
        up, down = _runs(disc, you & ahead & behind, step)
        looks_up, looks_down = _counted(rules, line)
        up_end, down_end = (up << step) & me & looks_up, (down >> step) & me & looks_down
        if rules.effect == _FLIP_ENDS:
            up &= (disc << step) | (up_end >> step)
            down &= (disc >> step) | (down_end << step)
        hit |= (up if up_end else _NONE) | (down if down_end else _NONE)
    return you & ~(hit | disc), me | disc | (_NONE if rules.effect == _REMOVE else hit)


def legal_squares(rules: Any, me: Bits, you: Bits) -> Bits:
    if isinstance(rules, Rules):
        return Bits(composed_legal_squares(rules, me, you))
    return rules.legal_squares(me, you)


def play(rules: Any, me: Bits, you: Bits, disc: Bits) -> tuple[Bits, Bits]:
    """The position after placing `disc` (none for a pass), as the next side to move sees it."""
    if isinstance(rules, Rules):
        me, you = composed_play(rules, me, you, disc)
        return Bits(me), Bits(you)
    return rules.play(me, you, disc) if disc else (you, me)


overload(legal_squares)(
    lambda rules, me, you: lambda rules, me, you: composed_legal_squares(rules, me, you)
)
overload(play)(
    lambda rules, me, you, disc: lambda rules, me, you, disc: composed_play(rules, me, you, disc)
)


@njit()
def _random(state: Bits) -> tuple[Bits, Bits]:
    """SplitMix64 (Steele, Lea and Flood, 2014): the next state and 64 random bits."""
    state += Bits(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> Bits(30))) * Bits(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> Bits(27))) * Bits(0x94D049BB133111EB)
    return state, bits ^ (bits >> Bits(31))


@njit()
def _pick(state: Bits, squares: Bits) -> tuple[Bits, Any]:
    """The next state, and one of `squares` at random as a move, or a pass if there are none."""
    state, bits = _random(state)
    for _ in range(((bits >> Bits(32)) * _count(squares)) >> Bits(32)):
        squares &= squares - _ONE
    return state, np.int64(trailing_zeros(squares)) if squares else PASS


@register_jitable
def _disc(move: int) -> Bits:
    return _ONE << Bits(move) if 0 <= move < PASS else _NONE


@njit(nogil=True)
def sample(
    rules: Rules,
    seeds: UInt64[np.ndarray, " game"],
    games: Int[np.ndarray, " chosen"],
    token_of: Int[np.ndarray, " move"],
    tokens: Int[np.ndarray, "game pos"],
) -> None:
    """Fill the rows `games` of `tokens` with uniform play. A game depends on its seed alone."""
    for game in games:
        state = seeds[game]
        me, you, ply, passes = rules.black, rules.white, 0, 0
        while ply < tokens.shape[1]:
            if passes == 2 and rules.redraws:
                me, you, ply, passes = rules.black, rules.white, 0, 0
            state, move = _pick(Bits(state), legal_squares(rules, me, you))
            tokens[game, ply] = token_of[move]
            passes = passes + 1 if move == PASS else 0
            me, you = play(rules, me, you, _disc(move))
            ply += 1


@njit(nogil=True)
def sample_revealing(
    rules: Rules, rival: Rules, state: Bits, eagerness: float, moves: Int[np.ndarray, " pos"]
) -> None:
    """Fill `moves` with a game under `rules` that tends to show that they are not `rival`.

    With chance `eagerness`, a ply prefers a square that the rival's board forbids, or failing
    that, one whose effect differs between the two.
    """
    me, you, rival_me, rival_you = rules.black, rules.white, rival.black, rival.white
    for ply in range(len(moves)):
        legal = legal_squares(rules, me, you)
        state, bits = _random(Bits(state))
        if (Bits(bits) >> Bits(11)) < eagerness * 2.0**53:
            revealing = legal & ~legal_squares(rival, rival_me, rival_you)
            for square in range(0 if revealing else PASS):
                disc = legal & (_ONE << Bits(square))
                if disc and play(rules, me, you, disc) != play(rival, me, you, disc):
                    revealing |= disc
            legal = revealing if revealing else legal
        state, moves[ply] = _pick(Bits(state), legal)
        disc = _disc(moves[ply])
        me, you = play(rules, me, you, disc)
        rival_me, rival_you = play(rival, rival_me, rival_you, disc)


@njit(nogil=True)
def replay(
    rules: Rules, moves: Int[np.ndarray, "game pos"]
) -> tuple[UInt64[np.ndarray, "3 game pos+1"], Int[np.ndarray, " game"]]:
    """`me`, `you` and the legal squares after 0, 1, 2... plies, and how many plies were legal.

    A game stops at its first illegal move or `NO_MOVE`; later entries are zero.
    """
    n_games, n_plies = moves.shape
    states = np.zeros((3, n_games, n_plies + 1), dtype=np.uint64)
    lengths = np.zeros(n_games, dtype=np.int64)
    for game in range(n_games):
        me, you = rules.black, rules.white
        for ply in range(n_plies + 1):
            legal = legal_squares(rules, me, you)
            states[0, game, ply], states[1, game, ply], states[2, game, ply] = me, you, legal
            lengths[game] = ply
            move = moves[game, ply] if ply < n_plies else NO_MOVE
            disc = _disc(move)
            if not (disc & legal or (move == PASS and not legal)):
                break
            me, you = play(rules, me, you, disc)
    return states, lengths


@njit(nogil=True)
def legal_regardless(
    rules: Rules, moves: Int[np.ndarray, "game pos"]
) -> UInt64[np.ndarray, "game pos"]:
    """The legal squares after each ply, on a board where every move is made, legal or not."""
    legal = np.empty(moves.shape, dtype=np.uint64)
    for game in range(len(moves)):
        me, you = rules.black, rules.white
        for ply, move in enumerate(moves[game]):
            me, you = play(rules, me, you, _disc(move))
            legal[game, ply] = legal_squares(rules, me, you)
    return legal


@njit()
def ply_numbers(rules: Rules, moves: Int[np.ndarray, " move"]) -> Int[np.ndarray, " move"]:
    """Each move's index once forced passes are put back in. Legality is left to `replay`."""
    plies = np.empty(len(moves), dtype=np.int64)
    me, you, ply = rules.black, rules.white, 0
    for i, move in enumerate(moves):
        if move != PASS and not legal_squares(rules, me, you) and legal_squares(rules, you, me):
            me, you, ply = you, me, ply + 1
        me, you = play(rules, me, you, _disc(move))
        plies[i] = ply
        ply += 1
    return plies


@njit()
def legal_squares_of_each(
    rules: Rules, me: UInt64[np.ndarray, " n"], you: UInt64[np.ndarray, " n"]
) -> UInt64[np.ndarray, " n"]:
    return np.array([legal_squares(rules, me[i], you[i]) for i in range(len(me))], dtype=np.uint64)
