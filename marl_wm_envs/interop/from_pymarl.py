"""PyMARL's MultiAgentEnv as a ParallelEnv."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.arrays import pack_actions, unpack_observations
from marl_wm_envs.core.env import Infos, Observations, SpecEnv, StepResult
from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.interop.pymarl_view import LIMIT_KEY


class FromPyMARL(SpecEnv):
    """PyMARL's or EPyMARL's MultiAgentEnv as a ParallelEnv, which can be recorded and shaped.

    That interface knows no deaths, so all agents stay until the episode is over. An ending on the last allowed step
    counts as a time limit, unless the info has `battle_won`, or an `episode_limit` that is false.

    Args:
        env: A seed reaches it if its `reset` or its `seed` takes one. Boxes need `action_spaces` in `get_env_info`.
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
        self.metadata["render_modes"] = []
        self.env, self._info_keys = env, [info_keys] if isinstance(info_keys, str) else list(info_keys)
        self._everyone = np.ones(len(agents), bool)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        self.agents, seed = [], self._lineage.seed_for(seed)
        if seed is not None and _takes_seed(self.env.reset):
            self.env.reset(seed=seed)
        else:
            if seed is not None and _takes_seed(getattr(self.env, "seed", None)):
                self.env.seed(seed=seed)
            self.env.reset()
        self.agents, self._episode, self._step = list(self.possible_agents), self._episode + 1, 0
        return self._observe({})

    def step(self, actions: dict[str, Any]) -> StepResult:
        if self._steps_past_the_end(actions):
            return {}, {}, {}, {}, {}
        spec, agents, where = self.task_spec, self.agents, f"episode {self._episode}, step {self._step}"
        result = self.env.step(pack_actions(spec, actions, self._everyone, self._masks, where))
        (reward, over, cut), info = result[1:4] if len(result) == 5 else (*result[:2], False), result[-1]
        self._step += 1
        if self._step >= spec.horizon:
            cut = cut or not over or info.get(LIMIT_KEY, not info.get("battle_won"))
        cut = bool(cut or (over and info.get(LIMIT_KEY)))
        if np.size(reward) not in (1, len(agents)):
            raise DataError(f"{where}: the reward must be the team's or one for each agent, not {reward!r}")
        rewards = dict(zip(agents, np.broadcast_to(np.ravel(reward), len(agents)).astype(float).tolist(), strict=True))
        self.agents = [] if over or cut else agents
        observations, infos = self._observe(info)
        return observations, rewards, dict.fromkeys(agents, bool(over) and not cut), dict.fromkeys(agents, cut), infos

    def state(self) -> np.ndarray:
        self._require_reset("state")
        return np.array(self.env.get_state(), np.float32).ravel()

    def close(self) -> None:
        self.env.close()

    def _observe(self, info: dict[str, Any]) -> tuple[Observations, Infos]:
        spec = self.task_spec
        try:
            seen = np.array(self.env.get_obs(), np.float32).reshape(spec.observation_bounds.shape[1:])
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
