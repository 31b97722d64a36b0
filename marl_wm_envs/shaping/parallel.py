"""Shapes a PettingZoo ParallelEnv."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from pettingzoo.utils import BaseParallelWrapper

from marl_wm_envs.core.adapters import AnyEnv, as_parallel
from marl_wm_envs.core.arrays import pack_actions, pack_observations
from marl_wm_envs.core.describing import describe, is_plain, with_seen_precision
from marl_wm_envs.core.env import (
    TASK_INDEX,
    UNCERTAINTY,
    Infos,
    Observations,
    StepResult,
    pass_on_training,
    stream_in,
)
from marl_wm_envs.core.errors import ConfigError, ResetNeededError
from marl_wm_envs.core.evaluation import live_agents
from marl_wm_envs.core.lineage import Lineage
from marl_wm_envs.core.precision import are_large
from marl_wm_envs.core.spaces import flat_size, flatten, is_wide
from marl_wm_envs.core.spec import TaskSpec, joined_state_space
from marl_wm_envs.core.state import HeldState
from marl_wm_envs.core.uncertainty import UncertaintyModel, is_imagined, state_uncertainty
from marl_wm_envs.core.unshaped import is_unshaped
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.shaping.gate_store import GateStore
from marl_wm_envs.shaping.potential import Potential
from marl_wm_envs.shaping.rule import (
    BONUS,
    GATE,
    RAW_REWARD,
    THROTTLE,
    Mode,
    ShapingRule,
    potential_of,
    raw_and_bonus,
    refuse_throttle,
    team_raw_reward,
)


class PotentialShaping(ShapingRule, BaseParallelWrapper):
    """Adds gamma P' - P to each agent's reward, where P = gate * weight * throttle * potential(state).

    Each info gains `raw_reward`, `bonus`, `gate` and `throttle`. A new `potential` or `weight` takes effect at the
    next reset. In invariant mode, so does a verdict of the gate. `evaluate` and `record` get raw rewards through it,
    and move neither its gate nor a stream within it.

    Args:
        env: Any that `as_parallel` takes. If it has no `state()`, the state is its observations joined.
        potential: A function of the state.
        gamma: The learner's discount.
        weight: Of the potential.
        gate: None is always open.
        throttle: A function from the uncertainty to the share of the potential that is kept.
        model: A WorldModel of `env`, which gives the uncertainty. A wrapped WorldModelEnv needs none.
        mode: "invariant" leaves the best policies as they are. "paper" is SOLAR's eq. 11, which does not.
        learner_bootstraps: **Set this to False if your learner takes a time limit for an ending.** P is then 0 there.
        central_critic: P is zero only once the whole team has ended, for a learner with one critic for all.

    >>> from marl_wm_envs import make
    >>> env = PotentialShaping(make("grid-cn/2"), lambda state: 1.0, gamma=0.75, weight=2.0)
    >>> _ = env.reset(seed=0)
    >>> env.step({"agent_0": 0, "agent_1": 0})[1]
    {'agent_0': -0.5, 'agent_1': -0.5}
    """

    def __init__(
        self,
        env: AnyEnv,
        potential: Callable[[Any], Any],
        gamma: float = 0.99,
        weight: float = 0.1,
        gate: PlateauGate | None = None,
        throttle: Callable[[Any], Any] | None = None,
        *,
        model: UncertaintyModel | None = None,
        mode: Mode = "invariant",
        learner_bootstraps: bool = True,
        central_critic: bool = False,
    ) -> None:
        if isinstance(env, VectorEnv):
            raise ConfigError("this wraps one environment: for a batch, use VectorShaping")
        env = as_parallel(env)
        BaseParallelWrapper.__init__(self, env)
        ShapingRule.__init__(
            self, potential, gamma, weight, gate, throttle, model, mode, learner_bootstraps, central_critic
        )
        if throttle is not None and model is None and mode == "invariant" and not is_imagined(env):
            refuse_throttle("this environment")
        self._training, self._counted, self._has_state = True, False, True
        self._task: int | None = None  # the last that the gate was given
        self._described: tuple[object, TaskSpec, bool] | None = None
        self._state = HeldState(env)
        self._seen: tuple[Observations, Infos] | None = None
        self._acting: list[str] = []
        self._stream = stream_in(env)
        self._lineage = Lineage(reseeds=self._stream is None)
        self._gives_large = False  # whatever its spaces declare

    @property
    def training(self) -> bool:
        """While false, rewards are raw and the gate counts nothing. Inner streams and wrappers follow it."""
        return self._training

    @training.setter
    def training(self, value: bool) -> None:
        self._training = bool(value)
        self._counted = self._counted and self._training
        pass_on_training(self.env, self._training)

    @property
    def state_space(self) -> spaces.Space:
        if self._has_state and hasattr(self.env, "state_space"):
            return self.env.state_space
        if self._has_state and self._seen:
            return describe(self.env, any_actions=True)[0].state_space
        seen = [self.observation_space(agent) for agent in self.possible_agents]
        return joined_state_space(seen, self._joined_dtype)

    def state(self) -> Any:
        if self._has_state and self._seen:
            return self._state()
        if self._seen is None:
            raise ResetNeededError("state() was called before reset()")
        return self._joined().astype(self._joined_dtype)

    def _joined(self) -> np.ndarray:
        assert self._seen is not None
        seen, shapes = self._seen[0], {agent: self.observation_space(agent) for agent in self.possible_agents}
        return np.concatenate(
            [flatten(s, seen[a], np.float64) if a in seen else np.zeros(flat_size(s)) for a, s in shapes.items()]
        )

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        self._acting = []
        with self._stream_held() if (evaluated := is_unshaped()) else nullcontext():
            self._seen = observations, infos = self.env.reset(seed=self._lineage.seed_for(seed), options=options)
        acting, self._counted, self._return = list(self.env.agents), self._training and not evaluated, 0.0
        self._has_state = self._state.begin()
        self._index = next((int(info[TASK_INDEX]) for info in infos.values() if TASK_INDEX in info), None)
        self._gives_large |= not self._has_state and are_large(
            {a: observations[a] for a in self.possible_agents if a in observations}
        )
        self._open, self._value, kept = False, 0.0, 1.0
        if not evaluated:
            self._feeds = self._feeds_gate(self.env)
            if self._training and self.gate and self._index not in (None, self._task) and not self.gate.frozen:
                self.gate._enter(cast(int, self._index), self._task)
                self._task = self._index
            self._begin()
            kept = self._fix_episode(acting, self._training and self._is_open(self._index))
        self._acting, notes = acting, {RAW_REWARD: 0.0, BONUS: 0.0, GATE: float(self._open), THROTTLE: kept}
        return observations, {agent: {**infos.get(agent, {}), **notes} for agent in observations}

    def step(self, actions: dict[str, Any]) -> StepResult:
        if not (acting := self._acting):
            past_the_end = self.env.step(actions)  # ours say more exactly what is wrong
            if not actions and not any(past_the_end):
                return past_the_end
            raise ResetNeededError("no episode is running: call reset() before step()")
        paper = self.mode == "paper"
        is_open = self._counted and (self._is_open(self._index) if paper else self._open)
        watched = self._moment(acting) if paper and is_open and self.throttle and self.model else None
        with self._stream_held() if is_unshaped() else nullcontext():
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._seen = observations, infos
        survivors = [agent for agent in acting if not terminated.get(agent)]
        self._acting = live = live_agents(self.env, terminated, truncated)

        before, kept, valued = self._value, 1.0, live + survivors if self.learner_bootstraps else live
        if paper and self._counted:
            self._value = self._potential_now()
            if self.throttle is not None and (is_open or self.model is None):
                kept = float(self._throttled(self._step_uncertainty(infos, watched, actions)))
        elif is_open:
            self._value, kept = self._measure(live or survivors) if valued else (0.0, 1.0)
        bonuses = {
            agent: self._bonus(before, self._value, agent in valued, bool(valued), self._weight * kept)
            for agent in (acting if is_open else ())
        }

        noted, gate = {}, float(is_open)
        for agent in {**infos, **rewards}:
            raw, earlier = raw_and_bonus(rewards.get(agent, 0.0), info := infos.get(agent, {}))
            bonus = earlier + bonuses.get(agent, 0.0)
            noted[agent] = {**info, RAW_REWARD: raw, BONUS: bonus, GATE: gate, THROTTLE: kept}
        if self._counted:
            self._note(team_raw_reward(acting, rewards, infos), bool(survivors))
        shaped = {**rewards, **{agent: float(rewards.get(agent, 0.0)) + bonus for agent, bonus in bonuses.items()}}
        return observations, shaped, terminated, truncated, noted

    @contextmanager
    def _stream_held(self) -> Iterator[None]:
        """An evaluation that spent a task's steps would bring on the next task, which restarts the gate."""
        if self._stream is None or not getattr(self._stream, "training", False):
            yield
            return
        self._stream.training = False
        try:
            yield
        finally:
            self._stream.training = True

    def _fix_episode(self, acting: list[str], is_open: bool) -> float:
        """Settles the potential, the weight and the gate for the episode that begins. Gives the throttle."""
        self._phi, self._weight, self._open = self.potential, self.weight, is_open
        # Also behind a closed gate, so that a fault shows now and not hours later.
        self._value, kept = self._measure(acting) if self.mode == "invariant" else (self._potential_now(), 1.0)
        return kept

    def _episode_state(self) -> dict[str, Any]:
        """What the running episode took from the gate at its reset, as data that JSON can hold."""
        return {"open": bool(self._open), "task": self._task}

    def _resume_episode(self, state: dict[str, Any]) -> None:
        """Call it right after the reset that replays that episode."""
        self._task = state["task"]
        self._fix_episode(self._acting, state["open"])

    @property
    def _shared(self) -> GateStore | None:
        """All that it has learned, and that its copies see too."""
        return None if self.gate is None else self.gate._store

    def _begin(self) -> None:
        """Called at a reset, before the potential and the weight are fixed for the episode."""

    def _note(self, reward: float, survived: bool) -> None:
        """Called after each step of a training episode, with the team's raw reward."""
        self._return += reward
        if not self._acting and self.gate is not None and self._feeds:
            self.gate._note_episode(self._return, self._index)

    @property
    def _spec(self) -> TaskSpec:
        """Only what reads arrays asks for it, so that a plain potential works with any spaces."""
        return self._description()[0]

    def _description(self) -> tuple[TaskSpec, bool]:
        """With whether its arrays hold the environment's own state, which they do not if the logs lacked it."""
        joins = any(isinstance(spec, TaskSpec) and spec.state_is_observations for spec in self._logged_specs())
        if self._described is None or self._described[0] != (self._index, joins):
            assert self._seen is not None
            spec, has_state, _ = describe(self.env, any_actions=not self._reads_actions)
            spec = with_seen_precision(spec, self._seen[0], self.state() if has_state else None)
            if has_state and joins and not spec.state_is_observations:
                spec, has_state = spec.without_state(), False
            self._check_model_fits(spec, self._reads_actions)
            own = spec if has_state else replace(spec, state_is_observations=True)
            self._described = (self._index, joins), own, has_state
        return self._described[1:]

    def _logged_specs(self) -> list[object]:
        return [getattr(part, "spec", None) for part in (self.model, self.potential)]

    @property
    def _reads_actions(self) -> bool:
        """Logs may hold a composite action in a form of their own, so it counts only where its form is known."""
        own = [self.action_space(agent) for agent in self.possible_agents]
        known = getattr(self.env, "task_spec", None) if self.model is None else self.model.spec
        return all(map(is_plain, own)) or (isinstance(known, TaskSpec) and own == list(known.action_spaces.values()))

    @property
    def _joined_dtype(self) -> type:
        wide = self._gives_large or any(is_wide(self.observation_space(agent)) for agent in self.possible_agents)
        return np.float64 if wide else np.float32

    def _vector(self, with_observations: bool) -> np.ndarray:
        assert self._seen is not None
        spec, has_state = self._description()
        state = flatten(spec.state_space, self.state() if has_state else self._joined(), spec.dtype)
        if not with_observations:
            return state
        return np.concatenate([state, spec.join(pack_observations(spec, *self._seen)[0])])

    def _potential_now(self) -> float:
        return potential_of(self._phi, self._read_by(self._phi))

    def _read_by(self, potential: Callable[[Any], Any]) -> Any:
        if isinstance(potential, Potential) and (potential.reads_observations or potential.spec.state_is_observations):
            return self._vector(potential.reads_observations)
        return self.state()

    def _measure(self, alive: list[str]) -> tuple[float, float]:
        """P with an open gate, and the throttle in it."""
        kept = 1.0
        if self.throttle is not None and self.model is None:
            kept = float(self._throttled(self.unwrapped.state_uncertainty()))
        elif self.throttle is not None and self.model is not None:
            kept = float(self._throttled(state_uncertainty(self.model, *self._moment(alive))[0]))
        return self._weight * kept * self._potential_now(), kept

    def _moment(self, alive: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """State, observations, masks and who is alive, as a batch of one."""
        assert self._seen is not None
        observations, masks = pack_observations(self._spec, *self._seen)
        if self.model is not None and self.model.spec.action_counts != self._spec.action_counts:
            masks = self.model.spec.full_masks  # it knows the actions in another form
        present = np.array([[agent in alive for agent in self._spec.agents]])
        return self._vector(False)[None], observations[None], masks[None], present

    def _step_uncertainty(self, infos: Infos, watched: Any, actions: dict[str, Any]) -> float:
        if self.model is not None and not self._reads_actions:
            return float(state_uncertainty(self.model, *watched)[0])
        if self.model is not None:
            joint = pack_actions(self._spec, actions, watched[3][0], watched[2][0], "shaping")
            return float(self.model.uncertainty(*watched, joint[None])[0])  # type: ignore[call-arg]
        if UNCERTAINTY not in (info := next(iter(infos.values()), {})):
            refuse_throttle("this environment's info")
        return float(info[UNCERTAINTY])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
