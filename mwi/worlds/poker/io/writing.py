"""Whole hands as PHH. pokerkit's writer gives invalid TOML for some names, so tomli-w writes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from jaxtyping import Int, Shaped

from mwi.store import check_writable, write_bytes
from mwi.worlds.poker.betting import BIG_BLIND, CALL, SMALL_BLIND
from mwi.worlds.poker.cards import NAMES
from mwi.worlds.poker.simulate import DEALT, RECORD, Record
from mwi.worlds.poker.vocab import STACKS

MAX_HANDS = 250_000


def write(sources: Shaped[np.ndarray, " game"], path: Path) -> None:
    if path.suffix.lower() not in (".phh", ".phhs"):
        raise ValueError(f"cannot write {path}: name it .phh for one hand, or .phhs for many")
    if not 0 < len(sources) <= MAX_HANDS:
        raise ValueError(f"cannot write {len(sources):,} hands; a file takes 1 to {MAX_HANDS:,}")
    check_writable(path)
    hands = list({id(hand): hand for hand in fields(sources)}.values())  # once for all its views
    if path.suffix.lower() == ".phh" and len(hands) > 1:
        raise ValueError(f"a .phh file holds one hand, not {len(hands):,}; name it .phhs")
    numbered = {str(number): hand for number, hand in enumerate(hands, start=1)}
    write_bytes(
        path, tomli_w.dumps(hands[0] if path.suffix.lower() == ".phh" else numbered).encode()
    )


def fields(sources: Shaped[np.ndarray, " game"]) -> list[dict[str, Any]]:
    return [_fields(record) for record in sources] if sources.dtype == RECORD else list(sources)


def _fields(record: Record) -> dict[str, Any]:
    seats = int(record["seats"])
    return {
        "variant": "NT",
        "antes": [0] * seats,
        "blinds_or_straddles": [SMALL_BLIND, BIG_BLIND] + [0] * (seats - 2),
        "min_bet": BIG_BLIND,
        "starting_stacks": [STACKS[record["depth"]] * BIG_BLIND] * seats,
        "actions": list(_actions(record)),
        "finishing_stacks": record["finishing_stacks"][:seats].tolist(),
        "_hero": int(record["hero"]) + 1,
    }


def _actions(record: Record) -> Iterator[str]:
    holes, n = [_text(hole) for hole in record["holes"][: record["seats"]]], record["n_actions"]
    yield from (f"d dh p{seat + 1} {hole}" for seat, hole in enumerate(holes))
    for street in range(record["last_street"] + 1):
        if street:
            yield f"d db {_text(record['board'][DEALT[street - 1] : DEALT[street]])}"
        for step in np.flatnonzero(record["street"][:n] == street):
            action, total = record["action"][step], record["total"][step]
            verb = f"cbr {total}" if action > CALL else "cc" if action == CALL else "f"
            yield f"p{record['seat'][step] + 1} {verb}"
        if street == record["street"][n - 1] and record["live"].sum() > 1:
            yield from (f"p{seat + 1} sm {holes[seat]}" for seat in np.flatnonzero(record["live"]))


def _text(cards: Int[np.ndarray, " card"]) -> str:
    return "".join(NAMES[card] for card in cards)
