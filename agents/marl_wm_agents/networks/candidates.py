"""A finite list of actions for each agent, so that one update serves discrete and Box actions alike."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_agents.batch import Frames
from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.distribution import ILLEGAL, ActionDistribution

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


class Options(NamedTuple):
    """What each agent may do: every discrete action, or for a Box some points around the actor's mean."""

    actions: Tensor
    """[..., agents, options, width], as codes."""
    chances: Tensor
    """[..., agents, options]: the actor's. A Box's points are equally likely."""
    legal: Tensor
    """[..., agents, options]"""

    @classmethod
    def of(cls, policy: ActionDistribution, codec: ActionCodec, offsets: Tensor) -> "Options":
        """The `offsets` [..., points, width] are in the actor's deviations. There are at least `width` points."""
        width = policy.log_probs.shape[-1]
        count = width if policy.box is None else offsets.shape[-2]
        log_probs = nn.functional.pad(policy.log_probs.detach(), (0, count - width), value=ILLEGAL)
        actions = torch.eye(count, width, device=log_probs.device).expand(*log_probs.shape, -1)
        if policy.mean is not None and policy.log_std is not None:
            points = (policy.mean[..., None, :] + policy.log_std.exp()[..., None, :] * offsets).detach()
            points = points.clamp(codec.low[:, None], codec.high[:, None])
            actions = torch.where(codec.box[:, :1, None], points, actions)
            log_probs = log_probs.masked_fill(codec.box[:, :1], -math.log(count))
        return cls(actions, log_probs.exp(), log_probs > ILLEGAL / 2)

    @classmethod
    def drawn(cls, policy: ActionDistribution, codec: ActionCodec, points: int) -> "Options":
        """With at least that many draws from a Box's Gaussian."""
        *rows, width = policy.log_probs.shape
        shape = (*rows, max(points, width), width) if policy.box is not None else (0,)
        return cls.of(policy, codec, policy.log_probs.new_empty(shape).normal_())

    def best(self, values: Tensor, allowed: Tensor) -> Tensor:
        """[..., agents, width]: the one with the highest of `values` that is `allowed`, both [..., agents, options]."""
        place = values.masked_fill(~allowed, ILLEGAL).argmax(-1)[..., None, None]
        return self.actions.gather(-2, place.expand(*place.shape[:-1], self.actions.shape[-1]))[..., 0, :]


def draw(chances: Tensor, samples: int) -> Tensor:
    """One-hot [..., samples, candidates] from `chances` [..., candidates]. torch.multinomial would wait for a GPU."""
    totals = chances.cumsum(-1)[..., None, :]
    points = chances.new_empty(*chances.shape[:-1], samples, 1).uniform_() * totals[..., -1:]
    passed = nn.functional.pad(totals[..., :-1] <= points, (1, 0), value=True).float()
    return passed - nn.functional.pad(passed[..., 1:], (0, 1))
