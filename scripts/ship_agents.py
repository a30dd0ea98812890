"""Copy trained agents into data/agents: python scripts/ship_agents.py RUN_FOLDER...

Of several runs of one reservoir on one task, the lowest seed that solves it on the tuning episodes
is taken, or else the best there. The returns on an agent's card play no part.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from mwi.models import agent_file
from mwi.models.catalogue import AGENTS
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.play import TUNING_SEED
from mwi.reservoirs.tasks.suite import slug
from mwi.store import write_bytes
from mwi.train.ppo.algorithm import fast_player
from mwi.train.ppo.run import returns

SOLVED = {"CartPole-v1": 475, "MountainCarContinuous-v0": 90}  # gymnasium's thresholds

runs = defaultdict(dict)
for path in map(agent_file.locate, map(Path, sys.argv[1:])):
    card = agent_file.read_card(path)
    runs[card["reservoir"], card["task"]][card["seed"]] = path
for (name, task), by_seed in runs.items():
    scores = dict.fromkeys(sorted(by_seed), 0.0)
    for seed in scores if task in SOLVED else ():
        player = fast_player(agent_file.read(by_seed[seed], Policy))
        scores[seed] = float(np.mean(returns(player, task, TUNING_SEED)))
    seed = max(scores, key=lambda seed: min(scores[seed], SOLVED.get(task, 0)))
    write_bytes(AGENTS / slug(task) / f"{name}.safetensors", by_seed[seed].read_bytes())
    print(f"{name} on {task}: seed {seed}", *[scores] * any(scores.values()))
