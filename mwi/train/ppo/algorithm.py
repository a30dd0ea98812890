"""Proximal policy optimisation (Schulman and others, 2017), as stable-baselines3 does it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32

from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.envs import Envs
from mwi.train.ppo.numba_policy.layers import Batch, Vector, f32, kernel
from mwi.train.ppo.numba_policy.policy import NumbaPolicy
from mwi.train.ppo.settings import Settings

PerStep = Float[np.ndarray, "step env"]

_ADAM_BETAS, _ADAM_EPS = (0.9, 0.999), 1e-5
_REWARD_CLIP = 10


class Rollout(NamedTuple):
    observations: Float32[np.ndarray, "sample n"]
    actions: Float32[np.ndarray, "sample output"]
    """Logits plus Gumbel noise, whose largest is the choice; or a Gaussian's unclipped sample."""
    log_probs: Float32[np.ndarray, " sample"]
    advantages: Float32[np.ndarray, " sample"]
    returns: Float32[np.ndarray, " sample"]


def fast_player(policy: Policy) -> NumbaPolicy:
    """The policy as training runs it, for playing many episodes without torch's overhead."""
    return NumbaPolicy(policy)


class PPO:
    def __init__(self, policy: Policy, envs: Envs, settings: Settings) -> None:
        self.net, self.envs, self.settings = NumbaPolicy(policy), envs, settings
        self.discrete = policy.spaces.discrete
        self.moments = np.zeros((2, len(self.net.weights)), dtype=f32)
        self.updates = 0
        self.reward_stats = np.array([1e-4, 0.0, 1.0])
        """The count, mean and variance of the discounted return."""
        self._discounted, self._earned = np.zeros((2, settings.n_envs))

    def collect(self, rng: np.random.Generator) -> tuple[Rollout, list[float]]:
        """A rollout, and the raw returns of the episodes that ended in it."""
        s, envs = self.settings, self.envs
        shape = (s.n_steps, s.n_envs, envs.spaces.n_outputs)
        spread = np.exp(self.net.log_std)
        noise = rng.gumbel(size=shape) if self.discrete else rng.standard_normal(shape) * spread
        actions, outputs = noise.astype(f32), np.empty(shape, dtype=f32)
        observations = np.empty((s.n_steps + 1, *envs.observations.shape), dtype=f32)
        transitions = []
        for step in range(s.n_steps):
            observations[step] = envs.observations
            outputs[step] = self.net(envs.observations)
            actions[step] += outputs[step]
            transitions.append(envs.step(actions[step]))
        observations[-1] = envs.observations
        reached, raw, terminated, truncated = map(np.array, zip(*transitions, strict=True))
        if not (np.isfinite(raw).all() and np.isfinite(observations).all()):
            raise FloatingPointError("the task gave a reward or an observation that is not finite")

        ended, cut = terminated | truncated, truncated & ~terminated
        rewards = scale_rewards(raw, ended, self._discounted, self.reward_stats, s.gamma)
        if cut.any():  # a time limit is not the end of the world: what would have followed counts
            rewards[cut] += s.gamma * self.net.value(reached[cut])
        flat = observations.reshape(-1, observations.shape[-1])
        values = self.net.value(flat).reshape(-1, s.n_envs)
        gains = advantages(rewards, values, ended, s.gamma, s.gae_lambda)
        taken, means = actions.reshape(s.rollout, -1), outputs.reshape(s.rollout, -1)
        log_probs = _log_probs(means.T.copy(), taken, self.net.log_std, self.discrete)[0]
        targets = (x.ravel().astype(f32) for x in (gains, gains + values[:-1]))
        return Rollout(flat[: s.rollout], taken, log_probs, *targets), self._returns(raw, ended)

    def _returns(self, rewards: PerStep, ended: Bool[np.ndarray, "step env"]) -> list[float]:
        totals, before, returns = self._earned + rewards.cumsum(0), np.zeros_like(self._earned), []
        for step, env in np.argwhere(ended):
            returns.append(float(totals[step, env] - before[env]))
            before[env] = totals[step, env]
        self._earned = totals[-1] - before
        return returns

    def update(self, rollout: Rollout, rng: np.random.Generator) -> dict[str, float]:
        s, logs = self.settings, []
        done = self.updates // (s.epochs * s.rollout // s.minibatch)
        self.net.train(s.freeze_after is None or done < s.freeze_after)
        for _ in range(s.epochs):
            order = rng.permutation(s.rollout)
            shuffled = [x[order].reshape(-1, s.minibatch, *x.shape[1:]) for x in rollout]
            for minibatch in zip(*shuffled, strict=True):
                logs.append(self.backward(Rollout(*minibatch)))
                self.updates += 1
                _adam(
                    self.net.weights,
                    self.net.gradients,
                    self.moments,
                    self.updates,
                    s.learning_rate,
                    s.max_grad_norm,
                )
        self.net.train(False)
        if not np.isfinite(self.net.weights).all():
            raise FloatingPointError("training diverged: a weight is not finite")
        names = ("value_loss", "kl", "clip_fraction")
        return dict(zip(names, np.mean(logs, 0).tolist(), strict=True))

    def backward(self, batch: Rollout) -> tuple[float, float, float]:
        """Set the gradient of the loss. The encoder takes its share of the critic's."""
        net, s = self.net, self.settings
        z = net.encoder.forward(batch.observations.T.copy())
        outputs, errors = net.actor.forward(z), net.critic.forward(z) - batch.returns
        log_probs, slopes = _log_probs(outputs, batch.actions, net.log_std, self.discrete)
        weights, kl, clipped = _surrogate(log_probs, batch.log_probs, batch.advantages, s.clip)
        if not self.discrete:
            net.log_std_gradient[:] = (slopes**2 * np.exp(2 * net.log_std)[:, None] - 1) @ weights
        from_actor = net.actor.backward(slopes * weights)
        from_critic = net.critic.backward(errors * (2 * s.value_weight / errors.size))
        net.encoder.backward(from_actor + from_critic)
        return np.vdot(errors, errors) / errors.size, kl, clipped


