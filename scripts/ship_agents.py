"""Copy trained agents into data/agents: python scripts/ship_agents.py RUN_FOLDER...

Of several runs of one reservoir on one task, the lowest seed that solves it on the tuning episodes
is taken, or else the best there. The returns on an agent's card play no part.

Nothing is overwritten: where the reservoir has an agent for the task, the new one is its next
version. That is shipped whatever its return, and its card says whether it `improves` on the best
earlier one on the tuning episodes. A run of `mlp` is shipped as `mlp-control`.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from mwi.models import agent_file
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.play import TUNING_SEED
from mwi.train.ppo.algorithm import fast_player
from mwi.train.ppo.run import returns

SOLVED = {"CartPole-v1": 475, "MountainCarContinuous-v0": 90}  # gymnasium's thresholds


def tuning_return(path: Path) -> float:
    policy = agent_file.read(path, Policy)
    return float(np.mean(returns(fast_player(policy), policy.card["task"], TUNING_SEED)))


def ship(name: str, task: str, runs: list[Path]) -> str:
    scores = {path: tuning_return(path) for path in runs}
    chosen = max(runs, key=lambda path: min(scores[path], SOLVED.get(task, np.inf)))
    policy = agent_file.read(chosen, Policy)
    card, earlier = policy.card, agent_file.versions(name, task)
    for version in earlier:
        old = agent_file.read_card(agent_file.shipped_path(version, task))
        if old["fingerprint"] == card["fingerprint"]:
            return f"already shipped as {version}"
    said = f"seed {card['seed']}, with {scores[chosen]:,.1f} on the tuning episodes"
    if earlier:
        best = tuning_return(agent_file.shipped_path(agent_file.best_version(name, task), task))
        card["improves"], name = scores[chosen] > best, f"{name}-v{len(earlier) + 1}"
        said += f" against {best:,.1f} before"
    agent_file.write(agent_file.shipped_path(name, task), policy, card)
    return f"shipped as {name}: {said}"


if __name__ == "__main__":
    found = defaultdict(dict)
    for path in map(agent_file.locate, map(Path, sys.argv[1:])):
        card = agent_file.read_card(path)
        # A shipped name wins over a folder, and users may well have a folder that is called mlp.
        name = "mlp-control" if card["reservoir"] == "mlp" else card["reservoir"]
        found[name, card["task"]][card["seed"]] = path
    for (name, task), by_seed in found.items():
        print(f"{name} on {task}:", ship(name, task, [by_seed[seed] for seed in sorted(by_seed)]))
