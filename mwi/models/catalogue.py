"""Where a model's name or path leads."""

from __future__ import annotations

import os
from pathlib import Path

from mwi.models.checkpoint import CARD_FILE, WEIGHTS_FILE
from mwi.reservoirs.tasks.suite import TASKS, slug

_PACKAGE = Path(__file__).parents[1]
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"
"""Inside the package when installed, and beside it in a checkout."""
MODELS, AGENTS = DATA / "models", DATA / "agents"


def shipped() -> list[str]:
    return sorted(card.parent.name for card in MODELS.glob(f"*/{CARD_FILE}"))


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
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if not path.exists():
        raise FileNotFoundError(
            f"no model {str(model)!r}: give a checkpoint's folder, or one of {', '.join(shipped())}"
        )
    if path.name not in (CARD_FILE, WEIGHTS_FILE):
        raise ValueError(f"{path} is no checkpoint: give the folder that holds {CARD_FILE}")
    return path.parent
