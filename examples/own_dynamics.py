"""A world model of your own: a small ensemble of GRUs, in ordinary torch.

It learns a task whose observations hide part of the state, is saved and served as an environment, and gets a report.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from torch import nn
from torch.distributions import Bernoulli, Normal

from marl_wm_envs import (
    Dynamics,
    DynamicsConfig,
    ModelState,
    Prediction,
    Sequences,
    WorldModel,
    WorldModelEnv,
    evaluate,
    record,
    report,
)


@dataclass(frozen=True, kw_only=True)
class GRUDynamicsConfig(DynamicsConfig):
    """Each field is also a flag of `marl-wm fit --dynamics own_dynamics:GRUDynamics`."""

    updates: int = 800
    history: int = 20  # the length of the training sequences
    learning_rate: float = 0.01
    members: int = 3
    """Networks in the ensemble. Their disagreement is the uncertainty."""
    width: int = 32


class Member(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, width, batch_first=True)
        self.head = nn.Sequential(nn.Linear(inputs + width, 2 * width), nn.SiLU(), nn.Linear(2 * width, outputs))

    def forward(self, inputs, hidden):
        """`inputs` [batch, time, features] and `hidden` [batch, width] to the outputs and the next hidden state."""
        remembered, hidden = self.gru(inputs, hidden[None].contiguous())
        return self.head(torch.cat([inputs, remembered], -1)), hidden[0]


class GRUDynamics(Dynamics[GRUDynamicsConfig]):
    """Predicts a Gaussian over the frame's change and the rewards, and each agent's chance to go on."""

    config_type = GRUDynamicsConfig

    def build(self) -> None:
        agents, config = self.spec.n_agents, self.config
        self.sizes = [self.frame_size + agents, self.frame_size + agents, agents]
        inputs = self.frame_size + agents * self.action_width
        self.members = nn.ModuleList(Member(inputs, config.width, sum(self.sizes)) for _ in range(config.members))

    def initial(self, frame):
        return torch.zeros(len(frame), self.config.members, self.config.width, device=frame.device)

    def forward(self, frames, actions, memory):
        """From [batch, time, ...], each member's distributions [members, batch, time, ...] and the next memory."""
        inputs = torch.cat([self.frame_scale(frames), self.action_scale(actions).flatten(2)], -1)  # standard scores
        outputs, hidden = zip(*(member(inputs, memory[:, k]) for k, member in enumerate(self.members)), strict=True)
        mean, width, logits = torch.stack(outputs).split(self.sizes, -1)
        return Normal(mean, 0.01 + nn.functional.softplus(width)), Bernoulli(logits=logits), torch.stack(hidden, 1)

    def loss(self, batch: Sequences):
        values, goes_on, _ = self(batch.frames[:, :-1], batch.actions, self.initial(batch.frames[:, 0]))
        targets = torch.cat([self.frame_scale(batch.frames).diff(dim=1), self.reward_scale(batch.rewards)], -1)
        # Weighted by the predicted deviation, so that the columns that are easy do not take all the attention.
        errors = -(values.log_prob(targets) * values.scale.detach()).sum(-1)
        endings = -(goes_on.log_prob(batch.alive[:, 1:].float()) * batch.alive[:, :-1]).sum(-1)
        return (errors * batch.next_logged + endings)[:, batch.valid].mean()

    def step(self, state: ModelState, actions, generator) -> Prediction:
        values, goes_on, memory = self(state.frame[:, None], actions[:, None], state.memory)
        means = values.mean[:, :, 0]
        drawn = Normal(means.mean(0), values.scale[:, :, 0].mean(0)).sample()
        change, rewards = drawn.split([self.frame_size, self.spec.n_agents], -1)
        return Prediction(
            frame=self.frame_scale.inverse(self.frame_scale(state.frame) + change),
            rewards=self.reward_scale.inverse(rewards),
            alive=Bernoulli(logits=goes_on.logits[:, :, 0].mean(0)).sample() > 0,
            memory=memory,
            disagreement=means.std(0).mean(-1),
        )


class Carts(ParallelEnv):
    """Each of two agents pushes a cart, and pays for its distance from zero. It sees the position but not the speed."""

    metadata, possible_agents, steps = {"name": "carts"}, ["left", "right"], 20

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.positions, self.speeds = np.random.default_rng(seed).uniform(-2, 2, 2), np.zeros(2)
        return self.each(np.float32(self.positions)[:, None]), self.each([{}, {}])

    def step(self, actions):
        self.time += 1
        self.positions = self.positions + self.speeds
        self.speeds = 0.8 * self.speeds + 0.1 * (np.array([actions[agent] for agent in self.agents]) - 1)
        if timed_out := self.time == self.steps:
            self.agents = []
        parts = np.float32(self.positions)[:, None], -abs(self.positions), [False] * 2, [timed_out] * 2, [{}, {}]
        return tuple(map(self.each, parts))

    def each(self, values):
        return dict(zip(self.possible_agents, values, strict=True))


def push_towards_zero(observations, infos):
    return {agent: 1 - int(np.sign(seen[0])) * int(abs(seen[0]) > 0.5) for agent, seen in observations.items()}


def main(folder: Path) -> None:
    logs = record(Carts(), episodes=300, seed=0)  # random play
    model = WorldModel.fit(logs, dynamics=GRUDynamics, seed=0)
    print(report(model, logs))

    model.save(folder / "model.safetensors")
    env = WorldModelEnv.from_checkpoint(folder / "model.safetensors", dynamics=GRUDynamics)  # a file imports no code
    parallel_api_test(env)
    imagined, real = (evaluate(place, push_towards_zero, 50).mean for place in (env, Carts()))
    print(f"return: {logs.returns.mean():.1f} in the logs; of a rule, {imagined:.1f} imagined and {real:.1f} real")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
