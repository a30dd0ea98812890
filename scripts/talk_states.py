"""Record the states that `mwi talk` draws from: python scripts/talk_states.py MLP_RUN_FOLDER...

A scripted controller is the reference for the classic-control tasks, and the `mlp` control for
the task of each folder. It plays with random moves mixed in, so that it meets trouble too.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

from mwi.dialogue.cards import CARDS
from mwi.dialogue.states import Bank
from mwi.models import agent_file
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.classic import make_envs
from mwi.reservoirs.tasks.envs import Observations, make
from mwi.reservoirs.tasks.play import TUNING_SEED, Player, play, random_player
from mwi.train.ppo.algorithm import fast_player
from mwi.train.ppo.run import returns

EPISODES, STEPS, RANDOM_SHARE = 8, 500, 0.3
PER_MOVE, VISITED = 16, 128


def cartpole(seen: Observations) -> np.ndarray:
    lean = seen @ [0.05, 0.2, 3, 0.6]
    return np.stack([-lean, lean], 1)


def acrobot(seen: Observations) -> np.ndarray:
    """Torque against the upper link's swing pumps energy in."""
    pump = seen[:, 5] / 2 - seen[:, 4]
    return np.stack([-pump, np.full(len(seen), 0.05), pump], 1)


def mountain_car(seen: Observations) -> np.ndarray:
    return np.clip(200 * seen[:, 1:] + 0.1, -1, 1)


def pendulum(seen: Observations) -> np.ndarray:
    """Pump until there is the energy to stand, and near the top, balance."""
    cos, sin, spin = seen.T
    pump = spin * (15 * (1 - cos) - spin**2 / 2)
    return np.where(cos > 0.9, -10 * np.arctan2(sin, cos) - 2 * spin, pump)[:, None].clip(-2, 2)


def record(task: str, player: Player, name: str) -> None:
    card, envs, rng = CARDS[task], make_envs(task, EPISODES), np.random.default_rng(0)
    random = random_player(envs.spaces, 0)

    def wandering(seen: Observations) -> np.ndarray:
        return np.where(rng.random((len(seen), 1)) < RANDOM_SHARE, random(seen), player(seen))

    played = play(wandering, envs, TUNING_SEED, steps=STEPS, keep=STEPS)
    seen = np.unique(played.observations[played.mask], axis=0)
    scores = card.scores(np.asarray(player(seen)), envs.spaces)
    lead, by_move = np.diff(np.sort(scores)[:, -2:])[:, 0], {}
    for index, move in enumerate(card.moves):
        if (made := (scores.argmax(1) == index) & (lead > 0)).any():
            clear = seen[made & (lead >= np.quantile(lead[made], 0.75))]
            by_move[move] = rng.permutation(clear)[:PER_MOVE]
    with make(task) as env:
        box = gym.spaces.flatten_space(env.observation_space)
    # Where the task sets no bound, ten times the largest value seen stands in.
    reach = 10 * np.abs(seen).max(0) + 1
    bounds = np.array([np.maximum(box.low, -reach), np.minimum(box.high, reach)])
    Bank(name, by_move, rng.permutation(seen)[:VISITED], bounds).save(task)
    missing = ", ".join(card.moves.keys() - by_move.keys()) or "none"
    print(f"{task}: {name}; moves that it never makes: {missing}")


SCRIPTED = {
    "CartPole-v1": cartpole,
    "Acrobot-v1": acrobot,
    "MountainCarContinuous-v0": mountain_car,
    "Pendulum-v1": pendulum,
}
for task, controller in SCRIPTED.items():
    record(task, controller, "a scripted player")
    print(f"  its return is {np.mean(returns(controller, task)):.0f}")
for folder in sys.argv[1:]:
    policy = agent_file.read(agent_file.locate(Path(folder)), Policy)
    record(policy.card["task"], fast_player(policy), f"the {policy.card['reservoir']} control")
    print(f"  its return is {np.mean(policy.card['returns']):.0f}")
