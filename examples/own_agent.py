"""An agent of your own: recurrent Q-learning with QMIX's mixer and a conservative penalty, in ordinary torch.

It learns a task that needs memory, is saved and loaded, and resumes a run that was interrupted.
"""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

from marl_wm_agents import Agent, AgentConfig, Batch, load_agent
from marl_wm_agents.networks import MonotonicMixer, Scaling, soft_update, target_copy
from marl_wm_envs import Run, evaluate, record


@dataclass(frozen=True, kw_only=True)
class RecurrentQMIXConfig(AgentConfig):
    """Each field is also a flag on the command line."""

    updates: int = 400
    recurrent: bool = True  # so batches hold sequences, [batch, time, ...]
    sequences: int = 32
    alpha: float = 0.1
    """Weight of the penalty on actions that the logs did not take."""
    target_rate: float = 0.05


class QNetwork(nn.Module):
    """All agents share it. Each reads its own observation and its index, and remembers the episode in a GRU."""

    def __init__(self, scaling: Scaling, width: int) -> None:
        super().__init__()
        spec = scaling.spec
        self.scale = scaling.observations()  # standard scores, so that the task's units do not matter
        self.embed = nn.Linear(max(spec.observation_sizes), width)
        self.identities = nn.Parameter(torch.zeros(spec.n_agents, width))
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, max(spec.action_counts))

    def forward(self, observations, masks, memory=None):
        """[batch, time, agents, ...] to each action's value. `memory` is [batch, agents, width]."""
        batch, _, agents, _ = observations.shape
        features = (self.embed(self.scale(observations)) + self.identities).relu()
        hidden = None if memory is None else memory.flatten(0, 1)[None]
        outputs, hidden = self.gru(features.transpose(1, 2).flatten(0, 1), hidden)
        values = self.head(outputs.unflatten(0, (batch, agents)).transpose(1, 2))
        return values.masked_fill(~masks, -1e6), hidden.view(batch, agents, -1)


class RecurrentQMIX(Agent[RecurrentQMIXConfig]):
    """For discrete actions. Whatever `build` keeps in attributes is saved, loaded and resumed."""

    config_type = RecurrentQMIXConfig

    def build(self, scaling: Scaling) -> None:
        spec, config = scaling.spec, self.config
        self.scale_states = scaling.states()
        mixer = MonotonicMixer(spec.n_agents, spec.state_size, config.width)
        self.online = nn.ModuleDict({"q": QNetwork(scaling, config.width), "mixer": mixer})
        self.target = target_copy(self.online)
        self.optimiser = torch.optim.Adam(self.online.parameters(), config.learning_rate)

    def update(self, batch: Batch) -> dict[str, torch.Tensor]:
        now, after = batch.now, batch.next
        # One pass over the first frame and all that follow it gives the values before and after each step.
        observations = torch.cat([now.observations[:, :1], after.observations], 1)
        masks = torch.cat([now.masks[:, :1], after.masks], 1)
        values, _ = self.online["q"](observations, masks)
        taken = (values[:, :-1] * batch.actions).sum(-1)  # the actions are one-hot
        team_value = self.online["mixer"](taken * now.alive, self.scale_states(now.states))

        with torch.no_grad():  # double Q-learning
            best = values[:, 1:].argmax(-1, keepdim=True)
            next_values = self.target["q"](observations, masks)[0][:, 1:].gather(-1, best)[..., 0]
            next_value = self.target["mixer"](next_values * after.alive, self.scale_states(after.states))
            targets = batch.rewards + self.gamma * batch.continues * next_value

        td_loss = (team_value - targets).square()[batch.valid].mean()
        penalty = (values[:, :-1].logsumexp(-1) - taken)[batch.valid[..., None] & now.alive].mean()
        self.optimiser.zero_grad()
        (td_loss + self.config.alpha * penalty).backward()
        self.optimiser.step()
        soft_update(self.target, self.online, self.config.target_rate)
        return {"td_loss": td_loss, "penalty": penalty}

    def act(self, observations, masks, memory):
        values, memory = self.online["q"](observations[:, None], masks[:, None], memory)
        return values[:, 0].argmax(-1), memory


class Recall(ParallelEnv):
    """Each of two agents is shown one of three cues. The team earns 1 if both name theirs four steps later."""

    metadata, possible_agents, steps = {"name": "recall"}, ["left", "right"], 5

    def observation_space(self, agent):
        return spaces.Box(0, self.steps, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.cues = dict(zip(self.agents, np.random.default_rng(seed).integers(3, size=2), strict=True))
        return {a: np.array([0, 1 + cue], np.float32) for a, cue in self.cues.items()}, self.each({})

    def step(self, actions):
        self.time += 1
        if ended := self.time == self.steps:
            self.agents = []
        seen, reward = np.array([self.time, 0], np.float32), float(ended and actions == self.cues)
        return self.each(seen), self.each(reward), self.each(ended), self.each(False), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def interrupt(updates: int) -> None:
    if updates == 250:
        raise KeyboardInterrupt


def main(folder: Path) -> None:
    logs = record(Recall(), episodes=500, seed=0)  # random play. Without memory, nothing does better.
    agent = RecurrentQMIX(seed=0).learn(logs)
    print(f"return: {logs.returns.mean():.2f} in the logs, {evaluate(Recall(), agent, 100).mean:.2f} learned")

    agent.save(folder / "agent.safetensors")
    loaded = load_agent(folder / "agent.safetensors", method=RecurrentQMIX)  # a file never imports code
    print(f"loaded: {evaluate(Recall(), loaded, 100).mean:.2f}")

    run = Run(folder / "run", checkpoint_seconds=0)
    with suppress(KeyboardInterrupt):
        RecurrentQMIX(seed=0).learn(logs, run=run, after_update=interrupt)
    resumed = RecurrentQMIX(seed=0).learn(logs, run=run)
    print(f"resumed exactly: {resumed.metrics == agent.metrics}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
