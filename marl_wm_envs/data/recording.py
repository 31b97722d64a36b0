"""Records play in any environment."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.adapters import AnyEnv, as_parallel, declared_limit
from marl_wm_envs.core.arrays import pack_actions, pack_observations
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.errors import DataError, MarlWmError, check_counts
from marl_wm_envs.core.evaluation import (
    ask,
    check_episode_ends,
    check_policy,
    check_same_spaces,
    live_agents,
    raw_step,
    reward_of,
    warn_of_another_version,
)
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.policy import Policy, RandomPolicy, episode_seeds, note_reward, reset_policy
from marl_wm_envs.core.progress import counted
from marl_wm_envs.core.scaling import needs_double
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec, check_horizon, joined_state_space
from marl_wm_envs.core.state import state_or_none
from marl_wm_envs.core.unshaped import unshaped
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.observed_spaces import holding, with_floats

Log = dict[str, np.ndarray]
"""The arrays of a Dataset, and `shown` [frames, agents]: whose observations count."""

LARGEST = float(np.finfo(np.float32).max)


def record(
    env: AnyEnv,
    policy: Policy | None = None,
    episodes: int = 100,
    seed: int | None = 0,
    *,
    layout: Layout | None = None,
    max_steps: int | None = None,
    progress: bool = False,
) -> Dataset:
    """Play `policy`, or legal random actions, and keep everything. `max_steps` truncates episodes.

    The rewards are the task's own, also through shaping. Whatever exception stops the play has the finished episodes
    as its `dataset`, or None if there are none.

    >>> from marl_wm_envs import make
    >>> record(make("cn/2"), episodes=3).n_transitions
    75
    """
    env = as_parallel(env)
    check_counts(episodes=episodes)
    check_horizon(max_steps=max_steps)
    seeds, recorder = episode_seeds(seed, episodes), None
    try:
        unshaped(env.reset, seed=seeds[0][0])
        recorder = Recorder(env, policy, layout, max_steps)
        warn_of_another_version(env, recorder.policy)
        for episode in counted(episodes, "Recording", progress):
            recorder.play(*seeds[episode])
    except BaseException as error:
        error.__dict__["dataset"] = recorder.dataset() if recorder and recorder.finished else None
        if recorder and not isinstance(error, MarlWmError):
            error.add_note(f"The recording stopped at {recorder.where}.")
        if recorder and recorder.finished:
            error.add_note(f"This exception's `dataset` holds the finished episodes: {len(recorder.finished)}.")
        raise
    return recorder.dataset()


class Recorder:
    """Checks each step as it comes, so that what it has finished always makes a Dataset. `env` has been reset."""

    def __init__(self, env: ParallelEnv, policy: Policy | None, layout: Layout | None, max_steps: int | None) -> None:
        spec, self._has_state, self._knows_horizon = describe(env)
        self.policy = RandomPolicy(spec) if policy is None else policy
        check_policy(self.policy)
        self._env, self._max_steps, self._step = env, max_steps, 0
        self._spec = replace(spec, layout=layout or spec.layout, double_precision=True)
        self._own_double = getattr(getattr(env, "task_spec", None), "double_precision", False)
        self._declares_state = self._has_state and hasattr(env, "state_space")
        self.finished: list[Log] = []

    @property
    def where(self) -> str:
        return f"episode {len(self.finished)}, step {self._step}"

    def play(self, seed: int, policy_seed: int) -> None:
        env, spec, self._step = self._env, self._spec, 0
        log = defaultdict[str, list[Any]](list)
        observations, infos = unshaped(env.reset, seed=seed)
        check_same_spaces(env, spec)
        reset_policy(self.policy, policy_seed)
        if not (live := list(env.agents)):
            raise DataError(f"episode {len(self.finished)}: no agent is alive after reset()")
        self._log_frame(log, observations, infos, live, [])
        while live:
            if self._max_steps is None:
                check_episode_ends(len(self.finished), self._step)
            acting, where = live, self.where
            actions = ask(self.policy, env, observations, infos)
            log["actions"].append(pack_actions(spec, _in_double(actions), log["alive"][-1], log["masks"][-1], where))
            observations, rewards, terminated, truncated, infos = raw_step(env, actions, where)
            log["rewards"].append([reward_of(a, rewards, where, LARGEST) if a in acting else 0.0 for a in spec.agents])
            note_reward(self.policy, sum(log["rewards"][-1]) / len(acting))
            self._step += 1
            live = [] if self._step == self._max_steps else live_agents(env, terminated, truncated)
            cut = [agent for agent in acting if not terminated.get(agent) and agent not in live]
            log["terminated"].append(self._among([agent for agent in acting if terminated.get(agent)]))
            log["truncated"].append(self._among(cut))
            if not live and any(agent not in observations for agent in cut):
                observations = {}  # a learner would bootstrap from the zeros of the one that is missing
            self._log_frame(log, observations, infos, live, acting)
        log["alive"][-1] = log["truncated"][-1]
        log["lengths"].append(self._step)
        log["has_final"].append(log["shown"][-1].any())
        self.finished.append({name: _compact(np.array(rows)) for name, rows in log.items()})

    def dataset(self) -> Dataset:
        arrays = {name: np.concatenate([log[name] for log in self.finished]) for name in self.finished[-1]}
        if not self._has_state:
            arrays["states"] = self._spec.join(arrays["observations"])
        spec, max_steps = self._fitted_spec(arrays, arrays.pop("shown")), self._max_steps
        limit = min(spec.horizon, max_steps or spec.horizon) if self._knows_horizon else 1
        if not self._knows_horizon and not arrays["truncated"][arrays["lengths"].cumsum() - 1].any():
            limit = min(filter(None, (max_steps, declared_limit(self._env))), default=1)  # the logs show none
        spec = replace(spec, horizon=max(limit, int(arrays["lengths"].max())))
        metadata = dict(getattr(self.policy, "provenance", {}))
        return Dataset(spec, metadata=metadata, blocks=np.arange(len(self.finished)), **arrays)

    def _fitted_spec(self, arrays: Log, shown: np.ndarray) -> TaskSpec:
        """With the precision and the bounds that the values call for."""
        spec, observations, states = self._spec, arrays["observations"], arrays["states"]
        wide_actions = arrays["actions"].dtype.kind == "f" and needs_double(arrays["actions"])
        double = self._own_double or wide_actions or any(map(needs_double, [observations, states, arrays["rewards"]]))
        dtype = np.float64 if double else np.float32
        joined = np.array_equal(np.asarray(states, dtype), np.asarray(spec.join(observations), dtype))

        def fitted(space: Any, values: np.ndarray, rows: np.ndarray) -> Any:
            low, high = (
                extreme(values, 0, initial=start, where=rows[:, None]).astype(dtype)
                for extreme, start in ((np.min, np.inf), (np.max, -np.inf))
            )
            return holding(with_floats(space, dtype) if double else space, low, high)

        declared = [spec.observation_spaces[agent] for agent in spec.agents]
        seen = [fitted(space, observations[:, index], shown[:, index]) for index, space in enumerate(declared)]
        if not self._has_state or (joined and spec.state_space == joined_state_space(declared, np.float64)):
            state_space: Any = joined_state_space(seen, dtype)
        else:
            state_space = spec.state_space if self._declares_state else with_floats(spec.state_space, dtype)
        actions = {a: with_floats(s, dtype) if wide_actions else s for a, s in spec.action_spaces.items()}
        return replace(
            spec,
            observation_spaces=dict(zip(spec.agents, seen, strict=True)),
            action_spaces=actions,
            state_space=fitted(state_space, states, np.any(shown, axis=1)),
            state_is_observations=joined,
            double_precision=double,
        )

    def _log_frame(
        self, log: dict[str, list[Any]], observations: dict[str, Any], infos: Any, live: list[str], acted: list[str]
    ) -> None:
        spec = self._spec
        try:
            if strangers := [agent for agent in live if agent not in spec.agents]:
                raise DataError(f"the live agents {strangers} are not among possible_agents")
            if blind := [agent for agent in live if agent not in observations]:
                raise DataError(f"the live agents {blind} have no observation")
            packed, masks = pack_observations(spec, observations, infos)
            if not abs(packed).max() <= LARGEST:
                index, column = np.argwhere(~(abs(packed) <= LARGEST))[0]
                found = f"column {column} of {spec.agents[index]} is {packed[index, column]}"
                raise DataError(f"observations hold NaN or an infinite value: {found}")
            state = self._state() if self._has_state else None
        except DataError as error:
            raise DataError(f"{self.where}: {error}") from error
        shown = self._among([agent for agent in (*live, *acted) if agent in observations])
        frame = {"observations": packed, "masks": masks, "alive": self._among(live), "shown": shown}
        for name, value in frame.items():
            log[name].append(value)
        if state is None:
            log.pop("states", None)
        else:
            log["states"].append(state)

    def _state(self) -> np.ndarray | None:
        """Once it fails, no episode keeps its states: a model would learn from the gaps, or from what filled them."""
        if (given := state_or_none(self._env, optional=False)) is None:
            self._has_state, self._spec = False, self._spec.without_state()
            return None
        space = self._spec.state_space
        try:
            state = flatten(space, given, np.float64)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise DataError(f"the state does not fit its space {space}: {error}") from error
        if not abs(state).max() <= LARGEST:
            column = (abs(state) <= LARGEST).argmin()
            raise DataError(f"states hold NaN or an infinite value: column {column} is {state[column]}")
        return state

    def _among(self, agents: list[str]) -> np.ndarray:
        return np.array([agent in agents for agent in self._spec.agents])


def _in_double(actions: Any) -> Any:
    """Arrays of the spec's own type take the quick way through `pack_actions`."""
    if type(actions) is not dict:
        return actions
    return {a: v.astype(float) if type(v) is np.ndarray and v.dtype == np.float32 else v for a, v in actions.items()}


def _compact(array: np.ndarray) -> np.ndarray:
    """In float32 where that loses nothing, which halves the memory of most recordings."""
    if array.dtype != np.float64:
        return array
    return narrow if np.array_equal(narrow := array.astype(np.float32), array) else array