@kernel
def scale_rewards(
    rewards: PerStep,
    ended: Bool[np.ndarray, "step env"],
    discounted: Float[np.ndarray, " env"],
    stats: Float[np.ndarray, " 3"],
    gamma: float,
) -> PerStep:
    """Divided by the running deviation of the discounted return, which is carried on in place."""
    scaled, n = np.empty_like(rewards), len(discounted)
    for step in range(len(rewards)):
        discounted[:] = gamma * discounted + rewards[step]
        share, shift = n / (stats[0] + n), discounted.mean() - stats[1]
        stats[0] += n
        stats[1] += share * shift
        stats[2] = (1 - share) * (stats[2] + share * shift**2) + share * discounted.var()
        scaled[step] = rewards[step] / np.sqrt(stats[2] + 1e-8)
        discounted[ended[step]] = 0
    return scaled.clip(-_REWARD_CLIP, _REWARD_CLIP)


@kernel
def advantages(
    rewards: PerStep,
    values: Float32[np.ndarray, "step+1 env"],
    ended: Bool[np.ndarray, "step env"],
    gamma: float,
    gae_lambda: float,
) -> PerStep:
    gains = np.empty_like(rewards)
    for env in range(rewards.shape[1]):
        gain = 0.0
        for step in range(len(rewards) - 1, -1, -1):
            ahead = 0.0 if ended[step, env] else gamma * (values[step + 1, env] + gae_lambda * gain)
            gains[step, env] = gain = rewards[step, env] + ahead - values[step, env]
    return gains


@kernel
def _log_probs(
    outputs: Batch, actions: Float32[np.ndarray, "batch output"], log_std: Vector, discrete: bool
) -> tuple[Vector, Batch]:
    """And their slopes in the outputs. A Gaussian's constant is left out: only ratios are used."""
    n_outputs, n = outputs.shape
    log_probs, slopes = np.zeros(n, dtype=f32), np.empty_like(outputs)
    if discrete:
        for i in range(n):
            choice, top, total = 0, outputs[0, i], f32(0)
            for j in range(1, n_outputs):
                choice = j if actions[i, j] > actions[i, choice] else choice
                top = max(top, outputs[j, i])
            for j in range(n_outputs):
                slopes[j, i] = np.exp(outputs[j, i] - top)
                total += slopes[j, i]
            for j in range(n_outputs):
                slopes[j, i] = (j == choice) - slopes[j, i] / total
            log_probs[i] = outputs[choice, i] - top - np.log(total)
    for j in range(len(log_std)):
        precision = np.exp(f32(-2) * log_std[j])
        for i in range(n):
            gap = actions[i, j] - outputs[j, i]
            slopes[j, i] = gap * precision
            log_probs[i] -= f32(0.5) * gap * slopes[j, i] + log_std[j]
    return log_probs, slopes


@kernel
def _surrogate(new: Vector, old: Vector, gains: Vector, clip: float) -> tuple[Vector, float, float]:
    """The clipped loss's slope in each log probability; the KL estimate; the share clipped."""
    n = len(new)
    mean, deviation = gains.mean(), gains.std() * np.sqrt(n / (n - 1)) + 1e-8
    weights, kl, clipped = np.zeros(n, dtype=f32), 0.0, 0.0
    for i in range(n):
        change = min(new[i] - old[i], f32(40))  # near a pole the ratio would overflow
        ratio, gain = np.exp(change), (gains[i] - mean) / deviation
        kl += ratio - 1 - change
        clipped += abs(ratio - 1) > clip
        if not (ratio > 1 + clip if gain > 0 else ratio < 1 - clip):
            weights[i] = -gain * ratio / n
    return weights, kl / n, clipped / n


@kernel
def _adam(
    weights: Vector,
    gradients: Vector,
    moments: Float32[np.ndarray, "2 weight"],
    step: int,
    rate: float,
    max_norm: float,
) -> None:
    squares = 0.0
    for i in range(len(gradients)):
        squares += np.float64(gradients[i]) ** 2
    if not squares < np.inf:  # one state on a pole is no reason to lose the run
        return
    shrink = f32(min(1.0, max_norm / (np.sqrt(squares) + 1e-6)))
    beta1, beta2 = _ADAM_BETAS
    size, unbias = f32(rate / (1 - beta1**step)), f32(1 / np.sqrt(1 - beta2**step))
    first, second = moments[0], moments[1]
    for i in range(len(weights)):
        gradient = shrink * gradients[i]
        first[i] += f32(1 - beta1) * (gradient - first[i])
        second[i] += f32(1 - beta2) * (gradient * gradient - second[i])
        weights[i] -= size * first[i] / (np.sqrt(second[i]) * unbias + f32(_ADAM_EPS))
