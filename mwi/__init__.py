"""Interpretability on worlds whose hidden state is known exactly.

The names here are the public surface. Each is imported on first use, as torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mwi.evaluation import evaluate as evaluate
    from mwi.hooks.interventions import intervene as intervene
    from mwi.hooks.probes import load_probe as load_probe
    from mwi.hooks.probes import train_probe as train_probe
    from mwi.models.hooked import load as load
    from mwi.studies.board_edits import score_edits as score_edits
    from mwi.train.run import train_model as train_model
    from mwi.worlds.base import Episodes as Episodes
    from mwi.worlds.base import Target as Target
    from mwi.worlds.base import World as World
    from mwi.worlds.registry import mixture as mixture
    from mwi.worlds.registry import world as world

__version__ = "0.1.0"

_MODULES = {
    "Episodes": "worlds.base",
    "Target": "worlds.base",
    "World": "worlds.base",
    "evaluate": "evaluation",
    "intervene": "hooks.interventions",
    "load": "models.hooked",
    "load_probe": "hooks.probes",
    "mixture": "worlds.registry",
    "score_edits": "studies.board_edits",
    "train_model": "train.run",
    "train_probe": "hooks.probes",
    "world": "worlds.registry",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mwi' has no attribute {name!r}")
    return getattr(import_module(f"mwi.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
