import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import mwi
from mwi.models import agent_file
from mwi.models.catalogue import shipped_agents
from mwi.reservoirs import networks
from mwi.reservoirs.tasks.suite import TASKS
from mwi.train.ppo.numba_policy.policy import NumbaPolicy

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture(scope="module")
def agent():
    return mwi.load_agent("weimann2004", "CartPole-v1")


@pytest.fixture(scope="module")
def episodes(agent):
    return agent.play(12, steps=60)


def lean(outputs):
    return outputs[..., 1] - outputs[..., 0]


@pytest.mark.slow
def test_twelve_gene_networks_solve_gymnasiums_own_cartpole():
    envs, means = gym.make_vec("CartPole-v1", 40, vectorization_mode="vector_entry_point"), []
    for name in networks.GENE_NETWORKS:
        player, seen = mwi.load_agent(name, "CartPole-v1"), envs.reset(seed=777)[0]
        live, returns = np.ones(40, dtype=bool), np.zeros(40)
        while live.any():
            seen, rewards, terminated, truncated, _ = envs.step(player.act(seen))
            returns, live = returns + rewards * live, live & ~terminated & ~truncated
        means.append(returns.mean())
    assert sum(mean >= 475 for mean in means) >= 12


def test_every_system_and_every_task_has_an_agent():
    shelf = shipped_agents()
    assert all("CartPole-v1" in shelf[name] for name in networks.SYSTEMS)
    assert shelf["weimann2004"] == list(TASKS)


def test_the_sites_hold_the_state_and_its_rates(agent, episodes):
    outputs, cache = agent.run_with_cache(episodes.tensor())
    assert agent.reservoir.name == "weimann2004"
    torch.testing.assert_close(cache["rates"], mwi.reservoir("weimann2004")(cache["state"]))
    torch.testing.assert_close(cache["output"], outputs)
    np.testing.assert_allclose(outputs.detach(), episodes.outputs, atol=1e-4)
    assert not mwi.check_sites(agent, episodes)["problem"].any()


def test_a_knock_out_holds_a_gene_only_inside_the_block(agent, episodes):
    seen = episodes.observations[0]
    with mwi.knock_out(agent, ["y1", "y3"], to=[0, 0.5]):
        cache, hurt = agent.run_with_cache(torch.tensor(seen))[1], agent.play(12, steps=60)
    assert cache["state"][:, [0, 2]].unique(dim=0).tolist() == [[0, 0.5]]
    assert not np.array_equal(hurt.outputs[:, 0], episodes.outputs[:, 0])
    assert np.array_equal(agent.play(12, steps=60).outputs, episodes.outputs)


@pytest.mark.parametrize("site", ["state", "rates"])
def test_the_studys_knock_out_is_the_hooks(site, agent, episodes):
    seen = episodes.observations[0]
    quick = NumbaPolicy(mwi.load_agent("weimann2004", "CartPole-v1")).holding(site, 1, 0.3)
    with mwi.knock_out(agent, "y2", site=site, to=0.3):
        np.testing.assert_allclose(quick(seen), agent._outputs(seen), atol=1e-4)


def test_patching_names_species_and_the_rates_add_up(agent, episodes):
    clean, corrupt = episodes.observations[:, 5], episodes.observations[:, 30]
    exact = mwi.patch(agent, clean, corrupt, lean, over="rates")
    assert exact.df["unit"].tolist() == agent.reservoir.species
    assert exact.df["change"].sum() == pytest.approx(
        exact.source - exact.before, 1e-3
    )  # it is affine
    estimate = mwi.patch(agent, clean, corrupt, lean, over="rates", method="attribution")
    assert estimate.error(exact)["max"] < 1e-3
    assert exact.plot().data[0].z.shape == (1, 7)

    zeroed = mwi.ablate(agent, episodes, lambda out: lean(out).mean(1), over="state", kind="zero")
    with mwi.knock_out(agent, "y4"):
        assert zeroed.values[0, 3] == pytest.approx(
            lean(agent(episodes.tensor())).mean().item(), 1e-4
        )


