"""A world model as a Gymnasium VectorEnv, which steps all its episodes as one batch."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from marl_wm_envs._accelerate import Captured
from marl_wm_envs.core.arrays import check_actions
from marl_wm_envs.core.env import UNCERTAINTY
from marl_wm_envs.core.errors import ActionError, ConfigError, ResetNeededError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.lineage import Lineage
from marl_wm_envs.core.memory import check_memory, memory_errors
from marl_wm_envs.core.spaces import MASK_KEY, flat_bounds
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.world_model.frames import ModelState
from marl_wm_envs.world_model.imagination import Step, StepFunction, StepRules
from marl_wm_envs.world_model.model import WorldModel, imagination_of

AUTORESET_MODES = {
    "next-step": AutoresetMode.NEXT_STEP,
    "same-step": AutoresetMode.SAME_STEP,
    AutoresetMode.NEXT_STEP: AutoresetMode.NEXT_STEP,
    AutoresetMode.SAME_STEP: AutoresetMode.SAME_STEP,
}


class VectorWorldModelEnv(VectorEnv):
    """Arrays are [envs, agents, ...], padded with zeros where agents differ.

    An agent's ending flag is set on the one step on which it ends. From then on it observes and earns zeros, and its
    action is ignored. Info holds `state`, `action_mask`, `alive`, `uncertainty` and `episode_over`, and in same-step
    mode also `final_obs` and `final_info`.

    Args:
        model: A fitted model, on whose device the steps run.
        num_envs: Episodes in the batch.
        autoreset_mode: "next-step" or "same-step", as in Gymnasium.
        tensors: Return tensors on the model's device, not NumPy arrays.
        pessimism, max_uncertainty, reward_fn, termination_fn, horizon, render_mode: As for `WorldModelEnv`, but
            the two functions take and give batches.
    """

    imagined = True

    @memory_errors()
    def __init__(
        self,
        model: WorldModel,
        num_envs: int = 1024,
        *,
        autoreset_mode: str | AutoresetMode = "next-step",
        tensors: bool = False,
        pessimism: float | None = None,
        max_uncertainty: float | None = None,
        reward_fn: StepFunction | None = None,
        termination_fn: StepFunction | None = None,
        horizon: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        check_counts(num_envs=num_envs)
        if autoreset_mode not in AUTORESET_MODES:
            raise ConfigError(f"autoreset_mode must be 'next-step' or 'same-step', not {autoreset_mode!r}")
        if render_mode not in (None, "rgb_array"):
            raise ConfigError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        rules = StepRules(
            pessimism=pessimism,
            max_uncertainty=max_uncertainty,
            reward_fn=reward_fn,
            termination_fn=termination_fn,
            horizon=horizon,
        )
        self._imagination = imagination_of(model, rules)
        self.model, self.num_envs, self.render_mode = model, num_envs, render_mode
        self.task_spec = spec = self._imagination.served_spec
        # The spaces hold two bounds for each number, beside the frames before and after a step.
        check_memory(4 * int(num_envs) * spec.frame_bytes, "a VectorWorldModelEnv", num_envs=num_envs)
        self.metadata = {"autoreset_mode": AUTORESET_MODES[autoreset_mode], "render_modes": ["rgb_array"]}
        self.single_observation_space = _box_with_zero(spec.observation_bounds)
        self.single_action_space = _joint_action_space(spec)
        self.single_state_space = spaces.Box(*flat_bounds(spec.state_space, spec.dtype), dtype=spec.dtype)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state_space = batch_space(self.single_state_space, num_envs)
        self._tensors, self._lineage = tensors, Lineage()
        self._action_bounds = torch.tensor(spec.action_bounds, device=self._imagination.device)
        self._discrete = torch.tensor(spec.action_counts, device=self._imagination.device) > 0
        self._over = torch.zeros(num_envs, dtype=torch.bool, device=self._imagination.device)
        self._state: ModelState | None = None
        self._step: Callable[[ModelState, Tensor], Step] = self._imagination.step
        if model.dynamics.accelerated and reward_fn is None and termination_fn is None:  # those run on the host
            self._step = Captured(self._step, self._imagination.device, self._imagination.generator)

    @classmethod
    def from_checkpoint(
        cls,
        path: PathLike,
        num_envs: int = 1024,
        *,
        device: Device = None,
        dynamics: type | str | None = None,
        **options: Any,
    ) -> Self:
        """Takes the constructor's options, and the `dynamics` of `WorldModel.load`."""
        return cls(WorldModel.load(path, device, dynamics=dynamics), num_envs, **options)

    @memory_errors()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options["start"]` is a logged step, a state, or one state for each episode. Autoresets do not reuse it."""
        if (seed := self._lineage.seed_for(seed)) is not None:
            self._imagination.seed(seed)
            super().reset(seed=int(seed))
        self._state = self._imagination.start((options or {}).get("start"), self.num_envs)
        self._over = torch.zeros_like(self._over)
        return self._view(self._state, self._over.float(), self._over)

    @memory_errors()
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state, resetting = self._running("step"), self._over
        # An episode that is about to be reset ignores its actions, as absent agents do.
        step = self._step(state, self._checked(actions, state, state.alive & ~resetting[:, None]))
        going = ~resetting[:, None]
        results = [self._out(part) for part in (step.rewards * going, step.terminated & going, step.truncated & going)]
        uncertainty, over = step.uncertainty * ~resetting, step.over & ~resetting

        same_step = self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
        self._state = self._restarted(step.state, over if same_step else resetting)
        observations, info = self._view(self._state, uncertainty, over)
        if same_step:
            info["final_obs"], info["final_info"] = self._view(step.state, uncertainty, over)
            info["_final_obs"], info["_final_info"] = self._out(over), self._out(over)
        else:
            self._over = over
        return observations, results[0], results[1], results[2], info

    def state(self) -> Any:
        """[envs, features]"""
        return self._out(self._imagination.format.states(self._running("state").frame))

    def render(self) -> tuple[Any, ...] | None:
        if self.render_mode is None:
            return None
        return tuple(map(self._imagination.renderer.draw, self._running("render").frame.cpu().numpy()))

    def _restarted(self, state: ModelState, rows: Tensor) -> ModelState:
        """With new episodes wherever `rows` [envs] is true. Counting those would make the host wait for a GPU."""
        if not (count := int(rows.sum()) if rows.is_cpu else self.num_envs):
            return state
        return state.replaced(rows, self._imagination.start(None, count).take(rows.cumsum(0) - 1))

    def _running(self, call: str) -> ModelState:
        if self._state is None:
            raise ResetNeededError(f"{call}() was called before reset()")
        return self._state

    def _out(self, tensor: Tensor) -> Any:
        """A copy that the caller may keep or change."""
        return tensor.clone() if self._tensors else tensor.cpu().numpy().copy()

    def _view(self, state: ModelState, uncertainty: Tensor, over: Tensor) -> tuple[Any, dict[str, Any]]:
        format, frames = self._imagination.format, state.frame
        info = {
            "state": format.states(frames),
            MASK_KEY: format.masks(frames).to(torch.int8),
            "alive": state.alive,
            UNCERTAINTY: uncertainty,
            "episode_over": over,
        }
        return self._out(format.observations(frames)), {name: self._out(tensor) for name, tensor in info.items()}

    def _checked(self, actions: Any, state: ModelState, acting: Tensor) -> Tensor:
        spec, device = self.task_spec, self._imagination.device
        try:
            given = actions.detach() if isinstance(actions, Tensor) else torch.from_numpy(np.array(actions, spec.dtype))
        except (ValueError, TypeError) as error:
            raise ActionError(f"actions must be one array of numbers, [envs, agents, ...]: {error}") from error
        if given.shape != (shape := (self.num_envs, *spec.action_shape)):
            raise ActionError(f"actions have shape {tuple(given.shape)}, not {shape}: one for each episode and agent")
        given = given.to(self._action_bounds).reshape(self.num_envs, spec.n_agents, -1)
        masks = self._imagination.format.masks(state.frame)

        # One flag leaves the device. The arrays follow only if there is a fault to name.
        low, high = self._action_bounds
        fine = ((given >= low) & (given <= high) & given.isfinite()).all(-1)
        chosen = given[..., :1] - low[:, :1] == torch.arange(masks.shape[-1], device=device)
        if (acting & ~(fine & (~self._discrete | (chosen & masks).any(-1)))).any():
            joint, alive, legal, steps = (tensor.cpu().numpy() for tensor in (given, acting, masks, state.steps))
            check_actions(spec, joint, alive, legal, lambda row: f"episode {row}, step {steps[row]}")
        given = torch.where(acting[..., None], given.nan_to_num(), 0).clamp(low, high).reshape(shape)
        return given.long() if all(spec.action_counts) else given


def episodes_of(env: VectorWorldModelEnv) -> dict[str, Any]:
    """What a run's checkpoint keeps of the running episodes."""
    generator = env._imagination.generator
    return env._running("state")._asdict() | {"over": env._over, generator.device.type: generator.get_state()}


def resume_episodes(env: VectorWorldModelEnv, state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Go on from `episodes_of`. Gives observations and infos, as a reset does."""
    device = env._imagination.device
    env._state = ModelState(*(state[name] for name in ModelState._fields)).to(device)
    env._over = state["over"].to(device)
    if device.type in state:
        env._imagination.generator.set_state(state[device.type])
    return env._view(env._state, torch.zeros_like(env._over).float(), env._over)


def _box_with_zero(bounds: np.ndarray) -> spaces.Box:
    return spaces.Box(np.minimum(bounds[0], 0), np.maximum(bounds[1], 0), dtype=bounds.dtype.type)


def _joint_action_space(spec: TaskSpec) -> spaces.Space:
    low, high = spec.action_bounds
    if all(spec.action_counts):
        return spaces.MultiDiscrete(list(spec.action_counts), start=low[:, 0].astype(np.int64))
    return spaces.Box(low, high, dtype=spec.dtype)
