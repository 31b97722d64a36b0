"""One round of MAPPO: play, then improve on what was played."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.config import MAPPOConfig
from marl_wm_agents.equations import clipped_surrogate, generalised_advantages
from marl_wm_agents.mappo.arena import Arena, Sight
from marl_wm_agents.mappo.networks import Networks
from marl_wm_agents.mappo.scales import ROUNDING
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.policy import BatchPolicy, NoisyPolicy
from marl_wm_envs.nn.optimiser import Adam, rate_on
from marl_wm_envs.tasks.network_policy import NetworkPolicy
from marl_wm_envs.training.state import Attributes, Part


class Played(NamedTuple):
    """All are [steps, episodes, ...]. A situation is the state joined with who is alive."""

    observations: Tensor
    masks: Tensor
    alive: Tensor
    situations: Tensor
    samples: Tensor
    advice: Tensor
    rewards: Tensor
    over: Tensor
    next_situations: Tensor
    continues: Tensor


class Training:
    """What lives for one call to `learn`."""

    def __init__(
        self, config: MAPPOConfig, networks: Networks, arena: Arena, teacher: BatchPolicy | None, seed: int
    ) -> None:
        self.config, self.networks, self.arena, self.teacher = config, networks, arena, teacher
        self.optimiser = Adam(networks.parameters(), rate_on(networks.box.device), eps=1e-5)
        self.rng, self.running = np.random.default_rng(seed), np.zeros(len(arena.now.alive))
        self.parts: dict[str, Part] = {
            "networks": networks,
            "optimiser": self.optimiser,
            "arena": arena,
            "play": Attributes(self, "rng", "running"),
        }
        for depth, policy in enumerate(_nested(teacher)):
            self.parts[f"teacher_{depth}"] = Attributes(policy, "rng")

    def play(self, policy: NetworkPolicy) -> tuple[Played, list[float]]:
        """Also gives the raw returns of the episodes that finished."""
        rows, returns = [], []
        policy.rng = self.rng
        for _ in range(self.config.rollout_steps):
            now = self.arena.now
            samples = policy.sample(now.observations, now.masks)
            advice = policy.encode(self.teacher.act_batch(now.observations, now.masks)) if self.teacher else samples
            rewards, over, after, raw_rewards = self.arena.step(policy.decode(samples))
            ahead = _situations(after), after.alive.any(1)
            rows.append(
                (now.observations, now.masks, now.alive, _situations(now), samples, advice, rewards, over, *ahead)
            )
            self.running += raw_rewards
            returns += self.running[over].tolist()
            self.running[over] = 0
        columns = (
            torch.from_numpy(np.array(column)).to(self.networks.box.device) for column in zip(*rows, strict=True)
        )
        played = Played(*columns)  # what has an origin keeps its precision until that is taken off
        return played._replace(samples=played.samples.float(), advice=played.advice.float()), returns

    def improve(self, played: Played, remaining: float) -> dict[str, float]:
        """`remaining` falls from 1 to 0 over the call to `learn`, and the rate and the teacher's weight with it."""
        config, networks = self.config, self.networks
        batch = Played(*(part.flatten(0, 1) for part in played))
        with torch.no_grad():
            played_with = networks.log_likelihood(networks.choices(batch.observations, batch.masks), batch.samples)
            advantages, targets = self._advantages_and_targets(played)
            networks.seen.absorb(batch.observations[batch.alive])
            networks.states.absorb(batch.situations)
        self.optimiser.rate.fill_(config.learning_rate * min(1, 2 * remaining))

        for _ in range(config.epochs):
            for rows in torch.randperm(len(targets), device=targets.device).chunk(config.minibatches):
                choices = networks.choices(batch.observations[rows], batch.masks[rows])
                weights = batch.alive[rows] / batch.alive[rows].sum()
                ratios = (networks.log_likelihood(choices, batch.samples[rows]) - played_with[rows]).clamp(max=20).exp()
                gain = (weights * clipped_surrogate(ratios, advantages[rows, None], config.clip)).sum()
                entropy = (weights * networks.entropy(choices)).sum()
                critic_loss = (networks.standard_values(batch.situations[rows]) - targets[rows]).square().mean()
                loss = critic_loss - gain - config.entropy * entropy
                if self.teacher:
                    imitation = (weights * networks.log_likelihood(choices, batch.advice[rows])).sum()
                    loss = loss - config.guidance * remaining * imitation
                networks.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(networks.parameters(), 1.0, foreach=True)
                self.optimiser.step()
        return {"critic_loss": critic_loss.item(), "entropy": entropy.item()}

    def _advantages_and_targets(self, played: Played) -> tuple[Tensor, Tensor]:
        """Both [steps * episodes], in standard scores."""
        returns, config = self.networks.returns, self.config
        rewards, were_wild = self.networks.reward_limits(played.rewards.double())
        if were_wild or not returns.count:
            # The critic's output is noise, which normalising would blow up into advice. All states then have the value
            # of the mean reward, so that a reward's origin changes nothing.
            lost = 1 - config.gamma * played.continues.double().mean()
            returns.mean.copy_(rewards.mean() / lost if lost else 0 * lost)
            returns.count.zero_(), returns.variance.zero_()
        values, next_values = (
            returns.mean + returns.variance.sqrt() * self.networks.standard_values(situations).double()
            for situations in (played.situations, played.next_situations)
        )
        advantages = generalised_advantages(
            rewards, values, next_values * played.continues, played.over, config.gamma, config.trace
        ).flatten()
        targets = advantages + values.flatten()
        returns.add(targets[:, None])
        std = advantages.std(correction=0)
        standard = torch.where(std > ROUNDING * targets.abs().max(), (advantages - advantages.mean()) / std, 0)
        return standard.float(), ((targets - returns.mean) * returns.scale).float()


def check_round_fits(config: MAPPOConfig, arena: Arena) -> None:
    """A round's frames are held twice. Two networks have a gradient and two moments for each weight."""
    episodes, width = len(arena.now.alive), int(config.width)
    least = 2 * int(config.rollout_steps) * episodes * arena.spec.frame_bytes + 2 * 4 * 4 * width**2
    check_memory(least, "MAPPO", episodes=episodes, rollout_steps=config.rollout_steps, width=width)


def _nested(policy: BatchPolicy | None) -> list[BatchPolicy]:
    """A noisy policy draws from two generators: its own, and that of the one within."""
    return [] if policy is None else [policy, *_nested(policy.base if isinstance(policy, NoisyPolicy) else None)]


def _situations(sight: Sight) -> np.ndarray:
    return np.concatenate([sight.states, sight.alive], 1)
