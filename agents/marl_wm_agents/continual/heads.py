"""One entry of the library: the local skill encoder, the action decoder and the global skill encoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_agents.config import AgentConfig
from marl_wm_agents.continual.layers import ActionOutput, Scene, Summary
from marl_wm_agents.continual.task import Group, Task
from marl_wm_agents.replay import Frames
from marl_wm_envs.nn.layers import EnsembleLinear

ECHO = 8  # features of an action in its context


class Explanation(NamedTuple):
    """Of the logged actions, as logarithms. All are [batch, agents, skills]."""

    prior: Tensor
    """p(z | history)"""
    likelihoods: Tensor
    """pi(a | history, z)"""
    peaks: Tensor
    """The same for each skill's likeliest action."""
    posterior: Tensor
    """q(z | state, joint action, agent), or the prior where no state was given."""

    @property
    def approval(self) -> Tensor:
        """[batch, agents]: the log likelihood with z drawn from the prior, against the likeliest action's."""
        return (self.prior + self.likelihoods - self.peaks).logsumexp(-1)


class Head(nn.Module):
    """Skills are few and discrete, so every expectation over them is exact."""

    def __init__(self, config: AgentConfig, skills: int) -> None:
        super().__init__()
        width = config.width
        self.skills, self.summary, self.decoder = skills, Summary(config), ActionOutput(skills)
        if skills > 1:
            self.local = EnsembleLinear(1, 2 * width, skills, gain=0.1)
            self.echo = ActionOutput(ECHO, gain=1.0)
            self.hidden = EnsembleLinear(1, 2 * (width + ECHO), width, gain=1.4)
            self.correction = EnsembleLinear(1, width, skills, gain=0.5)

    def prior(self, context: Tensor) -> Tensor:
        """[1, rows, 2 * width] to [rows, skills]."""
        return self.local(context)[0].log_softmax(-1) if self.skills > 1 else torch.zeros_like(context[0, :, :1])

    def forward(self, group: Group, view: Scene) -> tuple[Tensor, Tensor]:
        """The prior [rows, skills], and each skill's numbers for the actions, [rows, skills, numbers]."""
        tokens, context = self.summary(view)
        return self.prior(context), self.decoder(group, tokens, context)

    def explain(
        self, task: Task, views: Sequence[Scene], now: Frames, actions: Tensor, situations: Tensor | None = None
    ) -> Explanation:
        """From each group's view, codes [batch, agents, width], and the critics' `situations`."""
        parts, echoes = [], []
        for group, view in zip(task.groups, views, strict=True):
            tokens, context = self.summary(view)
            likelihoods = group.likelihoods(self.decoder(group, tokens, context), now.masks, actions)
            parts.append(torch.stack([self.prior(context), *likelihoods], -1))
            if situations is not None and self.skills > 1:
                echoes.append((self.echo(group, tokens, context) * group.basis(actions)).sum(-1))
        prior, logged, peaks = task.joined(parts).unbind(-1)
        if situations is None or not echoes:
            return Explanation(prior, logged, peaks, prior)
        own = task.joined(echoes)
        inputs = torch.cat([situations, own, own.mean(1, keepdim=True).expand_as(own)], -1)
        posterior = (prior + self.correction(self.hidden(inputs[None]).relu())[0]).log_softmax(-1)
        return Explanation(prior, logged, peaks, posterior)
