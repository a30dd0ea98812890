"""A trained model on disk: a folder with `model.safetensors` and `card.json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mwi.models.config import Config
from mwi.store import Format, fingerprint
from mwi.worlds import registry

if TYPE_CHECKING:
    from torch import Tensor

CARD_FILE, WEIGHTS_FILE = "card.json", "model.safetensors"
_KEPT = "steps"

_CARD = Format(
    "mwi-model-card",
    version=2,
    fields={
        "world": str,
        "revision": int,
        "seed": int,
        "tied": bool,
        "recipe": dict,
        "config": dict,
        "training": dict,
        "metrics": dict,
        "notes": list,
        "fingerprint": str,
    },
)
_WEIGHTS = Format("mwi-model-weights", version=1, fields={})
_PACKED = ".tied"


@dataclass(frozen=True)
class Checkpoint:
    card: dict[str, Any]
    cfg: Config
    weights: dict[str, Tensor]
    """In float32, under the names and shapes of a HookedTransformer."""


def write(
    folder: Path, weights: Mapping[str, Tensor], card: Mapping[str, Any], *, half: bool
) -> None:
    from mwi.models.symmetry import pack

    stored = {}
    for name, weight in weights.items():
        if card["tied"] and name.startswith("blocks.") and ".W_" in name:
            name, weight = name + _PACKED, pack(weight)
        stored[name] = weight.half() if half else weight
    _WEIGHTS.write_tensors(folder / WEIGHTS_FILE, stored, {})
    # The card goes last: a folder that has one is complete.
    _CARD.write_json(folder / CARD_FILE, {**card, "fingerprint": fingerprint(_expand(stored))})


def read_card(folder: Path) -> dict[str, Any]:
    if not (folder / CARD_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} holds no finished checkpoint: {CARD_FILE} is missing. "
            "If its training was stopped, the same command resumes it"
        )
    return _CARD.read_json(folder / CARD_FILE)


def read(folder: Path) -> Checkpoint:
    card = read_card(folder)
    weights = _expand(_WEIGHTS.read_tensors(folder / WEIGHTS_FILE)[0])
    if fingerprint(weights) != card["fingerprint"]:
        raise ValueError(f"{folder / WEIGHTS_FILE} is not the model that {CARD_FILE} describes")
    try:
        cfg = Config(**card["config"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder / CARD_FILE} is damaged: bad config: {error}") from error
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    if cfg.n_layers > len(shapes) or cfg.shapes() != shapes:
        raise ValueError(f"{folder / CARD_FILE} is damaged: its config does not fit the weights")
    registry.learn(card)
    return Checkpoint(card, cfg, weights)


def step_folder(run: Path, step: int) -> Path:
    """Where a run keeps the checkpoint of a step on its way."""
    return run / _KEPT / f"{step:07d}"


def kept(run: Path) -> dict[int, Path]:
    """The checkpoints that a run has kept so far on its way, in the order of their steps."""
    folders = (card.parent for card in (run / _KEPT).glob(f"*/{CARD_FILE}"))
    return dict(sorted((int(each.name), each) for each in folders if each.name.isdecimal()))


def _expand(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from mwi.models.symmetry import unpack

    return {
        name.removesuffix(_PACKED): (unpack(weight) if name.endswith(_PACKED) else weight).float()
        for name, weight in stored.items()
    }
