"""One entry of the library: the local skill encoder, the action decoder and the global skill encoder."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.batch import Frames
from marl_wm_agents.config import NetworkConfig
from marl_wm_agents.networks.distribution import ILLEGAL
from marl_wm_agents.networks.population.layers import ActionOutput, AgentPooling, EntityTokens
from marl_wm_agents.networks.population.task import TaskInputs
from marl_wm_envs.nn.layers import EnsembleLinear

ECHO = 8  # features of an action in its context


class SkillLogProbs(NamedTuple):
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


class SkillMixture(NamedTuple):
    """Each agent draws a skill, and then an action."""

    prior: Tensor
    """[batch, agents, skills], as logarithms."""
    parameters: Tensor
    """[batch, agents, skills, 2 * width]: a Box's means and log stds, or the log probabilities over all skills."""
    box: Tensor
    """[batch, agents, width]"""

    def choose(self, rng: np.random.Generator | None) -> np.ndarray:
        """As `ActionDistribution.choose`."""
        prior, parameters, box = (part.cpu().numpy() for part in self)
        skills = (prior if rng is None else prior + rng.gumbel(size=prior.shape)).argmax(-1)
        outputs, log_std = np.split(np.take_along_axis(parameters, skills[..., None, None], 2)[:, :, 0], 2, -1)
        if rng is None:
            return outputs
        scores = outputs + rng.gumbel(size=outputs.shape)
        return np.where(box, rng.normal(outputs, np.exp(log_std)), scores)


class Head(nn.Module):
    """Skills are few and discrete, so every expectation over them is exact."""

    def __init__(self, config: NetworkConfig, skills: int) -> None:
        super().__init__()
        width = config.width
        self.skills, self.summary, self.decoder = skills, AgentPooling(config), ActionOutput(skills)
        if skills > 1:
            self.local = EnsembleLinear(1, 2 * width, skills, gain=0.1)
            self.echo = ActionOutput(ECHO, gain=1.0)
            self.hidden = EnsembleLinear(1, 2 * (width + ECHO), width, gain=1.4)
            self.correction = EnsembleLinear(1, width, skills, gain=0.5)

    def prior(self, context: Tensor) -> Tensor:
        """[1, rows, 2 * width] to [rows, skills]."""
        return self.local(context)[0].log_softmax(-1) if self.skills > 1 else torch.zeros_like(context[0, :, :1])

    def forward(self, task: TaskInputs, views: Sequence[EntityTokens], masks: Tensor) -> SkillMixture:
        """From each group's view, and `masks` [batch, agents, actions]."""
        priors, parts, box = [], [], task.codec.box
        for group, view in zip(task.groups, views, strict=True):
            tokens, context = self.summary(view)
            prior, spare = self.prior(context), (0, box.shape[1] - group.form.size)
            outputs, log_std = group.distributions(self.decoder(group, tokens, context), masks)
            if group.form.discrete:
                outputs = (prior[..., None] + outputs).logsumexp(1, keepdim=True).expand_as(outputs)
            priors.append(prior)
            padded = nn.functional.pad(outputs, spare, value=ILLEGAL), nn.functional.pad(log_std, spare)
            parts.append(torch.cat(padded, -1))
        return SkillMixture(task.joined(priors), task.joined(parts), box.expand(len(masks), -1, -1))

    def explain(
        self,
        task: TaskInputs,
        views: Sequence[EntityTokens],
        now: Frames,
        actions: Tensor,
        state_features: Tensor | None = None,
    ) -> SkillLogProbs:
        """From each group's view, codes [batch, agents, width], and the critics' `state_features`."""
        parts, echoes = [], []
        for group, view in zip(task.groups, views, strict=True):
            tokens, context = self.summary(view)
            likelihoods = group.likelihoods(self.decoder(group, tokens, context), now.masks, actions)
            parts.append(torch.stack([self.prior(context), *likelihoods], -1))
            if state_features is not None and self.skills > 1:
                echoes.append((self.echo(group, tokens, context) * group.basis(actions)).sum(-1))
        prior, logged, peaks = task.joined(parts).unbind(-1)
        if state_features is None or not echoes:
            return SkillLogProbs(prior, logged, peaks, prior)
        own = task.joined(echoes)
        inputs = torch.cat([state_features, own, own.mean(1, keepdim=True).expand_as(own)], -1)
        posterior = (prior + self.correction(self.hidden(inputs[None]).relu())[0]).log_softmax(-1)
        return SkillLogProbs(prior, logged, peaks, posterior)
