"""Interpretability on worlds whose hidden state is known exactly.

The names here are the public surface. Each is imported on first use, as torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mwi.dialogue.conversation import conversation as conversation
    from mwi.dialogue.turns import talk as talk
    from mwi.evaluation import Evaluation as Evaluation
    from mwi.evaluation import evaluate as evaluate
    from mwi.explorer.widget import explore as explore
    from mwi.hooks.circuits.circuit import Circuit as Circuit
    from mwi.hooks.circuits.circuit import circuit as circuit
    from mwi.hooks.circuits.circuit import load_circuit as load_circuit
    from mwi.hooks.circuits.cutting import ablate_edges as ablate_edges
    from mwi.hooks.circuits.decomposition import Decomposition as Decomposition
    from mwi.hooks.circuits.decomposition import decompose as decompose
    from mwi.hooks.circuits.edge_scores import EdgeScores as EdgeScores
    from mwi.hooks.circuits.edges import patch_edges as patch_edges
    from mwi.hooks.circuits.effects import Effects as Effects
    from mwi.hooks.circuits.faithfulness import Faithfulness as Faithfulness
    from mwi.hooks.circuits.faithfulness import FaithfulnessCurve as FaithfulnessCurve
    from mwi.hooks.circuits.faithfulness import faithfulness as faithfulness
    from mwi.hooks.circuits.faithfulness import faithfulness_curve as faithfulness_curve
    from mwi.hooks.circuits.logit_lens import LogitLens as LogitLens
    from mwi.hooks.circuits.logit_lens import logit_lens as logit_lens
    from mwi.hooks.circuits.patching import ablate as ablate
    from mwi.hooks.circuits.patching import patch as patch
    from mwi.hooks.circuits.paths import path_patch as path_patch
    from mwi.hooks.core.activations import activations as activations
    from mwi.hooks.core.activations import stream_activations as stream_activations
    from mwi.hooks.core.checks import check_sites as check_sites
    from mwi.hooks.core.controls import untrained as untrained
    from mwi.hooks.core.edits import edit as edit
    from mwi.hooks.core.prompts import Prompts as Prompts
    from mwi.hooks.core.prompts import prompts as prompts
    from mwi.hooks.core.usual_metrics import activation_metric as activation_metric
    from mwi.hooks.core.usual_metrics import kl_divergence as kl_divergence
    from mwi.hooks.core.usual_metrics import logit_difference as logit_difference
    from mwi.hooks.core.wrapping import wrap as wrap
    from mwi.hooks.features.autoencoders import load_sae as load_sae
    from mwi.hooks.features.autoencoders import train_sae as train_sae
    from mwi.hooks.features.dictionaries import DictionaryScore as DictionaryScore
    from mwi.hooks.features.dictionaries import score_dictionary as score_dictionary
    from mwi.hooks.features.neurons import Neuron as Neuron
    from mwi.hooks.features.neurons import neuron as neuron
    from mwi.hooks.geometry.alignment import Alignment as Alignment
    from mwi.hooks.geometry.alignment import align as align
    from mwi.hooks.geometry.alignment import procrustes as procrustes
    from mwi.hooks.geometry.alignment import rotate as rotate
    from mwi.hooks.geometry.similarity import cka as cka
    from mwi.hooks.geometry.similarity import principal_angles as principal_angles
    from mwi.hooks.probes.held_out import ProbeEvaluation as ProbeEvaluation
    from mwi.hooks.probes.held_out import evaluate_probe as evaluate_probe
    from mwi.hooks.probes.probe import Probe as Probe
    from mwi.hooks.probes.probe_score import ProbeScore as ProbeScore
    from mwi.hooks.probes.regression_score import RegressionScore as RegressionScore
    from mwi.hooks.probes.stored import load_probe as load_probe
    from mwi.hooks.probes.training import fit_probe as fit_probe
    from mwi.hooks.probes.training import train_probe as train_probe
    from mwi.hooks.steering.directions import mean_difference as mean_difference
    from mwi.hooks.steering.directions import steer as steer
    from mwi.hooks.steering.interventions import intervene as intervene
    from mwi.hooks.steering.knockouts import knock_out as knock_out
    from mwi.hooks.steering.responses import Response as Response
    from mwi.hooks.steering.responses import cross_probe as cross_probe
    from mwi.hooks.steering.responses import dose_response as dose_response
    from mwi.hooks.steering.subspaces import Subspace as Subspace
    from mwi.hooks.steering.subspaces import find_subspace as find_subspace
    from mwi.models.agent_loader import load_agent as load_agent
    from mwi.models.loading import load as load
    from mwi.models.loading import load_bridge as load_bridge
    from mwi.reservoirs.catalogue import reservoir as reservoir
    from mwi.results import Result as Result
    from mwi.scoring.board_edits import EditScore as EditScore
    from mwi.scoring.board_edits import score_edits as score_edits
    from mwi.scoring.scoreboard import Scoreboard as Scoreboard
    from mwi.scoring.scoreboard import scoreboard as scoreboard
    from mwi.scoring.scoreboard import scoreboard_tasks as scoreboard_tasks
    from mwi.studies.catalogue import study as study
    from mwi.studies.findings import Study as Study
    from mwi.studies.findings import load_study as load_study
    from mwi.studies.grid import run_grid as run_grid
    from mwi.train.gpt.recipe import Recipe as Recipe
    from mwi.train.gpt.run import train_model as train_model
    from mwi.train.ppo.run import train_agent as train_agent
    from mwi.worlds.base import Episodes as Episodes
    from mwi.worlds.base import Target as Target
    from mwi.worlds.base import World as World
    from mwi.worlds.othello.names import mixture as mixture
    from mwi.worlds.registry import register_world as register_world
    from mwi.worlds.registry import world as world

__version__ = "0.6.0"

_MODULES = {
    "Alignment": "hooks.geometry.alignment",
    "Circuit": "hooks.circuits.circuit",
    "Decomposition": "hooks.circuits.decomposition",
    "DictionaryScore": "hooks.features.dictionaries",
    "EdgeScores": "hooks.circuits.edge_scores",
    "EditScore": "scoring.board_edits",
    "Effects": "hooks.circuits.effects",
    "Episodes": "worlds.base",
    "Evaluation": "evaluation",
    "Faithfulness": "hooks.circuits.faithfulness",
    "FaithfulnessCurve": "hooks.circuits.faithfulness",
    "LogitLens": "hooks.circuits.logit_lens",
    "Neuron": "hooks.features.neurons",
    "Probe": "hooks.probes.probe",
    "ProbeEvaluation": "hooks.probes.held_out",
    "ProbeScore": "hooks.probes.probe_score",
    "Prompts": "hooks.core.prompts",
    "Recipe": "train.gpt.recipe",
    "RegressionScore": "hooks.probes.regression_score",
    "Response": "hooks.steering.responses",
    "Result": "results",
    "Scoreboard": "scoring.scoreboard",
    "Study": "studies.findings",
    "Subspace": "hooks.steering.subspaces",
    "Target": "worlds.base",
    "World": "worlds.base",
    "ablate": "hooks.circuits.patching",
    "ablate_edges": "hooks.circuits.cutting",
    "activation_metric": "hooks.core.usual_metrics",
    "activations": "hooks.core.activations",
    "align": "hooks.geometry.alignment",
    "check_sites": "hooks.core.checks",
    "circuit": "hooks.circuits.circuit",
    "cka": "hooks.geometry.similarity",
    "conversation": "dialogue.conversation",
    "cross_probe": "hooks.steering.responses",
    "decompose": "hooks.circuits.decomposition",
    "dose_response": "hooks.steering.responses",
    "edit": "hooks.core.edits",
    "evaluate": "evaluation",
    "evaluate_probe": "hooks.probes.held_out",
    "explore": "explorer.widget",
    "faithfulness": "hooks.circuits.faithfulness",
    "faithfulness_curve": "hooks.circuits.faithfulness",
    "find_subspace": "hooks.steering.subspaces",
    "fit_probe": "hooks.probes.training",
    "intervene": "hooks.steering.interventions",
    "kl_divergence": "hooks.core.usual_metrics",
    "knock_out": "hooks.steering.knockouts",
    "load": "models.loading",
    "load_agent": "models.agent_loader",
    "load_bridge": "models.loading",
    "load_circuit": "hooks.circuits.circuit",
    "load_probe": "hooks.probes.stored",
    "load_sae": "hooks.features.autoencoders",
    "load_study": "studies.findings",
    "logit_difference": "hooks.core.usual_metrics",
    "logit_lens": "hooks.circuits.logit_lens",
    "mean_difference": "hooks.steering.directions",
    "mixture": "worlds.othello.names",
    "neuron": "hooks.features.neurons",
    "patch": "hooks.circuits.patching",
    "patch_edges": "hooks.circuits.edges",
    "path_patch": "hooks.circuits.paths",
    "principal_angles": "hooks.geometry.similarity",
    "procrustes": "hooks.geometry.alignment",
    "prompts": "hooks.core.prompts",
    "register_world": "worlds.registry",
    "reservoir": "reservoirs.catalogue",
    "rotate": "hooks.geometry.alignment",
    "run_grid": "studies.grid",
    "score_dictionary": "hooks.features.dictionaries",
    "score_edits": "scoring.board_edits",
    "scoreboard": "scoring.scoreboard",
    "scoreboard_tasks": "scoring.scoreboard",
    "steer": "hooks.steering.directions",
    "stream_activations": "hooks.core.activations",
    "study": "studies.catalogue",
    "talk": "dialogue.turns",
    "train_agent": "train.ppo.run",
    "train_model": "train.gpt.run",
    "train_probe": "hooks.probes.training",
    "train_sae": "hooks.features.autoencoders",
    "untrained": "hooks.core.controls",
    "world": "worlds.registry",
    "wrap": "hooks.core.wrapping",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mwi' has no attribute {name!r}")
    return getattr(import_module(f"mwi.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