def test_probes_steering_and_alignment_work_on_agents(agent, episodes):
    probe = mwi.train_probe(agent, episodes[:8], "action", site="rates", kind="logistic", epochs=40)
    guesses = probe.predict(agent, episodes[8:])[0]
    assert (guesses == episodes[8:].labels("action")).mean() > 0.75
    assert probe.predict(agent, episodes.observations[:, 0]).shape == (1, 12, 1)
    with mwi.steer(agent, site="output", direction=[0, 1e3]):
        assert agent.act(episodes.observations[:, 0]).tolist() == [1] * 12
    other = mwi.load_agent("almeida2019")
    fit = mwi.align(agent, episodes, other, site="encoded")
    assert fit.rotation.shape == (1, 7, 8)
    assert mwi.align(agent, episodes, agent, site="rates").cka == pytest.approx([1])


def test_the_future_return_is_the_discounted_sum(episodes):
    assert episodes.labels("future_return")[0, -3:] == pytest.approx([2.9701, 1.99, 1])
    assert episodes[2:5].df["return"].tolist() == [60] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: agent.act([0, 0, 0]), "no observation of CartPole-v1"),
        (lambda agent: agent.act([0, 0, 0, np.nan]), "NaN"),
        (lambda agent: agent.play(0), "one episode or more"),
        (lambda agent: mwi.knock_out(agent, "PER").__enter__(), "unknown species 'PER'.*y1"),
        (lambda agent: mwi.train_probe(agent, np.zeros((3, 4)), "action"), "agent.play"),
        (lambda agent: mwi.ablate(agent, np.zeros((3, 5)), lean, over="state"), r"\[game, 4\]"),
        (lambda agent: mwi.load_agent("lorenz", "Hopper-v4"), "lorenz plays CartPole-v1"),
        (lambda agent: mwi.load_agent("weimann2004"), "name a task"),
    ],
)
def test_bad_input_is_named(call, message, agent):
    with pytest.raises(ValueError, match=message):
        call(agent)


def test_an_agent_taken_for_a_checkpoint_is_told_its_loader(tmp_path):
    (tmp_path / "agent.safetensors").write_bytes(agent_file.locate("lorenz").read_bytes())
    for given in (tmp_path, "lorenz"):
        with pytest.raises(FileNotFoundError, match="load_agent opens it"):
            mwi.load(given)


def test_a_damaged_agent_is_refused(tmp_path):
    data = agent_file.locate("lorenz").read_bytes()
    for damaged in (data[:-100], data[:-4] + b"\1\2\3\4", data.replace(b"subtract", b"__call__")):
        (tmp_path / "agent.safetensors").write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            mwi.load_agent(tmp_path)


def test_version_1_of_the_agents_formats_still_opens(tmp_path):
    from mwi.studies.agents import records

    expected, agent = np.load(FIXTURES / "agent/expected.npz"), mwi.load_agent(FIXTURES / "agent")
    np.testing.assert_allclose(
        agent._outputs(expected["observations"]), expected["outputs"], atol=1e-4
    )
    (record,) = records.read(FIXTURES / "agent/record.safetensors")
    assert record.fingerprint == agent.card["fingerprint"]
    shutil.copy(FIXTURES / "agent/resume.safetensors", tmp_path)
    card = mwi.train_agent("markevich2004", "Pendulum-v1", tmp_path, steps=16384)
    assert card["curve"][0] == agent.card["curve"][0]
    assert len(card["curve"]) == 2


def test_sampled_actions_follow_the_policy_and_training_mode_changes_nothing():
    agent, seen = mwi.load_agent("weimann2004", "CartPole-v1"), np.zeros((4000, 4), np.float32)
    chance = agent(torch.zeros(4)).softmax(0)[1].item()
    assert agent.act(seen, sample=True).mean() == pytest.approx(chance, abs=0.03)
    assert (agent.act(seen, sample=True, seed=3) == agent.act(seen, sample=True, seed=3)).all()
    assert len({agent.act(seen[0], sample=True) for _ in range(200)}) == 2
    wanted, buffers = agent.play(2, steps=30).outputs, [b.clone() for b in agent.buffers()]
    np.testing.assert_array_equal(agent.train().play(2, steps=30).outputs, wanted)
    assert all(map(torch.equal, buffers, agent.buffers()))
    assert all(module.training for module in agent.encoder)

    swinging = mwi.load_agent("weimann2004", "Pendulum-v1")
    played = swinging.play(4, sample=True)
    noise = played.outputs - swinging(played.tensor()).detach().numpy()
    assert noise.std() == pytest.approx(swinging.log_std.exp().item(), rel=0.1)
