"""What every kind of shaping is given, and the checked numbers that it gets from that."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import numpy as np

from marl_wm_envs.core.env import layers
from marl_wm_envs.core.errors import ConfigError, DataError, check_range
from marl_wm_envs.core.spec import TaskSpec, check_shapes
from marl_wm_envs.core.uncertainty import UncertaintyModel
from marl_wm_envs.shaping.equations import invariant_bonus, paper_bonus
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.shaping.potential import Potential

Mode = Literal["invariant", "paper"]
INFO_KEYS = RAW_REWARD, BONUS, GATE, THROTTLE = "raw_reward", "bonus", "gate", "throttle"


@dataclass(eq=False, repr=False)
class ShapingRule:
    """`PotentialShaping` describes these."""

    potential: Callable[[Any], Any]
    gamma: float = 0.99
    weight: float = 0.1
    gate: PlateauGate | None = None
    throttle: Callable[[Any], Any] | None = None
    model: UncertaintyModel | None = None
    mode: Mode = "invariant"
    learner_bootstraps: bool = True
    central_critic: bool = False

    def __post_init__(self) -> None:
        if not callable(self.potential):
            raise ConfigError(f"potential must be a function of the state, not a {type(self.potential).__name__}")
        check_range(0, 1, gamma=self.gamma)
        check_range(0, weight=self.weight)
        if self.gate is not None and not isinstance(self.gate, PlateauGate):
            raise ConfigError(f"gate must be a PlateauGate, or None for always open, not {self.gate!r}")
        if self.throttle is not None and (not callable(self.throttle) or isinstance(self.throttle, type)):
            raise ConfigError(f"throttle must be one such as ExponentialThrottle(), not {self.throttle!r}")
        if self.model is not None and not hasattr(self.model, "uncertainty"):
            raise ConfigError(f"model must be a WorldModel, not a {type(self.model).__name__}: see WorldModel.load")
        if self.mode not in ("invariant", "paper"):
            raise ConfigError(f"mode must be 'invariant' or 'paper', not {self.mode!r}")

    def _bonus(self, before: Any, after: Any, agent_goes_on: Any, team_goes_on: Any, factor: Any) -> Any:
        """The one step of shaping, for numbers or for arrays that broadcast.

        `before` and `after` are P. In paper mode they are the bare potential, and `factor` is the weight and throttle.
        """
        if self.mode == "paper":
            return paper_bonus(before, after, factor, self.gamma)
        return invariant_bonus(before, after, 1 - (team_goes_on if self.central_critic else agent_goes_on), self.gamma)

    def _is_open(self, task: int | None = None) -> bool:
        return self.gate is None or self.gate._is_open_for(task)

    def _throttled(self, uncertainty: Any) -> Any:
        """The share of the shaping that is kept, shaped as `uncertainty`."""
        assert self.throttle is not None
        if isinstance(kept := self.throttle(uncertainty), float) and 0 <= kept < math.inf and uncertainty >= 0:
            return float(kept)
        if not np.all(np.isfinite(kept) & (kept >= 0) & (uncertainty >= 0)):
            raise DataError(
                f"the throttle is {kept} at an uncertainty of {uncertainty}: neither may be NaN or negative"
            )
        return kept

    def _check_model_fits(self, spec: TaskSpec, compare_actions: bool = True) -> None:
        if self.model is not None:
            check_fits(self.model.spec, "the model", spec, compare_actions)

    def _feeds_gate(self, inner: Any) -> bool:
        """Where a wrapper within `inner` has the same gate, each episode would count twice."""
        wrappers = [layer for layer in layers(inner) if isinstance(layer, ShapingRule)]
        return self.gate is None or all(wrapper.gate is not self.gate for wrapper in wrappers)

    def __getstate__(self) -> dict[str, Any]:
        """Trainers copy an environment to play many at once, and mean one gate."""
        if self.gate is not None:
            self.gate.share()
        return self.__dict__


def check_fits(source: TaskSpec, name: str, spec: TaskSpec, compare_actions: bool) -> None:
    """Logs may hold actions such as MultiDiscrete in some other form, which says nothing of whether they fit."""
    if not compare_actions and source.n_agents == spec.n_agents:
        actions = {agent: source.action_spaces[other] for agent, other in zip(spec.agents, source.agents, strict=True)}
        spec = replace(spec, action_spaces=actions, layout=None)
    check_shapes(source, name, spec)


def raw_and_bonus(reward: Any, info: Mapping[str, Any]) -> tuple[float, float]:
    """The task's own reward, and what shaping has added to it so far."""
    # A stream fills all four keys with zeros in a task that is not shaped.
    if RAW_REWARD in info and BONUS in info and (info.get(GATE) or info.get(THROTTLE)):
        return float(info[RAW_REWARD]), float(info[BONUS])
    return float(reward), 0.0


def team_raw_reward(acting: Sequence[str], rewards: Mapping[str, Any], infos: Mapping[str, Any]) -> float:
    """The mean over those who acted. A stream's dummy is paid as the team is, but its info tells of no bonus."""
    real = [agent for agent in acting if infos.get(agent, {}).get("dummy") is not True] or acting
    return sum([raw_and_bonus(rewards.get(agent, 0.0), infos.get(agent, {}))[0] for agent in real]) / len(real)


def refuse_throttle(what: str) -> NoReturn:
    raise ConfigError(f"a throttle needs a source of uncertainty, and {what} has none: pass model=, a WorldModel of it")


def potential_of(potential: Callable[[Any], Any], state: Any) -> float:
    given = potential(state)
    try:
        value = float(given) if isinstance(given, float) else float(np.reshape(given, ()).item())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the potential must give one number, not {given!r}") from error
    if not math.isfinite(value):
        raise DataError(f"the potential is {'NaN' if math.isnan(value) else 'infinite'} in the state {state}")
    return value


def potentials_of(potential: Callable[[Any], Any], states: np.ndarray) -> np.ndarray:
    """[rows, ...] to [rows]. A function that is not ours takes one state at a time, as everywhere."""
    if not isinstance(potential, Potential) or not len(states):
        return np.array([potential_of(potential, state) for state in states], float)
    if not np.isfinite(values := potential.values(np.reshape(states, (len(states), -1)))).all():
        raise DataError(f"the potential is NaN or infinite in the state {states[np.isfinite(values).argmin()]}")
    return values


def reads_observations(potential: object) -> bool:
    return isinstance(potential, Potential) and potential.reads_observations
