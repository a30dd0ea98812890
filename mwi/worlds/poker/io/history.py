"""One PHH hand, checked and replayed in pokerkit.

pokerkit's own replay inserts folds and checks until an action fits, and only warns of a card dealt
twice. Here each action must fit as it stands.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

from pokerkit import HandHistory, State
from pokerkit.notation import parse_action

from mwi.worlds.poker.cards import NAMES
from mwi.worlds.poker.vocab import MAX_SEATS

MAX_ACTIONS = 500
_AMOUNTS = ("antes", "blinds_or_straddles", "starting_stacks")
_REQUIRED = ("variant", *_AMOUNTS, "min_bet", "actions")

Cards: TypeAlias = list[int | None]
"""None is an unknown card."""


@dataclass(frozen=True)
class Move:
    """A fold, a call or a raise, with the table as it was before."""

    seat: int
    verb: str
    pot_after_call: float
    raised_by: float
    least_raise: float
    most_raise: float
    """That anyone could match."""
    bets: tuple[float, ...]
    stacks: tuple[float, ...]
    pot: float
    """With those bets."""


@dataclass
class History:
    stacks: list[float]
    big_blind: float
    holes: list[Cards]
    """As dealt, or as shown later."""
    board: Cards = field(default_factory=list)
    streets: list[list[Move]] = field(default_factory=lambda: [[]])
    shown: dict[int, Cards] = field(default_factory=dict)
    """A seat that mucked has no cards here."""


def replay(fields: Mapping[str, Any]) -> History:
    _check(fields)
    stacks = [float(stack) for stack in fields["starting_stacks"]]
    big_blind = max(*fields["blinds_or_straddles"][:2], 0) or fields["min_bet"]
    history = History(stacks, float(big_blind), [[None, None] for _ in stacks])
    rules = {name: fields[name] for name in (*_REQUIRED, "ante_trimming_status") if name in fields}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = HandHistory(**rules).create_state()
        for number, entry in enumerate(fields["actions"], start=1):
            try:
                if words := entry.partition("#")[0].split():
                    _apply(words, state, history)
            except (ValueError, LookupError, ArithmeticError, AssertionError, TypeError) as error:
                reason = error if isinstance(error, ValueError) else "it cannot be played"
                raise ValueError(f"action {number} ({entry[:60]!r}): {reason}") from None
    return history


def _check(fields: Mapping[str, Any]) -> None:
    if fields.get("variant", "NT") != "NT":
        raise ValueError(f"the variant is {fields['variant']!r}, not no-limit hold'em ('NT')")
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"the field {missing[0]!r} is missing")
    for name in _AMOUNTS:
        if not isinstance(fields[name], list) or not all(map(_is_amount, fields[name])):
            raise ValueError(f"{name} must be a list of numbers")
    seats = len(fields["starting_stacks"])
    if not 2 <= seats <= MAX_SEATS:
        raise ValueError(f"the table has {seats} seats; holdem has 2 to {MAX_SEATS}")
    for name in _AMOUNTS[:2]:
        if len(fields[name]) != seats or not all(map(math.isfinite, fields[name])):
            raise ValueError(f"{name} must have a finite amount for each of the {seats} seats")
    if not _is_amount(fields["min_bet"]) or not 0 < fields["min_bet"] < math.inf:
        raise ValueError(f"min_bet is {fields['min_bet']!r}; it must be a positive number")
    actions = fields["actions"]
    if not isinstance(actions, list) or not all(isinstance(entry, str) for entry in actions):
        raise ValueError("actions must be a list of strings")
    if len(actions) > MAX_ACTIONS:
        raise ValueError(f"it has {len(actions):,} actions; a hand may have {MAX_ACTIONS}")


def _is_amount(value: Any) -> bool:
    if type(value) is int:
        return abs(value) < 2**63
    return isinstance(value, Decimal) and not value.is_nan()


def _apply(words: list[str], state: State, history: History) -> None:
    match words:
        case ["d", "dh", player, text]:
            _learn(history, _seat(player, state), _cards(text))
        case ["d", "db", text]:
            _before_the_board(state, history)
            dealt, due = _cards(text), 1 if history.board else 3
            if len(dealt) != due:
                raise ValueError(f"it deals {len(dealt)} cards where {due} are due")
            history.board += dealt
            history.streets.append([])
        case [player, "f" | "cc"] | [player, "cbr", _]:
            history.streets[-1].append(_move(_seat(player, state), words[1:], state))
        case [player, "sm"]:
            history.shown.setdefault(_seat(player, state), [])
        case [player, "sm", text]:
            seat = _seat(player, state)
            history.shown[seat] = history.holes[seat] if text == "-" else _cards(text)
            _learn(history, seat, history.shown[seat])
        case _:
            raise ValueError("hold'em has no such action")
    seen = Counter(card for cards in (*history.holes, history.board) for card in cards)
    for card, times in seen.items():
        if card is not None and times > 1:
            raise ValueError(f"{NAMES[card]} is dealt twice")
    parse_action(state, " ".join(words))


def _seat(player: str, state: State) -> int:
    players = [f"p{seat + 1}" for seat in range(state.player_count)]
    if player not in players:
        raise ValueError(f"the players are p1 to {players[-1]}")
    return players.index(player)


def _cards(text: str) -> Cards:
    plain = text.replace("10", "T")
    names = [plain[start : start + 2] for start in range(0, len(plain), 2)]
    if bad := [name for name in names if name not in NAMES and "?" not in name]:
        raise ValueError(f"{bad[0]!r} is no card; write them as As, Td or ??")
    return [NAMES.index(name) if name in NAMES else None for name in names]


def _learn(history: History, seat: int, cards: Cards) -> None:
    if len(cards) > 2:
        raise ValueError(f"a holding has two cards, not {len(cards)}")
    held = [card for card in history.holes[seat] if card is not None]
    known: Cards = [*held, *(card for card in cards if card not in (None, *held))]
    if len(known) > 2:
        raise ValueError(f"p{seat + 1} was dealt {''.join(NAMES[card] for card in held)}")
    history.holes[seat] = [*known, None, None][:2]


def _before_the_board(state: State, history: History) -> None:
    if state.actor_index is not None:
        raise ValueError(f"it is p{state.actor_index + 1}'s turn")
    if not state.status or len(history.board) == 5:
        raise ValueError("no more cards are due")
    while not state.can_burn_card() and state.can_show_or_muck_hole_cards(()):
        state.show_or_muck_hole_cards(())  # all-in, and the file leaves the shows out
    if state.can_burn_card():
        state.burn_card("??")


def _move(seat: int, words: list[str], state: State) -> Move:
    while state.can_deal_hole("??"):  # the file leaves out cards that nobody saw
        state.deal_hole("??")
    if state.actor_index is None:
        raise ValueError("nobody is to act" if state.status else "the hand is over")
    if state.actor_index != seat:
        raise ValueError(f"out of turn: it is p{state.actor_index + 1}'s")
    top = float(max(state.bets))
    reach = [float(bet) + float(stack) for bet, stack in zip(state.bets, state.stacks, strict=True)]
    rivals = [chips for other, chips in enumerate(reach) if other != seat and state.statuses[other]]
    raised_to = float(words[1].replace(",", "")) if words[1:] else top
    if not math.isfinite(raised_to):
        raise ValueError("a bet must be finite")
    return Move(
        seat,
        words[0],
        pot_after_call=float(state.total_pot_amount) + top - float(state.bets[seat]),
        raised_by=raised_to - top,
        least_raise=float(state.min_completion_betting_or_raising_to_amount or top) - top,
        most_raise=min(reach[seat], max(rivals)) - top,
        bets=tuple(map(float, state.bets)),
        stacks=tuple(map(float, state.stacks)),
        pot=float(state.total_pot_amount),
    )
