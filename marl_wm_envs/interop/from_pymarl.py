"""PyMARL's MultiAgentEnv as a ParallelEnv."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.arrays import pack_actions, unpack_observations
from marl_wm_envs.core.env import Infos, Observations, SpecEnv, StepResult, layers
from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.precision import are_large, shown_as
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.interop.pymarl_view import LIMIT_KEY
from marl_wm_envs.tasks.starcraft import mark_launched

# EPyMARL's SMAC wrappers hand the seed of a reset to the game's `seed()`, which only tells the constructor's.
SEED_REFUSED = re.compile(r"\bseed\(\) (takes \d positional arguments? but|got an unexpected keyword argument 'seed')")


class FromPyMARL(SpecEnv):
    """PyMARL's or EPyMARL's MultiAgentEnv as a ParallelEnv, which can be recorded and shaped.

    That interface knows no deaths, so all agents stay until the episode is over. Many of its environments also report
    a time limit as an ending: docs/trainers.md says how the two are told apart.

    Args:
        env: A seed reaches it if its `reset` or its `seed` can use one. Boxes need `action_spaces` in `get_env_info`.
        name: For the spec.
        layout: Over the agents `agent_0`, `agent_1` and so on.
        info_keys: The numbers of its info to pass on, such as "battle_won". Each is 0 where it is missing.
    """

    def __init__(
        self, env: Any, name: str = "pymarl", layout: Layout | None = None, info_keys: Sequence[str] = ()
    ) -> None:
        if not hasattr(env, "get_env_info"):
            raise ConfigError(f"expected PyMARL's MultiAgentEnv, which has get_env_info, not a {type(env).__name__}")
        facts = env.get_env_info()
        agents = default_agents(facts["n_agents"])
        actions = facts.get("action_spaces") or [spaces.Discrete(facts["n_actions"])] * len(agents)
        seen, state = (unbounded(int(np.prod(facts[key]))) for key in ("obs_shape", "state_shape"))
        by_agent = dict.fromkeys(agents, seen), dict(zip(agents, actions, strict=True))
        super().__init__(TaskSpec(agents, *by_agent, state, facts[LIMIT_KEY], layout, name), None)
        self.env, self._info_keys = env, [info_keys] if isinstance(info_keys, str) else list(info_keys)
        self._everyone = np.ones(len(agents), bool)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        self.agents, seed = [], self._lineage.seed_for(seed)
        self._restart(seed)
        *_, simulator = layers(self.env)
        self._in_battle = hasattr(simulator, "_episode_count") and hasattr(simulator, "max_reward")
        if self._in_battle:
            mark_launched(simulator)
        if self._episode < 0 and any(map(are_large, [*self.env.get_obs(), self.env.get_state()])):
            self._widen()
        self.agents, self._episode, self._step = list(self.possible_agents), self._episode + 1, 0
        return self._observe({})

    def _serve(self, spec: TaskSpec) -> None:
        super()._serve(spec)
        self.metadata["render_modes"] = []

    def _widen(self) -> None:
        """The interface declares no spaces, so only an episode can show that float32 will not do."""
        spec = self.task_spec
        seen, state = (unbounded(size, dtype=np.float64) for size in (spec.observation_sizes[0], spec.state_size))
        by_agent = dict.fromkeys(spec.agents, seen)
        self._serve(replace(spec, observation_spaces=by_agent, state_space=state, double_precision=True))

    def _restart(self, seed: int | None) -> None:
        if seed is not None and _takes_seed(self.env.reset):
            try:
                self.env.reset(seed=seed)
                return
            except TypeError as error:
                if not SEED_REFUSED.search(str(error)):
                    raise
        elif seed is not None and _takes_seed(getattr(self.env, "seed", None)):
            with suppress(NotImplementedError):  # that of the base class
                self.env.seed(seed=seed)
        self.env.reset()

    def step(self, actions: dict[str, Any]) -> StepResult:
        if self._steps_past_the_end(actions):
            return {}, {}, {}, {}, {}
        spec, agents, where = self.task_spec, self.agents, f"episode {self._episode}, step {self._step}"
        result = self.env.step(pack_actions(spec, actions, self._everyone, self._masks, where))
        (reward, over, cut), info = result[1:4] if len(result) == 5 else (*result[:2], False), result[-1]
        self._step += 1
        cut = self._timed_out(cut, info) if over else bool(cut or self._step >= spec.horizon)
        self._in_battle = "battle_won" in info
        if np.size(reward) not in (1, len(agents)):
            raise DataError(f"{where}: the reward must be the team's or one for each agent, not {reward!r}")
        rewards = dict(zip(agents, np.broadcast_to(np.ravel(reward), len(agents)).astype(float).tolist(), strict=True))
        self.agents = [] if over or cut else agents
        observations, infos = self._observe(info)
        return observations, rewards, dict.fromkeys(agents, bool(over) and not cut), dict.fromkeys(agents, cut), infos

    def _timed_out(self, truncated: bool, info: dict[str, Any]) -> bool:
        """Whether the task would have gone on, though the environment says that it has ended."""
        if LIMIT_KEY in info:
            return bool(info[LIMIT_KEY])
        if self._in_battle and not info:  # the game has crashed
            return True
        *_, simulator = layers(self.env)
        packages = {base.__module__.partition(".")[0] for base in type(simulator).__mro__}
        if "lbforaging" in packages:  # whose own limit may come before the wrapper's
            return bool(simulator.field.any())
        if "rware" in packages:  # which ends by its limits alone
            return True
        decided = info.get("battle_won") or info.get("dead_allies") == self.task_spec.n_agents
        return self._step >= self.task_spec.horizon and not (truncated or decided)

    def state(self) -> np.ndarray:
        self._require_reset("state")
        return shown_as(np.array(self.env.get_state(), float).ravel(), self.task_spec.dtype)

    def close(self) -> None:
        self.env.close()

    def _observe(self, info: dict[str, Any]) -> tuple[Observations, Infos]:
        spec = self.task_spec
        try:
            seen = shown_as(np.array(self.env.get_obs(), float), spec.dtype).reshape(spec.observation_bounds.shape[1:])
            self._masks = spec.full_masks
            if self._masks.size:
                self._masks = np.array(self.env.get_avail_actions(), bool).reshape(self._masks.shape)
        except ValueError as error:
            raise DataError(f"get_obs or get_avail_actions does not fit get_env_info: {error}") from error
        observations, infos = unpack_observations(spec, seen, self._masks, self._everyone)
        facts = {key: float(info.get(key, 0)) for key in self._info_keys}
        return observations, {agent: own | facts for agent, own in infos.items()}


def _takes_seed(method: Callable[..., Any] | None) -> bool:
    return callable(method) and "seed" in inspect.signature(method).parameters
