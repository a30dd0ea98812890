"""The models and agents that have names, and where a name or a path leads."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from mwi.models.checkpoint import CARD_FILE, WEIGHTS_FILE, read_card
from mwi.reservoirs.tasks.suite import TASKS, slug

_PACKAGE = Path(__file__).parents[1]
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"
"""Inside the package when installed, and beside it in a checkout."""
MODELS, AGENTS = DATA / "models", DATA / "agents"


class Published(NamedTuple):
    repository: str
    file: str
    world: str
    authors: str


_METAOTHELLO = (
    *("classic", "nomidflip", "delflank", "iago"),
    *("classic+nomidflip", "classic+delflank", "classic+iago"),
)
PUBLISHED = {
    **{
        f"metaothello/{world}": Published(
            "aviralchawla/metaothello",
            f"{world.replace('+', '_')}/epoch_250.ckpt",
            world,
            "Chawla, Hall and Lovato",
        )
        for world in _METAOTHELLO
    },
    "othello-gpt": Published(
        "NeelNanda/Othello-GPT-Transformer-Lens",
        "synthetic_model.pth",
        "classic-61",
        "Li et al. on synthetic games, ported to TransformerLens by Nanda",
    ),
}
"""Other people's models on Hugging Face."""


def shipped() -> list[str]:
    return sorted(card.parent.name for card in MODELS.glob(f"*/{CARD_FILE}"))


def name_of(fingerprint: str) -> str | None:
    """The shipped model that has these weights, if one does."""
    return next((n for n in shipped() if read_card(MODELS / n)["fingerprint"] == fingerprint), None)


def is_published(model: object) -> bool:
    """A checkpoint's folder of the same name wins, as it did before there were such names."""
    return isinstance(model, str) and model in PUBLISHED and not Path(model, CARD_FILE).is_file()


def shipped_agents() -> dict[str, list[str]]:
    """The tasks that each reservoir has an agent for."""
    agents: dict[str, list[str]] = {}
    for task in TASKS:
        for path in sorted((AGENTS / slug(task)).glob("*.safetensors")):
            agents.setdefault(path.stem, []).append(task)
    return agents


def locate(model: str | os.PathLike[str]) -> Path:
    """A checkpoint's folder. A shipped name wins over a folder of that name; write `./name`."""
    if isinstance(model, str) and model in shipped():
        return MODELS / model
    if is_published(model):
        raise FileNotFoundError(
            f"{model} is not one of mwi's checkpoints: it has no stored probes, which "
            "mwi.train_probe fits, and training cannot go on from it"
        )
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if not path.exists():
        names = ", ".join([*shipped(), *PUBLISHED])
        raise FileNotFoundError(
            f"no model {str(model)!r}: give a checkpoint's folder, or one of {names}"
        )
    if path.name not in (CARD_FILE, WEIGHTS_FILE):
        raise ValueError(f"{path} is no checkpoint: give the folder that holds {CARD_FILE}")
    return path.parent
