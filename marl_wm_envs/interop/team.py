"""A ParallelEnv as arrays in which every agent has a row until the episode is over. All the views play through this."""

from collections.abc import Container
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.adapters import AnyEnv, as_parallel
from marl_wm_envs.core.arrays import check_actions, pack_observations, unpack_actions
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.env import Infos, Observations, holder_of_training, pass_on_training, stream_in
from marl_wm_envs.core.errors import ActionError, ResetNeededError, SpaceError
from marl_wm_envs.core.evaluation import check_same_spaces, live_agents
from marl_wm_envs.core.lineage import Lineage
from marl_wm_envs.core.precision import box_dtype, shown_as, shown_spec
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.core.state import HeldState
from marl_wm_envs.shaping.rule import BONUS, RAW_REWARD, raw_and_bonus
from marl_wm_envs.streams.views import DUMMY_KEY


class TeamStep(NamedTuple):
    acted: np.ndarray  # [agents]
    rewards: np.ndarray  # [agents], zero for those who did not act
    over: bool
    cut: np.ndarray  # [agents]: this was the agent's last step, but it would have gone on
    seen: np.ndarray  # [agents, features]: what those who acted see afterwards, also if they have left

    @property
    def timed_out(self) -> bool:
        """The team's ending is that of its last agents: it would have gone on if one of them would."""
        return self.over and bool(self.cut.any())


