"""A finite list of actions for each agent, so that one update serves discrete and Box actions alike."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.distribution import ActionDistribution
from marl_wm_agents.replay import Frames

NOISE_REACH = 3.0  # standard deviations of the logged actions, where a Box allows that much


class Candidates(NamedTuple):
    """Discrete: every action, in order. Box: the logged action, draws from the actor, and then uniform noise."""

    actions: Tensor
    """[agents, batch or 1, candidates, width], as codes."""
    logged: Tensor
    """[agents, batch, 1, candidates]: the logged action, one-hot."""
    policy: Tensor
    """[agents, batch, candidates]: the chance that the actor picks each."""
    legal: Tensor
    """[agents, batch, candidates]: false for padding and for what a mask forbids."""
    eligible: Tensor
    """[agents, batch, candidates]: what an actor may be moved towards. Nothing for an absent agent."""

    def proposal(self) -> Tensor:
        """The distribution nu of SOLAR eq. 15, [agents, batch, candidates]: half the actor, and half uniform."""
        return (self.policy + self.legal / self.legal.sum(-1, keepdim=True).clamp(min=1)) / 2


def list_candidates(
    codec: ActionCodec, chosen: ActionDistribution, frames: Frames, logged: Tensor, draws: int
) -> Candidates:
    """`chosen` is [agents, batch, width], `logged` [batch, agents, width], and `draws` counts a Box's samples."""
    agents, batch, width = chosen.log_probs.shape
    count = width if chosen.box is None else max(frames.masks.shape[-1], 1 + 2 * draws)
    logged = logged.transpose(0, 1)
    actions = torch.eye(count, width, device=logged.device).expand(agents, 1, -1, -1)
    taken = nn.functional.pad(logged, (0, count - width))
    legal = nn.functional.pad(frames.masks.transpose(0, 1), (0, count - frames.masks.shape[-1]))
    policy = nn.functional.pad(chosen.log_probs.detach().exp(), (0, count - width))
    eligible = legal
    if chosen.mean is not None and chosen.log_std is not None:
        is_box, place = codec.box[:, :1, None], torch.arange(count, device=logged.device)
        low, high = codec.low[:, None, None], codec.high[:, None, None]
        mean, std = chosen.mean.detach()[:, :, None], chosen.log_std.detach().exp()[:, :, None]
        drawn = (mean + std * logged.new_empty(agents, batch, draws, width).normal_()).clamp(low, high)
        shares = logged.new_empty(agents, batch, count - 1 - draws, width).uniform_()
        noise = torch.lerp(low.clamp(min=-NOISE_REACH), high.clamp(max=NOISE_REACH), shares)
        actions = torch.where(is_box[..., None], torch.cat([logged[:, :, None], drawn, noise], 2), actions)
        taken = torch.where(is_box, place == 0, taken)
        policy = torch.where(is_box, ((place > 0) & (place <= draws)) / draws, policy)
        # A Gaussian fitted to far-flung noise would straddle the critic's peaks instead of climbing one.
        legal, eligible = legal | is_box, legal | (is_box & (place <= draws))
    return Candidates(actions, taken[:, :, None], policy, legal, eligible & frames.alive.T[..., None])


def draw(chances: Tensor, samples: int) -> Tensor:
    """One-hot [..., samples, candidates] from `chances` [..., candidates]. torch.multinomial would wait for a GPU."""
    totals = chances.cumsum(-1)[..., None, :]
    points = chances.new_empty(*chances.shape[:-1], samples, 1).uniform_() * totals[..., -1:]
    passed = nn.functional.pad(totals[..., :-1] <= points, (1, 0), value=True).float()
    return passed - nn.functional.pad(passed[..., 1:], (0, 1))
