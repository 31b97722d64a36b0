"""What all of our ParallelEnvs share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pettingzoo import ParallelEnv

from marl_wm_envs.core.errors import ConfigError, ResetNeededError
from marl_wm_envs.core.lineage import Lineage
from marl_wm_envs.core.spec import TaskSpec

Observations = dict[str, Any]
Infos = dict[str, dict[str, Any]]
UNCERTAINTY, TASK_INDEX = "uncertainty", "task_index"  # keys of the infos
StepResult = tuple[Observations, dict[str, float], dict[str, bool], dict[str, bool], Infos]

# Where wrappers, conversions, our views and a stream keep what they play.
INNER = ("env", "aec_env", "par_env", "_env", "_team", "_view")


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps, outermost first. Below a stream comes its present task."""
    passed = set()
    while env is not None and id(env) not in passed:
        passed.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        env = next((own[name] for name in INNER if hasattr(own.get(name), "reset")), None)


def stream_in(env: Any) -> Any:
    """The outermost TaskStream among the layers of `env`, or None."""
    return next((layer for layer in layers(env) if hasattr(type(layer), "set_task")), None)


def holder_of_training(env: Any) -> Any:
    """The outermost layer of `env` that has the switch `training`, through other people's wrappers. Or None."""
    while env is not None and "training" not in vars(env) and not hasattr(type(env), "training"):
        env = vars(env).get("env", vars(env).get("aec_env"))
    return env


def pass_on_training(env: Any, training: bool) -> None:
    if (holder := holder_of_training(env)) is not None:
        holder.training = training
    elif isinstance(batch := getattr(env, "unwrapped", None), SyncVectorEnv | AsyncVectorEnv):
        batch.set_attr("training", training)


class SpecEnv(ParallelEnv):
    """A ParallelEnv whose agents and spaces come from its `task_spec`."""

    def __init__(self, spec: TaskSpec, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ConfigError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self.agents: list[str] = []
        self._episode, self._overstepped, self._lineage = -1, -1, Lineage()
        self._serve(spec)

    def _serve(self, spec: TaskSpec) -> None:
        self.task_spec = spec
        self.metadata = {"name": spec.name, "render_modes": ["rgb_array"], "render_fps": 5, "is_parallelizable": True}
        self.possible_agents = list(spec.agents)
        own = TaskSpec.from_dict(spec.to_dict())  # a space holds a random generator, so none is shared
        self.observation_spaces = dict(own.observation_spaces)
        self.action_spaces = dict(own.action_spaces)
        self.state_space = own.state_space

    @property
    def np_random(self) -> np.random.Generator:
        """For wrappers such as SuperSuit's frame_skip_v0. A reset's seed fixes it."""
        return self._lineage.rng

    @np_random.setter
    def np_random(self, rng: np.random.Generator) -> None:
        self._lineage.rng = rng

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def render(self) -> np.ndarray | None:
        if self.render_mode is None:
            return None
        self._require_reset("render")
        return self._draw()

    def _draw(self) -> np.ndarray:
        raise NotImplementedError

    def _require_reset(self, call: str) -> None:
        if self._episode < 0:
            raise ResetNeededError(f"{call}() was called before reset()")

    def _steps_past_the_end(self, actions: Any) -> bool:
        """SuperSuit's black_death_v3 takes one more step, with no actions. Any other is an error."""
        self._require_reset("step")
        if self.agents:
            return False
        if not isinstance(actions, dict) or actions or self._overstepped == self._episode:
            raise ResetNeededError(f"episode {self._episode} has ended: call reset() before step()")
        self._overstepped = self._episode
        return True
