"""PPO on CartPole beside stable-baselines3, with the same policy, settings and first weights."""

import time

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from threadpoolctl import threadpool_limits

import mwi
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.classic import Classic
from mwi.reservoirs.tasks.envs import Envs
from mwi.train.ppo.algorithm import PPO
from mwi.train.ppo.run import returns
from mwi.train.ppo.settings import Settings

TASK, ROLLOUTS, SEEDS, S = "CartPole-v1", 10, range(3), Settings()
CLOCK = mwi.reservoir("weimann2004")


def by_hand(x, t=0.0):
    """The peer gets the rates as one would write them, without the guards of our torch walk."""
    y1, y2, y3, y4, y5, y6, y7 = x.unbind(-1)
    rates = [
        9 * (y7 + 0.01) / (1.01 + (y3 / 0.56) ** 8 + y7) - 0.12 * y1,
        0.3 * y1**2 - 0.29 * y2 + 0.02 * y3,
        0.24 * y2 - 0.14 * y3,
        3.6 * y3**3 / (2.16**3 + y3**3) - 0.75 * y4,
        0.24 * y4 - 0.51 * y5 + 0.06 * y6,
        0.45 * y5 - 0.27 * y6 + 0.003 * y7,
        0.09 * y6 - 0.093 * y7,
    ]
    return torch.stack(rates, -1)


class Theirs(ActorCriticPolicy):
    def __init__(self, *arguments, ours, **options):
        super().__init__(*arguments, net_arch=[], **options)
        self.ours, self.action_net, self.value_net = ours, torch.nn.Identity(), ours.critic
        ours.encoded.register_forward_hook(lambda _, given, z: setattr(self, "z", z))
        self.mlp_extractor.forward = lambda seen: (ours(seen), self.z)
        self.mlp_extractor.forward_actor, self.mlp_extractor.forward_critic = ours, ours._encode
        self.optimizer = torch.optim.Adam(ours.parameters(), S.learning_rate, eps=1e-5)


def peer(seed):
    policy = Policy(CLOCK, Envs(TASK, 1).spaces, seed=seed)
    policy.reservoir.forward = by_hand
    envs = VecNormalize(make_vec_env(TASK, S.n_envs, seed), norm_obs=False, gamma=S.gamma)
    settings = {"n_steps": S.n_steps, "batch_size": S.minibatch, "n_epochs": S.epochs}
    settings |= {"gamma": S.gamma, "gae_lambda": S.gae_lambda, "clip_range": S.clip}
    settings |= {"vf_coef": S.value_weight, "max_grad_norm": S.max_grad_norm}
    model = sb3.PPO(
        Theirs,
        envs,
        S.learning_rate,
        policy_kwargs={"ours": policy},
        seed=seed,
        device="cpu",
        **settings,
    )
    model.learn(ROLLOUTS * S.rollout)
    return policy.eval()._outputs, [episode["r"] for episode in model.ep_info_buffer]


def ours(kind, seed, rollouts=ROLLOUTS):
    envs, rng, earned = kind(TASK, S.n_envs), np.random.default_rng(seed), []
    envs.reset(seed)
    ppo = PPO(Policy(CLOCK, envs.spaces, seed=seed), envs, S)
    for _ in range(rollouts):
        rollout, ended = ppo.collect(rng)
        ppo.update(rollout, rng)
        earned += ended
    return ppo.net, earned[-100:]


if __name__ == "__main__":
    torch.testing.assert_close(by_hand(CLOCK.initial), CLOCK(CLOCK.initial))
    arms = {
        "mwi": lambda seed: ours(Classic, seed),
        "mwi, on gymnasium's own task": lambda seed: ours(Envs, seed),
        "stable-baselines3": peer,
    }
    with threadpool_limits(1):
        ours(Classic, 0, rollouts=1)  # compiles
        for seed in SEEDS:
            for name, train in arms.items():
                start = time.process_time()
                player, earned = train(seed)
                rate = ROLLOUTS * S.rollout / (time.process_time() - start)
                print(
                    f"seed {seed}, {name}: {rate:,.0f} steps a CPU second; the last 100 episodes "
                    f"{np.mean(earned):.0f}, held out {np.mean(returns(player, TASK)):.0f}",
                    flush=True,
                )
