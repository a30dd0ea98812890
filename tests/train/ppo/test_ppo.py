import json
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

import mwi
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.classic import make_envs
from mwi.reservoirs.tasks.envs import Envs
from mwi.train.ppo import algorithm, run
from mwi.train.ppo.algorithm import PPO, Rollout
from mwi.train.ppo.settings import Settings
from mwi.train.resume import SNAPSHOT_FILE
from tests.sbml import document, write

FEW = {"n_envs": 4, "n_steps": 64, "epochs": 2, "minibatch": 64}
SMALL = Settings(**FEW)


class Ticking(gym.Env):
    """Pays 1 a step and ends on the third, by a time limit or for good."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2, start=5)

    def __init__(self, limit):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, dtype=np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.age += 1
        over = self.age == 3
        return np.float32([self.age]), 1.0, over and not self.limit, over and self.limit, {}


for limit in (True, False):
    gym.register(f"Ticking{limit}-v0", Ticking, kwargs={"limit": limit})


def train_small(*args, **options):
    return mwi.train_agent(*args, settings=FEW, **options)


@pytest.mark.parametrize("limit", [True, False])
def test_only_a_time_limit_bootstraps_and_from_the_last_observation(limit, monkeypatch):
    monkeypatch.setattr(algorithm, "scale_rewards", lambda rewards, *_: rewards.copy())
    envs = Envs(f"Ticking{limit}-v0", 1)
    envs.reset(0)
    policy = Policy(mwi.reservoir("lorenz"), envs.spaces)
    ppo = PPO(policy, envs, Settings(n_envs=1, n_steps=7, gamma=0.5, gae_lambda=1))
    rollout, earned = ppo.collect(np.random.default_rng(0))
    value = policy.value(torch.tensor([[1.0], [3.0]])).tolist()
    last = 1 + 0.5 * value[1] * limit
    episode = [1.5 + last / 4, 1 + last / 2, last]
    assert abs(value[1]) > 0.01
    assert rollout.observations[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    np.testing.assert_allclose(rollout.returns, [*episode, *episode, 1 + value[0] / 2], atol=1e-4)
    assert earned == [3, 3]


def bent(x):
    return torch.tanh(x.roll(1, -1)) - x


@pytest.mark.parametrize("task", ["Acrobot-v1", "Pendulum-v1"])
@pytest.mark.parametrize("source", ["weimann2004", "kholodenko2000", "mlp", "random-3", bent])
def test_the_gradient_is_autograds_of_the_ppo_loss(source, task):
    scales = {"mean": [1.0] * 3, "deviation": [1.0] * 3} if callable(source) else {}
    envs, rng = make_envs(task, 4), np.random.default_rng(0)
    envs.reset(0)
    policy = Policy(mwi.reservoir(source, **scales), envs.spaces)
    ppo = PPO(policy, envs, SMALL)
    batch = ppo.collect(rng)[0]
    batch = batch._replace(log_probs=batch.log_probs + rng.normal(0, 0.2, 256).astype("f4"))
    ppo.net.train(True)
    ppo.backward(batch)

    seen, actions, old, gains, returns = map(torch.tensor, Rollout(*batch))
    outputs = policy.train()(seen)
    if envs.spaces.discrete:
        new = torch.distributions.Categorical(logits=outputs).log_prob(actions.argmax(1))
    else:
        normal = torch.distributions.Normal(outputs, policy.log_std.exp())
        new = (normal.log_prob(actions) + np.log(2 * np.pi) / 2).sum(1)
    ratio, gains = (new - old).exp(), (gains - gains.mean()) / (gains.std() + 1e-8)
    loss = -torch.min(gains * ratio, gains * ratio.clamp(0.8, 1.2)).mean()
    loss = loss + 0.5 * (policy.critic(policy._encode(seen))[:, 0] - returns).square().mean()
    trained = [p for p in policy.parameters() if p.requires_grad]
    slopes = torch.autograd.grad(loss, trained, materialize_grads=True)
    expected = torch.cat([slope.flatten() for slope in slopes]).numpy()
    np.testing.assert_allclose(ppo.net.gradients, expected, atol=1e-3 * abs(expected).max())


def test_the_step_is_torchs_adam_after_clipping():
    rng = np.random.default_rng(0)
    ours, moments = rng.normal(size=50).astype("f4"), np.zeros((2, 50), dtype="f4")
    theirs = torch.tensor(ours, requires_grad=True)
    optimiser = torch.optim.Adam([theirs], 0.01, eps=1e-5)
    for step, size in enumerate([1, 1e-3, 10, 1e-5], 1):
        gradient = rng.normal(0, size, 50).astype("f4")
        theirs.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([theirs], 0.5)
        optimiser.step()
        algorithm._adam(ours, gradient, moments, step, 0.01, 0.5)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)


def test_rewards_are_divided_by_the_deviation_of_the_discounted_return():
    rewards, ended = np.random.default_rng(0).normal(1, 3, (50, 4)), np.zeros((50, 4), dtype=bool)
    ended[20, 1] = True
    discounted = rewards.copy()
    for step in range(1, 50):
        discounted[step] += 0.9 * discounted[step - 1] * ~ended[step - 1]
    scaled = algorithm.scale_rewards(rewards, ended, np.zeros(4), np.array([1e-4, 0, 1]), 0.9)
    for step in (10, 49):
        np.testing.assert_allclose(scaled[step], rewards[step] / discounted[: step + 1].std(), 1e-3)


@pytest.mark.parametrize("kind", ["system", "random control", "module"])
def test_training_never_changes_the_dynamics(kind, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    grn = {
        "system": lambda: mwi.reservoir("almeida2019"),
        "random control": lambda: mwi.reservoir("random-3"),
        "module": lambda: mwi.reservoir(module, mean=[0] * 3, deviation=[1] * 3, signed=True),
    }[kind]()
    train_small(grn, "CartPole-v1", tmp_path, steps=600, seed=1)
    agent = mwi.load_agent(tmp_path, function=module if kind == "module" else None)
    start, x = (
        Policy(grn, agent.spaces, seed=1),
        1 + torch.arange(2.0 * len(grn.species)).view(2, -1),
    )
    assert torch.equal(agent.reservoir(x), start.reservoir(x))
    assert agent.scales == start.scales
    assert not torch.equal(agent.encoder[0].weight, start.encoder[0].weight)
    assert not torch.equal(agent.decoder[0].running_mean, start.decoder[0].running_mean)


def test_an_agent_learns_and_reloads_with_its_statistics(tmp_path):
    card = mwi.train_agent("weimann2004", "CartPole-v1", tmp_path, steps=40_000)
    assert np.mean(card["returns"]) > 5 * np.mean(card["random_returns"])
    reloaded = run.returns(mwi.load_agent(tmp_path)._outputs, "CartPole-v1")
    assert np.mean(reloaded) == pytest.approx(np.mean(card["returns"]), rel=0.02)
    assert [path.name for path in tmp_path.iterdir()] == ["agent.safetensors"]


def test_an_agent_outlives_its_sbml_file(tmp_path):
    made = document(
        {"A": 1, "B": 2},
        [({}, {"A": 1}, "1 / (1 + B^2)"), ({"A": 1}, {"B": 1}, "A"), ({"B": 1}, {}, "B")],
    )
    path = write(made, tmp_path / "mine.xml")
    train_small(path, "Pendulum-v1", tmp_path / "run", steps=256)
    grn = mwi.reservoir(path)
    path.unlink()
    agent = mwi.load_agent(tmp_path / "run")
    assert (agent.reservoir.name, agent.scales) == ("mine", grn.scales)
    assert torch.equal(agent.reservoir([3.0, 4.0]), grn([3.0, 4.0]))


def test_a_function_has_to_be_given_again(tmp_path):
    train_small(mwi.reservoir(bent, initial=[1, 2]), "Blackjack-v1", tmp_path, steps=256)
    assert mwi.load_agent(tmp_path, function=bent).act((14, 10, 0)) in (0, 1)
    with pytest.raises(ValueError, match="pass it as function="):
        mwi.load_agent(tmp_path)
    with pytest.raises(ValueError, match="not those of bent"):
        mwi.load_agent(tmp_path, function=torch.sin)


@pytest.mark.slow
def test_a_killed_run_resumes_and_another_run_is_refused(tmp_path, capsys):
    from mwi.cli import main

    arguments = ["train", "--reservoir", "lorenz", "--task", "CartPole-v1", "--steps", "32000"]
    arguments += ["--out", str(tmp_path), "--json"]
    with subprocess.Popen([sys.executable, "-m", "mwi", *arguments]) as process:
        while process.poll() is None and not (tmp_path / SNAPSHOT_FILE).exists():
            time.sleep(0.01)
        process.kill()
    before = run._SNAPSHOT.read_header(tmp_path / SNAPSHOT_FILE)["progress"]
    with pytest.raises(ValueError, match="another run, whose seed is 0, not 1"):
        mwi.train_agent("lorenz", "CartPole-v1", tmp_path, steps=32000, seed=1)

    assert main(arguments) == 0
    out, err = capsys.readouterr()
    card = json.loads(out)
    assert "resuming" in err
    assert card["curve"][: len(before["curve"])] == before["curve"]
    assert (len(card["curve"]), card["updates"]) == (4, 4 * 320)
    assert card["reward_statistics"][0] == pytest.approx(card["steps"])


def test_a_seed_gives_one_agent_and_leaves_the_global_generators_alone(tmp_path):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (
        train_small("mlp", "Pendulum-v1", tmp_path / str(i), steps=256, seed=seed)["fingerprint"]
        for i, seed in enumerate([3, 3, 4])
    )
    assert first == again != other
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--reservoir lorenz", "both --reservoir and --task"),
        ("classic --reservoir lorenz --task CartPole-v1", "a world does not go"),
        ("--reservoir lorenz --task CartPole-v1 --preset tiny", "--preset does not go"),
        ("--reservoir lorenz --task CartPol-v1", "no task 'CartPol-v1'"),
        ("--reservoir lorenz --task CartPole-v1 --seed -1", "seed 0 to"),
        ("--reservoir nothing.xml --task CartPole-v1", "no reservoir 'nothing.xml'"),
        ("", "name a world"),
    ],
)
def test_a_bad_command_exits_with_one_line_and_writes_nothing(arguments, message, tmp_path, capsys):
    from mwi.cli import main

    with pytest.raises(SystemExit, match="2"):
        main(["train", *arguments.split(), "--out", str(tmp_path / "run")])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("frozen", [True, False])
def test_with_frozen_statistics_an_update_at_a_rate_of_0_changes_nothing(frozen):
    from mwi.reservoirs.tasks.classic import make_envs

    envs, rng = make_envs("Pendulum-v1", 16), np.random.default_rng(0)
    settings = Settings(n_steps=64, epochs=2, learning_rate=0, freeze_after=1 if frozen else None)
    ppo = PPO(Policy(mwi.reservoir("weimann2004"), envs.spaces), envs, settings)
    ppo.net.weights[:] += rng.normal(0, 0.2, ppo.net.weights.shape)
    envs.reset(0)
    *_, logs = [ppo.update(ppo.collect(rng)[0], rng) for _ in range(2)]
    assert (logs["kl"] < 1e-9 and logs["clip_fraction"] == 0) == frozen


def test_a_frozen_norms_gradient_is_autograds():
    from mwi.train.ppo.numba_policy.layers import Norm

    module, x = torch.nn.BatchNorm1d(3).eval(), torch.randn(9, 3, requires_grad=True)
    module.running_var[:], pull = torch.tensor([0.5, 2, 3]), torch.randn(9, 3)
    (module(x) * pull).sum().backward()
    wanted, norm = module.weight.grad.clone(), Norm(module)
    norm.forward(x.detach().numpy().T.copy())
    np.testing.assert_allclose(norm.backward(pull.numpy().T.copy()).T, x.grad, atol=1e-6)
    np.testing.assert_allclose(module.weight.grad, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 1}, "unknown setting"),
        ({"gamma": 2}, "from 0 to 1"),
        ({"minibatch": 100}, "multiple"),
    ],
)
def test_a_bad_setting_is_named(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        mwi.train_agent("lorenz", "CartPole-v1", tmp_path, settings=settings)
