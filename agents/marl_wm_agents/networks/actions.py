"""Actions as the networks see them: one-hot if discrete, and in standard scores of the logs if a Box."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.inputs import kept_scale, shares_scales, thinned
from marl_wm_envs.core.scaling import Scale
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.actions import ActionEncoder
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.streams.padding import is_padded


def box_actions(data: Episodes, agent: int) -> np.ndarray:
    """[rows, size]: a sample of those that the agent took, or one row within its bounds if it never acted."""
    size, steps = data.spec.action_sizes[agent], thinned(np.flatnonzero(data.alive[data.step_frames, agent]))
    if not len(steps):
        return np.zeros((1, size)).clip(*data.spec.action_bounds[:, agent, :size])
    return data.actions[steps, agent, :size]


def action_scale(examples: np.ndarray) -> Scale:
    """Of usable actions [rows, ...]. Far ones that remain are real, and an actor must reach them, so all count."""
    low, high = examples.min(0).astype(float), examples.max(0).astype(float)
    return Scale(low + (examples - low).mean(0), (examples - low).std(0), low, high)


def action_limits(logged: Episodes, usable: Episodes) -> np.ndarray:
    """[2, agents, widest action]: the bounds. One that only an unusable action reaches was inferred from it."""
    limits = logged.spec.action_bounds.astype(float)
    for agent, size in enumerate(logged.spec.action_sizes):
        taken = [data.actions[data.alive[data.step_frames, agent], agent] for data in (logged, usable)]
        if not logged.spec.action_counts[agent] and len(taken[1]):
            everything, rest = (action_scale(part[:, :size]) for part in taken)
            span, own = rest.high - rest.low, limits[:, agent, :size]
            own[0] = np.where(everything.low < rest.low - span, rest.low, own[0])
            own[1] = np.where(everything.high > rest.high + span, rest.high, own[1])
    return limits


class ActionCodec(Tables):
    """All but `limits` are [agents, width], the width being that of the widest code."""

    box: Tensor  # which entries belong to a Box
    mean: Tensor
    std: Tensor  # zero for a constant
    low: Tensor  # a Box's limits as codes, and zero elsewhere
    high: Tensor
    limits: Tensor  # [2, agents, widest action], in the task's units

    @classmethod
    def of(cls, spec: TaskSpec, scales: Sequence[np.ndarray | None], limits: np.ndarray) -> Self:
        """`scales` has the mean and the std [2, size] of each agent with a Box."""
        shape = spec.n_agents, ActionEncoder(spec).width
        box, mean, std, bounds = np.zeros(shape, bool), np.zeros(shape), np.ones(shape), np.zeros((2, *shape))
        for agent, (size, scale) in enumerate(zip(spec.action_sizes, scales, strict=True)):
            if scale is not None:
                box[agent, :size], (mean[agent, :size], std[agent, :size]) = True, scale
                bounds[:, agent, :size] = limits[:, agent, :size]
        largest = np.finfo(np.float32).max
        low, high = _scores(bounds, mean, std).clip(-largest, largest).astype(np.float32)
        return cls(None, box=box, mean=mean, std=std, low=low, high=high, limits=limits)

    @classmethod
    def fit(cls, data: Episodes, groups: Sequence[Sequence[int]], limits: np.ndarray) -> Self:
        """Under a Layout, an agent has the scale of its group, if that suits its actions."""
        spec, scales = data.spec, dict[int, np.ndarray]()
        for group in (group for group in groups if not spec.action_counts[group[0]]):
            examples = [box_actions(data, agent) for agent in group]
            mean, std, _, _ = action_scale(np.concatenate(examples))
            shared = [np.stack([mean, std])] if shares_scales(data) else []
            if is_padded(data):  # another task will use the entries that this one leaves at zero
                reach = abs(limits[:, group[0], : len(mean)]).max(0)
                shared.insert(0, np.stack([0 * mean, np.where(np.isfinite(reach), reach, std + (std == 0))]))
            scales |= {agent: kept_scale(shared, action_scale(own)) for agent, own in zip(group, examples, strict=True)}
        return cls.of(spec, [scales.get(agent) for agent in range(spec.n_agents)], limits)

    def encode(self, data: Episodes) -> Tensor:
        """The logged actions, [steps, agents, width]. An absent agent's are zeros."""
        return self.encode_rows(data.spec, data.actions, data.alive[data.step_frames])

    def encode_rows(self, spec: TaskSpec, actions: np.ndarray, acted: np.ndarray) -> Tensor:
        """Likewise for joint `actions` [rows, agents, ...] of those who `acted` [rows, agents]."""
        unscaled = ActionEncoder(spec)(torch.tensor(actions), torch.tensor(acted)).numpy()
        codes = _scores(unscaled, self.mean.cpu().numpy(), self.std.cpu().numpy()) * acted[..., None]
        return torch.tensor(codes, dtype=torch.float32, device=self.box.device)

    def clipped(self, codes: Tensor) -> Tensor:
        """`codes` [..., agents, width] with each Box within its limits."""
        return torch.where(self.box, codes.clamp(self.low, self.high), codes)

    def decode(self, spec: TaskSpec, codes: np.ndarray) -> np.ndarray:
        """[batch, agents, width] to joint actions within their spaces. A discrete action is its largest entry."""
        low, high = self.limits.cpu().numpy()
        boxes = (codes * self.std.cpu().numpy() + self.mean.cpu().numpy())[..., : low.shape[1]]
        actions = np.where(np.array(spec.action_counts)[:, None] > 0, codes.argmax(-1)[..., None] + low, boxes)
        return actions.clip(low, high).reshape(len(codes), *spec.action_shape).astype(spec.action_dtype)


def _scores(values: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Zero for a constant."""
    return np.divide(values - mean, std, out=np.zeros(values.shape), where=std > 0)
