"""Multi-agent PPO (Yu et al., 2022), which makes datasets as in SOLAR's appendix B."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.checks import check_same_task
from marl_wm_agents.config import check_choice
from marl_wm_agents.losses import clipped_surrogate, generalised_advantages
from marl_wm_agents.networks import ActionDistribution, Scaling
from marl_wm_agents.networks.mlp import MLPActors, StateValue, scaling_from_bounds
from marl_wm_agents.networks.running import ROUNDING
from marl_wm_agents.online.collector import RolloutBuffer, RolloutCollector
from marl_wm_agents.online.environments import EnvSource, open_batch
from marl_wm_agents.online.identity import EarlyStop, identity
from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.nn.generators import own_streams
from marl_wm_envs.training.loop import Metrics
from marl_wm_envs.training.run import Run


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig:
    """Settings of multi-agent PPO. None of them depends on the reward's units."""

    steps: int = 500_000
    """Environment steps of one call to `learn`."""
    episodes: int = 32
    """Episodes that are played side by side."""
    rollout_steps: int = 32
    """Steps of each episode in a round."""
    epochs: int = 4
    """Passes over a round's steps."""
    minibatches: int = 4
    """Gradient steps in a pass."""
    learning_rate: float = 1e-3
    """Held for half of the steps, and then lowered to zero."""
    gamma: float = 0.97
    """Discount."""
    trace: float = 0.9
    """The lambda of generalised advantage estimation."""
    clip: float = 0.2
    """How far a round may move an action's probability, as a share."""
    entropy: float = 0.01
    """Weight of the entropy bonus."""
    guidance: float = 3.0
    """With a teacher: the first weight of imitating it, which falls to zero."""
    width: int = 64
    """Units in each of the networks' two hidden layers."""
    recurrent: bool = False
    """The actors remember the episode so far. They learn to do so over rollout_steps steps at most."""

    def __post_init__(self) -> None:
        counts = ("steps", "episodes", "rollout_steps", "epochs", "minibatches", "width")
        check_counts(**{name: getattr(self, name) for name in counts})
        check_range(0, 1, learning_rate=self.learning_rate, gamma=self.gamma, trace=self.trace, clip=self.clip)
        check_range(0, entropy=self.entropy, guidance=self.guidance)
        check_choice("recurrent", self.recurrent, (True, False))


