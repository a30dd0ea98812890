"""The models and agents that have names, and where a name or a path leads."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from mwi.models import hub
from mwi.models.checkpoint import CARD_FILE, WEIGHTS_FILE, read_card
from mwi.reservoirs.tasks.suite import TASKS, slug

_PACKAGE = Path(__file__).parents[1]
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"
"""Inside the package when installed, and beside it in a checkout."""
MODELS, AGENTS = DATA / "models", DATA / "agents"
AGENT_FILE = "agent.safetensors"

ZOO = ("classic+nomidflip-plain", "classic+iago-plain", "classic+delflank-plain")
"""The names of the models that are too large for mwi's wheel, and go in the package `mwi_zoo`."""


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
    return sorted(_folders())


def _folders() -> dict[str, Path]:
    roots = [MODELS] if (zoo := _zoo()) is None else [zoo, MODELS]
    return {card.parent.name: card.parent for root in roots for card in root.glob(f"*/{CARD_FILE}")}


def _zoo() -> Path | None:
    """A clone's own comes before one that is installed."""
    if (in_clone := _PACKAGE.parent / "zoo" / "mwi_zoo").is_dir():
        return in_clone / "models"
    installed = find_spec("mwi_zoo")
    return Path(installed.origin).with_name("models") if installed and installed.origin else None


def name_of(fingerprint: str) -> str | None:
    """The shipped model that has these weights, if one does."""
    cards = ((name, read_card(folder)) for name, folder in _folders().items())
    return next((name for name, card in cards if card["fingerprint"] == fingerprint), None)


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
    if isinstance(model, str) and model in (folders := _folders()):
        return folders[model]
    if hub.is_address(model):
        hub.download(str(model), CARD_FILE)
        return hub.download(str(model), WEIGHTS_FILE).parent
    if is_published(model):
        raise FileNotFoundError(
            f"{model} is not one of mwi's checkpoints: it has no stored probes, which "
            "mwi.train_probe fits, and training cannot go on from it"
        )
    path = Path(model).expanduser()
    is_agent = (path / AGENT_FILE).is_file() if path.exists() else model in shipped_agents()
    if is_agent and not (path / CARD_FILE).is_file():
        raise FileNotFoundError(f"{model} is an agent and no checkpoint: mwi.load_agent opens it")
    if path.is_dir():
        return path
    if not path.exists() and model in ZOO:
        raise FileNotFoundError(
            f"mwi's zoo of large models has no {model} yet; `make gpu` trains it"
            if _zoo()
            else f"{model} is too large for mwi's own wheel. To install the large models that "
            "have been trained so far, run `pip install ./zoo` in a clone of mwi"
        )
    if not path.exists():
        names = ", ".join([*shipped(), *PUBLISHED])
        raise FileNotFoundError(
            f"no model {str(model)!r}: give a checkpoint's folder, hf://user/repo or one of {names}"
        )
    if path.name not in (CARD_FILE, WEIGHTS_FILE):
        raise ValueError(f"{path} is no checkpoint: give the folder that holds {CARD_FILE}")
    return path.parent


def file_beside(model: str | os.PathLike[str], name: str) -> Path:
    """Where a checkpoint keeps a further file, such as a probe. It need not exist."""
    folder = locate(model)
    if hub.is_address(model):
        with suppress(hub.NoSuchFileError):
            return hub.download(str(model), name)
    return folder / name
