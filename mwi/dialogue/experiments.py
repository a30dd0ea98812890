"""What a conversation finds out by running the agent: what comes next, why, and what if."""

from __future__ import annotations

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import stats
from mwi.dialogue import designing, states
from mwi.dialogue.cards import CARDS
from mwi.dialogue.scenes import DESCRIBED, scene
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.envs import flatten, make
from mwi.reservoirs.tasks.suite import CLASSIC

Seen = Float[np.ndarray, " n"]
STEPS = 50


class Sequel(NamedTuple):
    seen: Seen
    steps: int
    ended: bool


def played_on(agent: Policy, seen: Seen) -> Sequel:
    """In gymnasium's own simulator, set to the state that the agent saw."""
    task = agent.card["task"]
    with closing(make(task)) as env:
        env.reset(seed=0)
        inner: Any = env.unwrapped
        if task in CLASSIC:
            inner.state = scene(task).state(np.array(seen, dtype=float))
        else:
            inner.goal = np.array(seen[2:4], dtype=float)
            inner.point_env.set_state(*np.array(seen[4:], dtype=float).reshape(2, 2))
        for step in range(1, STEPS + 1):
            observation, _, ended, _, _ = env.step(agent.act(seen))
            seen = np.asarray(flatten(env.observation_space, observation))
            if ended:
                return Sequel(seen, step, True)
    return Sequel(seen, STEPS, False)


def why(agent: Any, seen: Seen) -> tuple[str, dict[str, float]] | None:
    """Another move, and each species' share of the difference from it; None if there is none.

    The other move is that in the mirror image of the state or, failing that, in the nearest
    recorded state that gets one. Each species' rate is patched from this state into that one.
    """
    from mwi.hooks.circuits.patching import patch

    task = agent.card["task"]
    visited = states.bank(task).visited
    others = visited[np.argsort(np.square((visited - seen) / (visited.std(0) + 1e-6)).sum(1))]
    if task in DESCRIBED and scene(task).symmetric:
        others = np.vstack([designing.other_way(scene(task), seen, 0), others])
    own, *moves = (CARDS[task].move(a, agent.spaces) for a in agent.act(np.vstack([seen, others])))
    if (index := next((i for i, move in enumerate(moves) if move != own), None)) is None:
        return None
    pair = np.array([seen, others[index]], dtype=np.float32)
    outputs = torch.tensor(agent._outputs(pair))
    if agent.spaces.discrete:
        outputs = torch.eye(outputs.shape[1])[outputs.argmax(1)]

    def lead(found: Tensor) -> Tensor:
        return found @ (outputs[0] - outputs[1])

    shares = patch(agent, pair[:1], pair[1:], lead, over="rates").df.set_index("unit")["share"]
    return moves[index], shares.sort_values(ascending=False).to_dict()


def returns_without(agent: Any, genes: list[str]) -> dict[str, float]:
    """On the same episodes, with the 95% interval of the change."""
    from mwi.hooks.steering.knockouts import knock_out

    n, steps = 20 if agent.card["task"] in CLASSIC else 5, 1000
    before = agent.play(n, steps=steps).returns
    with knock_out(agent, genes):
        after = agent.play(n, steps=steps).returns
    change, low, high = stats.ratio(after - before, np.ones(1)).tolist()
    found = {"episodes": n, "intact": before.mean(), "knocked out": after.mean()}
    return {key: float(x) for key, x in found.items()} | {
        "change": change,
        "low": low,
        "high": high,
    }
