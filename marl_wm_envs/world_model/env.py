"""A world model as a PettingZoo ParallelEnv."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch

from marl_wm_envs.core.arrays import pack_actions, unpack_observations
from marl_wm_envs.core.env import UNCERTAINTY, Infos, Observations, SpecEnv, StepResult
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.spaces import unflatten
from marl_wm_envs.nn.devices import Device, pick_device
from marl_wm_envs.world_model.frames import ModelState
from marl_wm_envs.world_model.imagination import StepFunction, StepRules
from marl_wm_envs.world_model.model import WorldModel, imagination_of


class WorldModelEnv(SpecEnv):
    """Has the spaces of the task that was logged. Each info holds the step's `uncertainty`, from 0 to 1.

    `reset(options={"start": ...})` starts from a state, or from a logged step given by `Dataset.at`.

    Args:
        model: A fitted model. It is shared, not copied, unless it lies on another device.
        pessimism: None pays the sampled reward. A number pays the lowest that a member expects, less that many
            standard deviations of the logged reward for each unit of uncertainty.
        max_uncertainty: A step that is more uncertain truncates the episode. 1% of held-out steps exceed 0.5.
        reward_fn: Replaces the learned reward. It takes (state, actions, next_state) as flat arrays, and gives one
            number for the team or one for each agent.
        termination_fn: Likewise replaces the learned ending.
        horizon: Replaces the task's time limit.
        render_mode: None or "rgb_array".
        device: Where the steps run. One episode at a time is too little work for a GPU.
    """

    imagined = True

    def __init__(
        self,
        model: WorldModel,
        *,
        pessimism: float | None = None,
        max_uncertainty: float | None = None,
        reward_fn: StepFunction | None = None,
        termination_fn: StepFunction | None = None,
        horizon: int | None = None,
        render_mode: str | None = None,
        device: Device = "cpu",
    ) -> None:
        rules = StepRules(
            pessimism=pessimism,
            max_uncertainty=max_uncertainty,
            reward_fn=_batched(reward_fn),
            termination_fn=_batched(termination_fn),
            horizon=horizon,
        )
        if isinstance(model, WorldModel) and model.device.type != pick_device(device).type:
            model = model.to(device)
        self._imagination = imagination_of(model, rules)
        super().__init__(self._imagination.served_spec, render_mode)
        self.model = model

    @classmethod
    def from_checkpoint(
        cls, path: PathLike, *, device: Device = "cpu", dynamics: type | str | None = None, **options: Any
    ) -> Self:
        """Takes the constructor's options, and the `dynamics` of `WorldModel.load`."""
        return cls(WorldModel.load(path, device, dynamics=dynamics), device=device, **options)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        if (seed := self._lineage.seed_for(seed)) is not None:
            self._imagination.seed(seed)
        self._enter(self._imagination.start((options or {}).get("start"), 1))
        self._episode += 1
        return self._observe(self._alive, 0.0)

    def step(self, actions: dict[str, Any]) -> StepResult:
        if self._steps_past_the_end(actions):
            return {}, {}, {}, {}, {}
        where, acting = f"episode {self._episode}, step {self._state.steps.item()}", self._alive
        joint = torch.from_numpy(pack_actions(self.task_spec, actions, acting, self._masks, where)[None])
        step = self._imagination.step(self._state, joint.to(self._imagination.device))
        self._enter(step.state)
        observations, infos = self._observe(acting | self._alive, step.uncertainty.item())
        shown = [(index, agent) for index, agent in enumerate(self.possible_agents) if agent in infos]
        (paid,), (ended,), (left,) = step.rewards.tolist(), step.terminated.tolist(), step.left.tolist()
        cut = bool(step.cut)
        rewards, terminated = ({agent: values[index] for index, agent in shown} for values in (paid, ended))
        truncated = {agent: left[index] or (cut and agent in self.agents) for index, agent in shown}
        if cut:
            self.agents = []
        return observations, rewards, terminated, truncated, infos

    def state(self) -> Any:
        self._require_reset("state")
        return unflatten(self.state_space, self._frame)

    def state_uncertainty(self) -> float:
        """The uncertainty of the present state, whatever the action. A throttle reads it."""
        self._require_reset("state_uncertainty")
        moment = self._frame[: self.task_spec.state_size], self._packed, self._masks, self._alive
        return float(self.model.uncertainty(*(part[None] for part in moment))[0])

    def _enter(self, state: ModelState) -> None:
        self._state = state
        self._frame, self._alive = state.frame.cpu().numpy()[0], state.alive.cpu().numpy()[0]
        self._packed, self._masks = self._imagination.format.unpack(self._frame)
        self.agents = [agent for agent, alive in zip(self.possible_agents, self._alive.tolist(), strict=True) if alive]

    def _observe(self, shown: np.ndarray, uncertainty: float) -> tuple[Observations, Infos]:
        observations, infos = unpack_observations(self.task_spec, self._packed, self._masks, shown)
        return observations, {agent: info | {UNCERTAINTY: uncertainty} for agent, info in infos.items()}

    def _draw(self) -> np.ndarray:
        return self._imagination.renderer.draw(self._frame)


def _batched(function: StepFunction | None) -> StepFunction | None:
    return partial(_on_each, function) if callable(function) else function


def _on_each(function: StepFunction, *batches: np.ndarray) -> list[Any]:
    return [function(*row) for row in zip(*batches, strict=True)]
