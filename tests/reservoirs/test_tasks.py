import importlib.util
import sys

import gymnasium as gym
import numpy as np
import pytest

import mwi
from mwi.dialogue.cards import CARDS
from mwi.reservoirs.tasks import envs
from mwi.reservoirs.tasks.classic import Classic
from mwi.reservoirs.tasks.suite import CLASSIC, TASKS


@pytest.mark.parametrize("task", CLASSIC)
def test_a_compiled_task_steps_as_gymnasiums_does(task):
    ours, theirs, rng = Classic(task, 1), gym.make(task), np.random.default_rng(0)
    ours.reset(0)
    theirs.reset(seed=0)
    size, endings = len(theirs.unwrapped.state), set()
    for step in range(3000):
        theirs.unwrapped.state = ours.states[0, :size].copy()
        speed = ours.states[0, size - 1] * (step < 1500)  # pumping reaches the goals and the limits
        push = np.sign(speed) * np.linspace(-3, 3, ours.spaces.n_outputs + 1)[1:]
        outputs = (rng.normal(size=(1, ours.spaces.n_outputs)) + push).astype(np.float32)
        after = ours.step(outputs)
        seen, reward, *ended, _ = theirs.step(ours.spaces.action(outputs)[0])
        np.testing.assert_allclose(after.observations[0], seen, atol=1e-5)
        assert after.rewards[0] == pytest.approx(reward, abs=1e-5)
        assert [after.terminated[0], after.truncated[0]] == ended
        if any(ended):
            endings.add(tuple(ended))
            theirs.reset()
    assert ((True, False) in endings) == (task != "Pendulum-v1")
    assert (False, True) in endings or task == "CartPole-v1"


@pytest.mark.parametrize("task", CLASSIC)
def test_a_compiled_task_starts_as_gymnasiums_does(task):
    ours, theirs = Classic(task, 2000), gym.make(task)
    ours.reset(0)
    seen = [theirs.reset(seed=seed)[0] for seed in range(2000)]
    ends = [np.percentile(x, [1, 99], axis=0) for x in (ours.observations, seen)]
    assert (np.abs(ends[0] - ends[1]) <= 0.15 * np.ptp(ends[1], axis=0)).all()


@pytest.mark.parametrize("task", TASKS)
def test_each_shipped_agent_acts_on_what_its_simulator_gives(task):
    if not all(map(importlib.util.find_spec, envs._MODULES.get(TASKS[task].extra, ()))):
        pytest.skip(f"needs the extra {TASKS[task].extra}")
    agent, env = mwi.load_agent("weimann2004", task), envs.make(task)
    action = agent.act(env.reset(seed=0)[0])
    assert env.action_space.contains(action)
    assert np.isfinite(env.step(action)[1])
    if TASKS[task].extra == "atari":
        meanings = env.unwrapped.get_action_meanings()
        for side in {"left", "right"} & CARDS[task].moves.keys():
            assert all(side.upper() in meanings[i] for i in CARDS[task].moves[side].actions)


@pytest.mark.parametrize(
    ("task", "module", "extra"),
    [
        ("Hopper-v4", "mujoco", "mujoco"),
        ("Walker2d-v5", "mujoco", "mujoco"),
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PointMaze_UMaze-v3", "gymnasium_robotics", "robotics"),
        ("dm_control/finger-spin-v0", "dm_control", "dm"),
    ],
)
def test_a_missing_simulator_says_what_to_install(task, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install .*\[{extra}\]"):
        envs.make(task)