class MAPPO(Agent[MAPPOConfig]):
    """Learns by playing, in a real task or in a world model. One actor serves all agents; the critic reads the state.

    Its `metrics` have a row for each round: `step`, the losses, and the mean raw `return` of finished episodes.

    >>> MAPPO(MAPPOConfig(episodes=2, rollout_steps=8), seed=0).learn("cn/2", steps=32)
    MAPPO(cn/2: 32 steps)
    """

    config_type = MAPPOConfig
    learns_online = True
    progress_unit = "step"

    @property
    def steps_done(self) -> int:
        """Environment steps that it has learned from."""
        return self.updates_done

    @property
    def gamma(self) -> float:
        return self.config.gamma

    @property
    def provenance(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {"behaviour": self.algorithm, "training_steps": self.steps_done}

    def build(self, scaling: Scaling) -> None:
        self.actors = MLPActors(scaling, self.config.width, self.config.recurrent)
        self.critic = StateValue(scaling.spec, self.config.width)

    def learn(  # type: ignore[override]
        self,
        env: EnvSource,
        steps: int | None = None,
        *,
        teacher: BatchPolicy | None = None,
        after_round: Callable[[Self], object] | None = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
    ) -> Self:
        """Play at least `steps` steps, by default the config's. A later call goes on from the present weights.

        Args:
            env: A task's name, a ParallelEnv (which is copied), a function that makes one, or a world model.
            steps: Counted over all episodes, and rounded up to whole rounds.
            teacher: A policy with `act_batch`. The actor is also drawn to its choices, less and less.
            after_round: Called with the agent, to evaluate or save it. Learning stops once it returns a true value.
            progress: Shows a bar.
            run: A folder for metrics and checkpoints, from which the same call resumes.
        """
        config, steps = self.config, self.config.steps if steps is None else steps
        check_counts(steps=steps)
        if teacher is not None and not isinstance(teacher, BatchPolicy):
            raise ConfigError(f"teacher must be a scripted policy or an agent, not a {type(teacher).__name__}")

        def after_step(done: int) -> bool:
            self.early_stop.has_stopped = after_round is not None and bool(after_round(self))
            return self.early_stop.has_stopped

        envs = open_batch(env, config.episodes, self.next_seed, config.gamma)
        with closing(envs), self.open_trainer(run, progress) as trainer:
            per_round, width = int(config.rollout_steps) * len(envs.now.alive), int(config.width)
            # A round's frames are held twice. Two networks have a gradient and two moments for each weight.
            least = 2 * per_round * envs.spec.frame_bytes + 2 * 4 * 4 * width**2
            check_memory(least, "MAPPO", episodes=len(envs.now.alive), rollout_steps=config.rollout_steps, width=width)
            if teacher is not None:
                check_same_task(teacher.spec, "the teacher", envs.spec, "the environment")
            if trainer.run is not None:
                with own_streams(self.device):
                    trainer.settings |= {"steps": steps, "played": identity(trainer.run, self.run_stage, envs, teacher)}
            if not hasattr(self, "scaling"):
                self.initialise(scaling_from_bounds(envs.spec))
            check_same_task(envs.spec, "the environment", self.spec, "this agent")
            with self.temporary_attributes():
                self.early_stop = EarlyStop(trainer.run, after_round)
                self.collector = RolloutCollector(envs, self.codec, teacher, trainer.seed)
                self.optimiser = torch.optim.Adam(
                    [*self.actors.parameters(), *self.critic.parameters()], eps=1e-5, fused=True
                )
                self.rounds, self.remaining = math.ceil(steps / per_round), 1.0
            self.train(trainer, self.rounds, after_step=after_step, stride=per_round, log_every=1)
        return self

    def sample(self, index: int) -> RolloutBuffer:
        """Play one round. The learning rate and the teacher's weight fall with the share of rounds that remain."""
        self.remaining = 1 - index / self.rounds
        self.optimiser.param_groups[0]["lr"] = self.config.learning_rate * min(1, 2 * self.remaining)
        return self.collector.collect(self.actors, self.config.rollout_steps)

    def update(self, batch: RolloutBuffer) -> Metrics:
        config = self.config
        with torch.no_grad():
            advantages, targets = self._advantages_and_targets(batch)
            self.actors.scale.absorb(batch.observations[batch.alive])
            self.critic.scale.absorb(batch.states.flatten(0, 1))
        if not config.recurrent:  # each step is then a sequence of its own
            batch = RolloutBuffer._make([*(part.flatten(0, 1)[:, None] for part in batch[:-1]), None])
            advantages, targets = advantages.reshape(-1, 1), targets.reshape(-1, 1)

        for _ in range(config.epochs):
            for rows in torch.randperm(len(targets), device=targets.device).chunk(config.minibatches):
                memory = None if batch.memory is None else batch.memory[rows]
                policy, _ = self.actors(batch.observations[rows], batch.masks[rows], memory, batch.over[rows])
                shares = batch.alive[rows] / batch.alive[rows].sum()
                ratios = (policy.log_prob(batch.actions[rows]) - batch.log_probs[rows]).clamp(max=20).exp()
                gain = (shares * clipped_surrogate(ratios, advantages[rows, :, None], config.clip)).sum()
                entropy = (shares * policy.entropy()).sum()
                critic_loss = (self.critic(batch.states[rows]) - targets[rows]).square().mean()
                loss = critic_loss - gain - config.entropy * entropy
                if self.collector.teacher is not None:
                    imitation = (shares * policy.log_prob(batch.teacher_actions[rows])).sum()
                    loss = loss - config.guidance * self.remaining * imitation
                self.optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.optimiser.param_groups[0]["params"], 1.0, foreach=True)
                self.optimiser.step()
        return {"return": self.collector.mean_return, "critic_loss": critic_loss, "entropy": entropy}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        return self.actors(observations, masks, memory)

    def _advantages_and_targets(self, batch: RolloutBuffer) -> tuple[Tensor, Tensor]:
        """Both [episodes, steps], in standard scores."""
        returns, config = self.critic.returns, self.config
        rewards, were_wild = self.critic.reward_limits(batch.rewards.double())
        if were_wild or not returns.count:
            # The critic's output is noise, which normalising would blow up into advice. All states then have the value
            # of the mean reward, so that a reward's origin changes nothing.
            lost = 1 - config.gamma * batch.continues.double().mean()
            returns.mean.copy_(rewards.mean() / lost if lost else 0 * lost)
            returns.count.zero_(), returns.variance.zero_()
        values, next_values = (
            returns.mean + returns.variance.sqrt() * self.critic(states).double()
            for states in (batch.states, batch.next_states)
        )
        advantages = generalised_advantages(
            rewards, values, next_values * batch.continues, batch.over, config.gamma, config.trace
        )
        targets = advantages + values
        returns.add(targets.reshape(-1, 1))
        std = advantages.std(correction=0)
        standard = torch.where(std > ROUNDING * targets.abs().max(), (advantages - advantages.mean()) / std, 0)
        return standard.float(), ((targets - returns.mean) * returns.scale).float()
