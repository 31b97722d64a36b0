"""One head in one task, as a policy. Each agent reads its own observations only."""

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.acting import TeamPolicy, checked_batch, readable
from marl_wm_agents.continual.heads import Head
from marl_wm_agents.continual.layers import PopulationEncoder
from marl_wm_agents.continual.task import Task
from marl_wm_agents.networks.actor import ILLEGAL
from marl_wm_envs._accelerate.fusion.fused import Fused
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.policy import remembered
from marl_wm_envs.nn.devices import seeded


class SkillPolicy(TeamPolicy):
    """Samples a skill and then an action, or with `greedy` takes the likeliest. Only `live` networks may change."""

    def __init__(
        self,
        task: Task,
        encoder: PopulationEncoder,
        head: Head,
        memory: int,
        seed: int,
        greedy: bool = False,
        live: bool = False,
    ) -> None:
        super().__init__(task.spec)
        self.task, self.encoder, self.head, self.memory, self.greedy = task, encoder, head, memory, greedy
        self.reset(seed)
        spec, device = task.spec, task.order.device
        with seeded(seed, device):  # makes the layers of any kind that these networks have not met
            blank = np.zeros((1, spec.n_agents, 1 + memory, max(spec.observation_sizes)), spec.dtype)
            self._by_row(*(torch.tensor(part, device=device) for part in (blank, spec.full_masks[None])))
        self._choices = Fused(self._by_row, [*encoder.parameters(), *head.parameters()] if live else ())

    def act_batch(self, observations: np.ndarray, masks: np.ndarray, earlier: np.ndarray | None = None) -> np.ndarray:
        """`earlier` is [batch, memory, agents, features], the latest first. Without it, each row starts an episode."""
        spec, codes = self.spec, self.task.codes
        observations, masks = checked_batch(spec, observations, masks)
        if not len(observations):
            return np.zeros((0, *spec.action_shape), spec.action_dtype)
        blank = remembered(observations, None, self.memory)
        if earlier is not None and (np.shape(earlier) != blank.shape or not np.isfinite(earlier).all()):
            raise DataError(f"earlier must be finite and of shape {blank.shape}, and has {np.shape(earlier)}")
        moments = readable(spec, np.concatenate([observations[:, None], blank if earlier is None else earlier], 1))
        given = (torch.tensor(part, device=codes.box.device) for part in (moments.swapaxes(1, 2), masks))
        prior, both = (part.cpu().numpy() for part in self._choices(*given))

        skills = (prior if self.greedy else prior + self.rng.gumbel(size=prior.shape)).argmax(-1)
        centres, log_std = np.split(np.take_along_axis(both, skills[..., None, None], 2)[:, :, 0], 2, -1)
        return codes.choose(spec, centres, centres, log_std, None if self.greedy else self.rng)

    @torch.no_grad()
    def _by_row(self, histories: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """The prior [batch, agents, skills], and the skills' centres and log spreads [..., skills, 2 * width].

        A discrete agent's centres are the log probabilities over all skills.
        """
        priors, parts, width = [], [], self.task.codes.box.shape[1]
        for group in self.task.groups:
            prior, numbers = self.head(group, self.encoder.views(group, histories))
            centres, log_std = group.distributions(numbers, masks)
            if group.form.discrete:
                centres = (prior[..., None] + centres).logsumexp(1, keepdim=True).expand_as(centres)
            spare = 0, width - group.form.size
            priors.append(prior)
            padded = nn.functional.pad(centres, spare, value=ILLEGAL), nn.functional.pad(log_std, spare)
            parts.append(torch.cat(padded, -1))
        return self.task.joined(priors), self.task.joined(parts)