class Team:
    """`observations` [agents, features], `masks` [agents, actions], `alive` [agents] and `infos` show the present.

    An agent that has left observes zeros, and has only its first action. Discrete actions count from zero.
    """

    def __init__(self, env: AnyEnv, replace_illegal: bool) -> None:
        env = as_parallel(env)
        self.env, self._replace_illegal = env, replace_illegal
        self.lineage = Lineage(reseeds=stream_in(env) is None)
        observations = env.reset()[0]  # only a running environment shows whether it has a state
        self._inner, self._has_state, self.knows_horizon = describe(env)
        self._state = HeldState(env)
        self.spec = shown_spec(env, self._inner, observations, self._has_state)
        self.alive, self.episode, self.steps = np.zeros(self.spec.n_agents, bool), -1, 0

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.alive, seed = np.zeros_like(self.alive), self.lineage.seed_for(seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        check_same_spaces(self.env, self.spec)
        if self._has_state:
            self._state.begin()
        self.episode, self.steps, self.alive = self.episode + 1, 0, self._among(self.env.agents)
        self._see(*self._packed(observations, infos), infos, self.alive)

    def step(self, actions: Any) -> TeamStep:
        """Takes the joint action [agents, ...]."""
        self.require_reset("step")
        if not (acted := self.alive).any():
            raise ResetNeededError(f"episode {self.episode} has ended: call reset() before step()")
        given = self._checked(actions)
        observations, rewards, terminated, truncated, infos = self.env.step(given)
        self.steps, self.alive = self.steps + 1, self._among(live_agents(self.env, terminated, truncated))
        over = not self.alive.any()
        cut = self._among([a for a in given if not terminated.get(a) and (over or truncated.get(a))])
        seen, masks = self._packed(observations, infos)
        if cut.any():  # a learner bootstraps from this, so zeros must not stand in for a missing last observation
            seen = np.where((cut & ~self._among(observations))[:, None], self.observations, seen)
        self._see(seen.copy(), masks, infos, (cut if cut.any() else acted) if over else self.alive)
        paid = np.array([rewards.get(agent, 0.0) if agent in given else 0.0 for agent in self.spec.agents], float)
        return TeamStep(acted, paid, over, cut, seen)

    def state(self) -> np.ndarray:
        self.require_reset("state")
        if not self._has_state:
            return self.spec.join(self.observations)
        return shown_as(flatten(self.spec.state_space, self._state(), self._inner.dtype), self.spec.dtype)

    def team_step(self, turn: TeamStep) -> tuple[float, dict[str, Any]]:
        """The team's reward and info."""
        info = self.team_info(turn.acted)
        if BONUS not in info:
            return float(turn.rewards[turn.acted].mean()), info
        # A dummy is paid as the team is, but knows nothing of the shaping inside its stream.
        real = turn.acted & [not own.get(DUMMY_KEY) for own in self.infos]
        real = real if real.any() else turn.acted
        parts = np.array([raw_and_bonus(*own) for own in zip(turn.rewards, self.infos, strict=True)])
        (raw, mean_bonus), bonus = parts[real].mean(0), parts[last_to_leave(real, turn.cut, self.alive), 1]
        reward = turn.rewards[real].mean() + (bonus - mean_bonus)
        return float(reward), info | {RAW_REWARD: float(raw), BONUS: float(bonus)}

    def team_info(self, agents: np.ndarray) -> dict[str, Any]:
        """The single numbers in the infos of the `agents` [agents]: their common value, or else their mean."""
        infos, found = [self.infos[index] for index in np.flatnonzero(agents)], {}
        for key in infos[0]:
            if key != DUMMY_KEY and all(is_number(info.get(key)) for info in infos):
                values = [info[key] for info in infos]
                found[key] = values[0] if len(set(values)) == 1 else float(np.mean(values))
        return found

    def require_reset(self, call: str) -> None:
        if self.episode < 0:
            raise ResetNeededError(f"{call}() was called before reset()")

    def _checked(self, actions: Any) -> dict[str, Any]:
        spec, where = self.spec, f"episode {self.episode}, step {self.steps}"
        try:
            joint = np.array(actions.tolist() if hasattr(actions, "tolist") else actions, float)  # or a tensor
            joint = joint.reshape(spec.n_agents, max(spec.action_sizes))
        except (ValueError, TypeError) as error:
            raise ActionError(f"{where}: the actions do not have the shape {spec.action_shape}: {error}") from error
        if all(spec.action_counts) and not any(spec.action_codes):  # the full check costs more than a cheap task's step
            rows = zip(spec.agents, joint[:, 0].tolist(), self.masks.tolist(), spec.action_starts, strict=True)
            live = list(compress(rows, self.alive.tolist()))
            if all(index in range(len(mask)) and mask[int(index)] for _, index, mask, _ in live):
                return {agent: np.int64(index + start) for agent, index, _, start in live}
        if self._replace_illegal and self.masks.size:
            joint[:, 0] = np.where(
                spec.action_counts, made_legal(joint[:, 0], self.masks, self.lineage.rng), joint[:, 0]
            )
        joint[:, 0] += spec.action_starts
        check_actions(spec, joint[None], self.alive[None], self.masks[None], lambda _: where)
        return unpack_actions(spec, joint, self.alive)

    def _packed(self, observations: Observations, infos: Infos) -> tuple[np.ndarray, np.ndarray]:
        packed, masks = pack_observations(self._inner, observations, infos)
        return shown_as(packed, self.spec.dtype), masks

    def _see(self, observations: np.ndarray, masks: np.ndarray, infos: Infos, shown: np.ndarray) -> None:
        self.observations, self.masks = observations, masks
        if (idle := ~(shown & self.masks.any(1))).any():
            self.observations[~shown] = 0
            self.masks[idle] = self.spec.full_masks[idle] & (np.arange(self.masks.shape[1]) == 0)
        self.infos = [infos.get(agent, {}) for agent in self.spec.agents]

    def _among(self, agents: Container[str]) -> np.ndarray:
        return np.array([agent in agents for agent in self.spec.agents])


class SwitchedView:
    """Passes the switch `training` on to its `env`."""

    env: Any

    @property
    def training(self) -> bool:
        """That of a wrapped stream or shaping. Set it to False for raw rewards in evaluation episodes."""
        return getattr(holder_of_training(self.env), "training", True)

    @training.setter
    def training(self, value: bool) -> None:
        pass_on_training(self.env, bool(value))


class TeamView(SwitchedView):
    """What the views of a ParallelEnv share."""

    _team: Team

    @property
    def env(self) -> ParallelEnv:
        return self._team.env

    def close(self) -> None:
        self.env.close()


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def last_to_leave(acted: np.ndarray, cut: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """From three [..., agents] to the index [...] of an agent whose shaping bonus is right for the whole team.

    The bonus of one that dies takes the potential back, which a team that goes on must not pay.
    """
    return (acted * (1 + cut + 2 * alive)).argmax(-1)


def made_legal(actions: np.ndarray, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`actions` [rows], with a random legal one for each that `masks` [rows, actions] forbid."""
    forbidden = ((actions.reshape(-1, 1) == np.arange(masks.shape[1])) & ~masks).any(1)
    return np.where(forbidden, (rng.random(masks.shape) * masks).argmax(1), actions.ravel())


def shared_spaces(spec: TaskSpec) -> tuple[spaces.Box, spaces.Space]:
    """The observation and action spaces of one policy that plays every agent."""
    low, high = spec.observation_bounds
    observations = spaces.Box(low.min(0).clip(max=0), high.max(0).clip(min=0), dtype=spec.dtype)
    if all(spec.action_counts):
        return observations, spaces.Discrete(max(spec.action_counts))
    if any(space != spec.flat_action_spaces[0] for space in spec.flat_action_spaces):
        raise SpaceError(f"one policy cannot play agents whose action spaces differ: {dict(spec.action_spaces)}")
    return observations, spaces.Box(*spec.action_bounds[:, 0].astype(dtype := box_dtype(spec)), dtype=dtype)
