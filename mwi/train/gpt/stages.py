"""A run that goes on from a checkpoint is a further *stage* of that model's training."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mwi.models.checkpoint import Checkpoint
from mwi.worlds import registry
from mwi.worlds.base import World

_SEED = re.compile(r"(?:--seed |\bseed=)(\d+)")
"""In a stage's command, whether that is for a shell or for Python. It comes before any path."""


def origin(start: Checkpoint | None, world: World, seed: int) -> dict[str, Any]:
    """Check that a run may go on from `start`, and return what its card says of its history."""
    fields: dict[str, Any] = {"vocabulary": _digest(world), "revision": 1}
    if start is None:
        return fields
    card = start.card
    if _vocabulary(card) not in (None, fields["vocabulary"]):
        raise ValueError(
            f"cannot go on from a model of {card['world']}, as {world.name} has other tokens"
        )
    last = card.get("command") or f"an unrecorded command, with --seed {card['seed']}"
    commands = [*card.get("earlier_commands", []), last]
    seeds = {card["seed"], *(int(found[1]) for c in commands if (found := _SEED.search(c or "")))}
    if seed in seeds:
        raise ValueError(
            f"seed {seed} would repeat the games of an earlier stage, as that model's had the "
            f"seeds {sorted(seeds)}; use another, such as {max(seeds) + 1}"
        )
    return fields | {"revision": card["revision"] + 1, "earlier_commands": commands}


def _vocabulary(card: Mapping[str, Any]) -> str | None:
    """A card of version 1 has no digest, but its world may be known."""
    if "vocabulary" in card:
        return card["vocabulary"]
    known = registry.of_card(card)
    return None if known is None else _digest(known)


def _digest(world: World) -> str:
    return hashlib.sha256(json.dumps([*map(str, world.vocab)]).encode()).hexdigest()[:16]
