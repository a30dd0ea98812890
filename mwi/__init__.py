"""Interpretability on worlds whose hidden state is known exactly.

The names here are the public surface. Each is imported on first use, as torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mwi.dialogue.turns import talk as talk
    from mwi.evaluation import evaluate as evaluate
    from mwi.explorer.widget import explore as explore
    from mwi.hooks.alignment import align as align
    from mwi.hooks.alignment import procrustes as procrustes
    from mwi.hooks.alignment import rotate as rotate
    from mwi.hooks.checks import check_sites as check_sites
    from mwi.hooks.dictionaries import score_dictionary as score_dictionary
    from mwi.hooks.interventions import intervene as intervene
    from mwi.hooks.knockouts import knock_out as knock_out
    from mwi.hooks.patching import ablate as ablate
    from mwi.hooks.patching import patch as patch
    from mwi.hooks.paths import path_patch as path_patch
    from mwi.hooks.probe_training import evaluate_probe as evaluate_probe
    from mwi.hooks.probe_training import train_probe as train_probe
    from mwi.hooks.probes import load_probe as load_probe
    from mwi.hooks.responses import cross_probe as cross_probe
    from mwi.hooks.responses import dose_response as dose_response
    from mwi.hooks.similarity import cka as cka
    from mwi.hooks.similarity import principal_angles as principal_angles
    from mwi.hooks.steering import mean_difference as mean_difference
    from mwi.hooks.steering import steer as steer
    from mwi.hooks.wrapping import wrap as wrap
    from mwi.models.agent_loader import load_agent as load_agent
    from mwi.models.bridge import load_bridge as load_bridge
    from mwi.models.hooked import load as load
    from mwi.reservoirs.catalogue import reservoir as reservoir
    from mwi.studies.board_edits import score_edits as score_edits
    from mwi.studies.catalogue import study as study
    from mwi.studies.findings import load_study as load_study
    from mwi.studies.grid import run_grid as run_grid
    from mwi.train.ppo.run import train_agent as train_agent
    from mwi.train.run import train_model as train_model
    from mwi.worlds.base import Episodes as Episodes
    from mwi.worlds.base import Target as Target
    from mwi.worlds.base import World as World
    from mwi.worlds.registry import mixture as mixture
    from mwi.worlds.registry import world as world

__version__ = "0.4.0"

_MODULES = {
    "Episodes": "worlds.base",
    "Target": "worlds.base",
    "World": "worlds.base",
    "ablate": "hooks.patching",
    "align": "hooks.alignment",
    "check_sites": "hooks.checks",
    "cka": "hooks.similarity",
    "cross_probe": "hooks.responses",
    "dose_response": "hooks.responses",
    "evaluate": "evaluation",
    "evaluate_probe": "hooks.probe_training",
    "explore": "explorer.widget",
    "intervene": "hooks.interventions",
    "knock_out": "hooks.knockouts",
    "load": "models.hooked",
    "load_agent": "models.agent_loader",
    "load_bridge": "models.bridge",
    "load_probe": "hooks.probes",
    "load_study": "studies.findings",
    "mean_difference": "hooks.steering",
    "mixture": "worlds.registry",
    "patch": "hooks.patching",
    "path_patch": "hooks.paths",
    "principal_angles": "hooks.similarity",
    "procrustes": "hooks.alignment",
    "reservoir": "reservoirs.catalogue",
    "rotate": "hooks.alignment",
    "run_grid": "studies.grid",
    "score_dictionary": "hooks.dictionaries",
    "score_edits": "studies.board_edits",
    "steer": "hooks.steering",
    "study": "studies.catalogue",
    "talk": "dialogue.turns",
    "train_agent": "train.ppo.run",
    "train_model": "train.run",
    "train_probe": "hooks.probe_training",
    "world": "worlds.registry",
    "wrap": "hooks.wrapping",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mwi' has no attribute {name!r}")
    return getattr(import_module(f"mwi.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
