"""A real hand in the tokens of one seat. Amounts become the nearest of our sizes."""

from __future__ import annotations

import math

from mwi.worlds.poker import cards, vocab
from mwi.worlds.poker.betting import ALLIN, CALL, FOLD, PERCENT
from mwi.worlds.poker.io.history import Cards, History, Move
from mwi.worlds.poker.simulate import DEALT
from mwi.worlds.poker.vocab import ACTION, CARD, END, MUCK, STACKS

_SLACK = 1 - 1e-9  # amounts are decimals, compared as floats
_UNKNOWN_STACK = 100


def view(hand: History, hero: int) -> list[int]:
    seats = len(hand.stacks)
    tokens = [vocab.N2 + seats - 2, vocab.S20 + _depth(hand, hero), vocab.AT1 + hero]
    tokens += _tokens(hand.holes[hero])
    rivals = [seat for seat in range(seats) if seat != hero]
    for street, moves in enumerate(hand.streets):
        if street:
            dealt = hand.board[DEALT[street - 1] : DEALT[street]]
            tokens += [vocab.FLOP + street - 1, *_tokens(dealt)]
        for move in moves:
            actor = vocab.ME if move.seat == hero else vocab.P1 + move.seat
            tokens += [actor, ACTION + _action(move)]
            if move.verb == "f":
                rivals = [seat for seat in rivals if seat != move.seat]
                if move.seat == hero or not rivals:
                    return [*tokens, END]
    if len(hand.board) < 5 or not hand.shown:
        return tokens  # the file stops short

    tokens += [vocab.SHOW, *_outcome(hand, hero, rivals)]
    for seat in rivals:
        shown = hand.shown.get(seat, [])
        tokens += [vocab.P1 + seat, *(_tokens(shown) if _whole(shown) else [MUCK])]
    return [*tokens, END]


def _tokens(dealt: Cards) -> list[int]:
    return [MUCK if card is None else CARD + card for card in dealt]


def _whole(holding: Cards) -> bool:
    return len(holding) == 2 and None not in holding


def _depth(hand: History, hero: int) -> int:
    rivals = hand.stacks[:hero] + hand.stacks[hero + 1 :]
    depth = min(hand.stacks[hero], max(rivals)) / hand.big_blind
    depth = depth if 0 < depth < math.inf else _UNKNOWN_STACK
    return min(range(len(STACKS)), key=lambda index: abs(math.log(STACKS[index] / depth)))


def _action(move: Move) -> int:
    if move.verb != "cbr":
        return FOLD if move.verb == "f" else CALL
    if move.raised_by >= move.most_raise * _SLACK:
        return ALLIN
    sizes = {size: move.pot_after_call * PERCENT[size] / 100 for size in range(CALL + 1, ALLIN)}
    legal = [
        size
        for size, amount in sizes.items()
        if move.least_raise * _SLACK <= amount < move.most_raise
    ]
    return min(legal or sizes, key=lambda size: abs(math.log(sizes[size] / move.raised_by)))


def _outcome(hand: History, hero: int, rivals: list[int]) -> list[int]:
    """From the cards seen and who mucked, and left out where those do not settle it."""

    def strength(holding: Cards) -> int | None:
        known = [card for card in (*holding, *hand.board) if card is not None]
        return cards.strength(int(cards.BIT[known].sum())) if len(known) == 7 else None

    win, tie, lose = range(vocab.WIN, MUCK)
    contesting = [seat for seat in rivals if hand.shown.get(seat) != []]
    ours, theirs = strength(hand.holes[hero]), [strength(hand.shown.get(s, [])) for s in contesting]
    if not contesting:
        return [win]
    if hand.shown.get(hero) == []:
        return [lose]
    best = max((rival for rival in theirs if rival is not None), default=-1)
    if ours is None or (None in theirs and best <= ours):
        return []
    return [win if ours > best else tie if ours == best else lose]
