"""A whole PPO run: progress, snapshots to resume from, and the agent at its end."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from mwi.models import agent_file
from mwi.reservoirs import catalogue
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.classic import make_envs
from mwi.reservoirs.tasks.play import TEST_SEED, Player, play, random_player
from mwi.reservoirs.tasks.suite import CLASSIC, TASKS
from mwi.store import Format, check_writable, fingerprint
from mwi.train.ppo.algorithm import PPO
from mwi.train.ppo.settings import Settings
from mwi.train.resume import RunFolder, progress_bar

_SNAPSHOT = Format("mwi-ppo-state", version=1, fields={"run": dict, "progress": dict})
_UNLISTED_BUDGET = 500_000


def train_agent(
    reservoir: catalogue.Source,
    task: str,
    out: str | os.PathLike[str],
    *,
    steps: int | None = None,
    seed: int = 0,
    settings: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Train an agent to act through a frozen reservoir, by proximal policy optimisation (PPO).

    Only the linear maps into and out of the reservoir are trained. A snapshot is saved every few
    seconds, so the same call resumes a run that was stopped.

    Args:
        reservoir: Anything that `mwi.reservoir` takes or returns.
        task: The id of a registered gymnasium task, such as `"CartPole-v1"`.
        out: The folder for the agent, which `load_agent` opens.
        steps: How many steps of the task to take, rounded up to whole rollouts of 8,192. The
            default is the budget of Zhang and Levin's paper, or 500,000 for a task that is not in
            it.
        seed: Of the first weights and of the episodes.
        settings: Changes to [the paper's settings](agents.md#settings), such as
            `{"learning_rate": 0.002, "freeze_after": 5}`.

    Returns:
        The agent's card: a dict of its settings, its learning `curve`, and its held-out `returns`
        and `sampled_returns`.

    Examples:
        >>> card = mwi.train_agent("lorenz", "CartPole-v1", "runs/lorenz", steps=1)
        >>> card["steps"], len(card["returns"])
        (8192, 100)

    Guide: [training agents](agents.md#training).
    """
    steps = budget(task) if steps is None else steps
    if steps < 1 or not 0 <= seed < 2**32:
        raise ValueError(f"steps must be 1 or more and seed 0 to 2^32 - 1, not {steps} and {seed}")
    changes = dict(settings or {})
    chosen, system = Settings.of(changes), catalogue.reservoir(reservoir)
    path = Path(out).expanduser() / agent_file.AGENT_FILE
    run = {
        "reservoir": system.name,
        "task": task,
        "seed": seed,
        "steps": whole_rollouts(steps, chosen.rollout),
        "settings": chosen.plain(),
        "equations": _digest(system.plain()),
    }
    folder = RunFolder(path.parent, _SNAPSHOT, run, dict)
    if path.exists():
        card = agent_file.read_card(path)
        folder.require_same_run(card)
        return card
    check_writable(path)

    command = f"mwi.train_agent(reservoir, {task!r}, out, {steps=}, {seed=}"
    command += f", settings={changes})" if changes else ")"
    if not callable(reservoir):
        names = f"--reservoir {shlex.quote(str(reservoir))} --task {shlex.quote(task)}"
        command = f"mwi train {names} --steps {steps} --seed {seed}"
        command += "".join(f" --set {k}={v}" for k, v in changes.items() if v is not None)
    # The matrices are too small to share between cores, and idle threads would spin.
    with threadpool_limits(1), closing(make_envs(task, chosen.n_envs)) as envs, folder.locked():
        if path.exists():  # another process has just finished
            folder.require_same_run(card := agent_file.read_card(path))
            return card
        policy = Policy(system, envs.spaces, seed=seed)
        ppo = PPO(policy, envs, chosen)
        progress = _train(ppo, policy, folder)
        card = {
            **run,
            "command": command,
            "fingerprint": fingerprint(policy.state_dict()),
            "returns": returns(ppo.net, task),
            "sampled_returns": returns(policy._sampling(ppo.net, 0), task),
            "random_returns": returns(random_player(envs.spaces, 0), task),
            **progress,
        }
        agent_file.write(path, policy, card)
        folder.remove_snapshot()
    return agent_file.read_card(path)


def budget(task: str) -> int:
    return TASKS[task].budget if task in TASKS else _UNLISTED_BUDGET


def whole_rollouts(steps: int, rollout: int = Settings().rollout) -> int:
    return -(-steps // rollout) * rollout


def returns(player: Player, task: str, seed: int = TEST_SEED) -> list[float]:
    """Of episodes that no training sees: 100 of a classic-control task, and 10 of any other."""
    played = play(player, make_envs(task, 100 if task in CLASSIC else 10), seed)
    return played.returns.round(3).tolist()


def _train(ppo: PPO, policy: Policy, folder: RunFolder) -> dict[str, Any]:
    """Take the rollouts that remain. The curve has a row for each: steps, episodes, mean return."""
    progress: dict[str, Any] = {"cpu_seconds": 0.0, "curve": []}
    if snapshot := folder.restore():
        state, header = snapshot
        progress, ppo.moments[:] = header["progress"], state.pop("moments").numpy()
        ppo.updates, ppo.reward_stats[:] = progress["updates"], progress["reward_statistics"]
        policy.load_state_dict(state)

    run, size, curve = folder.run, ppo.settings.rollout, progress["curve"]
    # A simulator's state cannot be stored, so a run that resumes begins new episodes.
    ppo.envs.reset(int(np.random.default_rng([run["seed"], len(curve), 1]).integers(2**32)))
    title, cpu = (
        f"{run['reservoir']} on {run['task']}",
        time.process_time() - progress["cpu_seconds"],
    )
    with progress_bar(title, run["steps"], size * len(curve), unit="step", unit_scale=True) as bar:
        while size * len(curve) < run["steps"]:
            rng = np.random.default_rng([run["seed"], len(curve)])
            rollout, earned = ppo.collect(rng)
            logs = ppo.update(rollout, rng)
            mean = round(float(np.mean(earned)), 3) if earned else None
            curve.append([size * (len(curve) + 1), len(earned), mean])
            progress["cpu_seconds"] = round(time.process_time() - cpu, 1)
            progress |= {"updates": ppo.updates, "reward_statistics": ppo.reward_stats.tolist()}
            if earned:
                bar.set_postfix({"return": mean, **logs}, refresh=False)
            bar.update(size)
            if folder.due:
                state = {**policy.state_dict(), "moments": torch.from_numpy(ppo.moments)}
                folder.save(state, progress=progress)
    return progress


def _digest(plain: dict[str, Any]) -> str:
    """Of the equations alone: simulated scales differ in their last digits between machines."""
    described = {key: plain.get(key) for key in ("species", "program", "hidden")}
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]
