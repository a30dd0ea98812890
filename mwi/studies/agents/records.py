"""What the study needs of a trained agent, so that a grid can be kept without its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float32

from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.classic import make_envs
from mwi.reservoirs.tasks.play import TEST_SEED, play, random_player
from mwi.reservoirs.tasks.suite import CLASSIC
from mwi.store import Format
from mwi.train.ppo.algorithm import fast_player

N_STATES = 64
HOLDS = ("knocked out", "input at its mean", "rate at its mean")

_FORMAT = Format("mwi-agent-records", version=1, fields={"runs": list})
_VISITED_STEPS = 100


@dataclass(frozen=True, eq=False)
class Record:
    reservoir: str
    task: str
    seed: int
    steps: int
    fingerprint: str
    score: float
    """The mean return of the deterministic policy on held-out episodes."""
    random_score: float
    species: list[str]
    """Empty for a control."""
    width: int
    discrete: bool
    arrays: dict[str, np.ndarray]
    """`curve` as on the card, and `outputs` `[trained or not, state, output]`. Of a system also
    `norms` `[encoder or decoder, species]`, and `lost` `[hold, species]` in return. A newer run has
    `sampled`, its sampling policy's mean return, and its `discount_and_rate`."""
    names: list[str] = field(default_factory=list)
    """Of the species. An older run has none."""

    @classmethod
    def of(cls, policy: Policy) -> Record:
        card, system = policy.card, policy.reservoir
        states = _states(card["task"])
        untrained = Policy(system, policy.spaces, seed=card["seed"])
        arrays = {
            "curve": np.array(card["curve"], dtype=float),
            "outputs": np.stack([player._outputs(states) for player in (policy, untrained)]),
        }
        if "sampled_returns" in card:
            arrays["sampled"] = np.mean(card["sampled_returns"], keepdims=True)
            tuned = [card["settings"][name] for name in ("gamma", "learning_rate")]
            arrays["discount_and_rate"] = np.array(tuned)
        genes = policy.scales is not None and not system.name.startswith("clamp-")
        if genes:
            encoder, decoder = map(policy.get_parameter, ["encoder.0.weight", "decoder.1.weight"])
            norms = torch.stack([encoder.norm(dim=1), decoder.norm(dim=0)])
            arrays |= {"norms": norms.detach().numpy(), "lost": return_lost(policy)}
        return cls(
            **{key: card[key] for key in ("reservoir", "task", "seed", "steps", "fingerprint")},
            score=float(np.mean(card["returns"])),
            random_score=float(np.mean(card["random_returns"])),
            species=system.species * genes,
            width=len(system.species),
            discrete=policy.spaces.discrete,
            arrays=arrays,
            names=system.species_names * genes,
        )


def return_lost(policy: Policy) -> np.ndarray:
    """`[hold, species]`, on the same episodes. A mean is over the states that the agent visits."""
    task, net = policy.card["task"], fast_player(policy)
    n = 20 if task in CLASSIC else 3
    intact = play(net, make_envs(task, n), TEST_SEED, keep=1000)
    seen = intact.observations[intact.mask[:, :1000]]
    means = {site: net.read(site, seen).mean(0) for site in ("state", "rates")}
    holds = [("state", 0 * means["state"]), *means.items()]
    lost = np.empty((len(HOLDS), len(policy.reservoir.species)))
    for hold, species in np.ndindex(lost.shape):
        site, values = holds[hold]
        held = play(net.holding(site, species, values[species]), make_envs(task, n), TEST_SEED)
        lost[hold, species] = np.mean(intact.returns - held.returns)
    return lost


@cache
def _states(task: str) -> Float32[np.ndarray, "state n"]:
    """First states, then as many from random play: the same for every agent."""
    envs = make_envs(task, N_STATES)
    player, limit = random_player(envs.spaces, 0), _VISITED_STEPS
    played = play(player, envs, TEST_SEED, steps=limit, keep=limit)
    moments = np.random.default_rng(0).integers(played.mask.sum(1))
    return np.concatenate(
        [played.observations[:, 0], played.observations[range(N_STATES), moments]]
    )


def write(path: Path, records: Sequence[Record]) -> None:
    runs = [{key: value for key, value in vars(r).items() if key != "arrays"} for r in records]
    tensors = {
        f"{index}.{name}": torch.tensor(array, dtype=torch.float32)
        for index, record in enumerate(records)
        for name, array in record.arrays.items()
    }
    _FORMAT.write_tensors(path, tensors, {"runs": runs})


def read(path: Path) -> list[Record]:
    tensors, header = _FORMAT.read_tensors(path)
    arrays: list[dict[str, Any]] = [{} for _ in header["runs"]]
    try:
        for key, tensor in tensors.items():
            index, name = key.split(".")
            arrays[int(index)][name] = tensor.double().numpy()
        return [Record(**run, arrays=own) for run, own in zip(header["runs"], arrays, strict=True)]
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
