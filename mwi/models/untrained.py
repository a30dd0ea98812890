"""Random weights with the same built-in priors as a trained model's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from mwi.models.checkpoint import Checkpoint
from mwi.models.config import Config
from mwi.models.gpt import PlainGPT
from mwi.models.tied import TiedGPT
from mwi.worlds import registry


def with_the_same_priors(card: Mapping[str, Any], seed: int) -> Checkpoint | None:
    """None if the card's model has no prior: neither tied weights nor tokens made of parts."""
    world = registry.of_card(card)
    if not card.get("tied") and not (world and world.token_parts() and "recipe" in card):
        return None
    if world is None:
        raise ValueError(
            f"the model's weights are tied under the symmetries of {card['world']!r}, which its "
            "control needs too; call mwi.register_world for that name first"
        )
    cfg, rng = Config(**card["config"]), torch.Generator().manual_seed(card["seed"] + seed)
    model: PlainGPT | TiedGPT
    if card["tied"]:
        model = TiedGPT(cfg, torch.from_numpy(world.token_symmetries()), rng)
        # Training starts these at zero. Left so, the control would see only its last token.
        for name, weight in model.matrices().items():
            if name.startswith(("out.", "down.")):
                weight.data.normal_(std=weight.shape[-2] ** -0.5, generator=rng)
        model.unembed.data.normal_(generator=rng)
    else:
        model = PlainGPT(cfg, rng, world.token_parts())
    return Checkpoint(untrained_card(card), cfg, model.export())


def untrained_card(card: Mapping[str, Any]) -> dict[str, Any]:
    """What still holds of a card once its model's weights are random."""
    keys = ("world", "definition", "config", "tied", "seed", "recipe", "command")
    kept = {key: card[key] for key in keys if key in card}
    return kept | {"notes": ["An untrained control: its weights are random."]}
