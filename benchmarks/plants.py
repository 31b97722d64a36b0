"""Simulators that write a table and are then hidden. Afterwards they only give each policy's true return."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from marl_wm_envs import BatchPolicy, TaskSpec
from marl_wm_envs.core.policy import Memory, NoisyPolicy
from marl_wm_envs.core.table import DAY_OF_WEEK, TIME_OF_DAY

Readings = Mapping[str, np.ndarray]
"""By column, each [batch, agents]."""
Choose = Callable[[Readings], np.ndarray]


class Rule(BatchPolicy):
    """A rule on a table's columns of numbers."""

    def __init__(self, spec: TaskSpec, choose: Choose) -> None:
        super().__init__(spec)
        self.choose = choose

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        readings = {
            name: observations[..., place] for place, name in enumerate(self.spec.feature_names[self.spec.agents[0]])
        }
        if f"{TIME_OF_DAY} (sine)" in readings:
            angle = np.arctan2(readings[f"{TIME_OF_DAY} (sine)"], readings[f"{TIME_OF_DAY} (cosine)"])
            readings[TIME_OF_DAY] = (angle * 12 / np.pi).round() % 24
        actions = np.broadcast_to(self.choose(readings), masks.shape[:2]).reshape(len(masks), *self.spec.action_shape)
        return actions.clip(*self.spec.action_bounds.reshape(2, *self.spec.action_shape)).astype(self.spec.action_dtype)


class Plant(ABC):
    """Its `seed` fixes the table, and the days or episodes on which policies are scored."""

    arguments: ClassVar[dict[str, Any]]
    """Of `Dataset.from_table`."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    @abstractmethod
    def table(self) -> pd.DataFrame: ...

    @abstractmethod
    def policies(self, spec: TaskSpec) -> dict[str, BatchPolicy]: ...

    @abstractmethod
    def true_return(self, policy: BatchPolicy | None) -> float:
        """For one episode and the mean agent. None is the logger."""


def acting(policy: BatchPolicy) -> Choose:
    """The `policy` on a simulator's readings, with its memory."""
    spec, memory = policy.spec, list[Memory]([None])
    policy.reset(0)

    def choose(readings: Readings) -> np.ndarray:
        shape = readings[TIME_OF_DAY].shape
        seen = [
            np.hstack([column.encoded(readings[column.name][:, agent]) for column in columns])
            for agent, columns in enumerate(spec.table.observations)
        ]
        masks = np.tile(spec.full_masks, (shape[0], 1, 1))
        actions, memory[0] = policy.act_with_memory(np.stack(seen, 1).astype(spec.dtype), masks, memory[0])
        return actions.reshape(shape)

    return choose


def with_clock(time: pd.Timestamp, shape: tuple[int, int], **readings: Any) -> Readings:
    readings |= {TIME_OF_DAY: time.hour, DAY_OF_WEEK: time.weekday()}
    return {name: np.broadcast_to(np.asarray(values, float), shape) for name, values in readings.items()}


class Campus(Plant):
    """Four buildings whose chillers share a power cap. It runs day and night, and 2% of its readings get lost.

    Crowds, which nobody logs, heat a building. A thermostat works the chillers, with some random settings.
    """

    SETTINGS = HIGH, LOW, OFF = 0, 1, 2  # in the alphabetical order of their names, as a table's categories are
    POWER, COOLING, LEAKS = np.array([2.5, 1, 0]), np.array([1.5, 0.8, 0]), np.array([0.08, 0.1, 0.12, 0.15])
    RANDOM, CROWD, REPEATS = 0.25, 0.5, 16
    arguments: ClassVar = {
        "agent": "building",
        "time": "timestamp",
        "action": "chiller",
        "reward": "reward",
        "exogenous": ["outdoor", "price"],
        "observations": ["indoor", "outdoor", "price"],
    }

    def __init__(self, seed: int, days: int = 150, hotter: float = 0.0) -> None:
        super().__init__(seed)
        rng, self.times = np.random.default_rng(seed), pd.date_range("2025-05-01", periods=24 * days, freq="h")
        hours, weather = self.times.hour.to_numpy(), np.zeros(24 * days)
        for step in range(1, len(weather)):
            weather[step] = 0.97 * weather[step - 1] + rng.normal(0, 0.45)
        self.outdoor = 27 + hotter + 4 * np.sin((hours - 9) * np.pi / 12) + weather
        self.price = np.where((hours >= 16) & (hours < 21), 0.6, 0.2)

    @classmethod
    def thermostat(cls, low: float | np.ndarray, high: float | np.ndarray, indoor: np.ndarray) -> np.ndarray:
        return np.where(indoor > high, cls.HIGH, np.where(indoor > low, cls.LOW, cls.OFF))

    def operator(self, readings: Readings) -> np.ndarray:
        return self.thermostat(24, 24.5, readings["indoor"])

    def run(self, choose: Choose | None, repeats: int, seed: int) -> dict[str, np.ndarray]:
        """Each is [steps, repeats, buildings]."""
        rng, shape, rows = np.random.default_rng(seed), (repeats, len(self.LEAKS)), []
        indoor = np.full(shape, 24.0)
        for time, outdoor, price in zip(self.times, self.outdoor, self.price, strict=True):
            crowd, trial, drawn = rng.random(shape) < 0.25, rng.random(shape) < self.RANDOM, rng.integers(3, size=shape)
            sensed = (indoor + rng.normal(0, 0.1, shape)).round(2)
            readings = with_clock(time, shape, indoor=sensed, outdoor=round(outdoor, 2), price=price, crowd=crowd)
            setting = np.where(trial, drawn, self.operator(readings)) if choose is None else choose(readings)
            indoor = indoor + self.LEAKS * (outdoor - indoor) + 0.2 + self.CROWD * crowd - self.COOLING[setting]
            indoor += rng.normal(0, 0.1, shape)
            over = np.maximum(self.POWER[setting].sum(1, keepdims=True) - 6, 0)
            reward = -np.maximum(abs(indoor - 23) - 1, 0) - price * self.POWER[setting] - 0.25 * over
            rows.append({**readings, "chiller": setting, "reward": reward, "trial": trial})
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def table(self) -> pd.DataFrame:
        found, count = self.run(None, 1, self.seed), len(self.LEAKS)
        table = pd.DataFrame({name: found[name].ravel() for name in ("indoor", "outdoor", "price", "reward", "trial")})
        rng = np.random.default_rng(self.seed)
        return table.assign(
            timestamp=self.times.repeat(count),
            building=np.tile(["north", "office", "school", "tower"], len(self.times)),
            chiller=np.array(["high", "low", "off"])[found["chiller"].ravel()],
            indoor=table["indoor"].mask(rng.random(len(table)) < 0.02),
        ).sample(frac=1, random_state=self.seed)

    def policies(self, spec: TaskSpec) -> dict[str, BatchPolicy]:
        def ahead(now: Readings) -> np.ndarray:
            soon_dear = (now[TIME_OF_DAY] >= 10) & (now[TIME_OF_DAY] < 16)
            return self.thermostat(np.where(soon_dear, 22.3, 23.2), np.where(soon_dear, 24, 24.8), now["indoor"])

        rules = {
            "thermostat": lambda now: self.thermostat(24, 24.5, now["indoor"]),
            "earlier": lambda now: self.thermostat(23, 24.5, now["indoor"]),
            "cool ahead": ahead,
            "cold": lambda now: self.thermostat(22, 23, now["indoor"]),
            "warm": lambda now: self.thermostat(25, 26, now["indoor"]),
            "off when dear": lambda now: np.where(now["price"] > 0.4, self.OFF, ahead(now)),
        }
        found: dict[str, BatchPolicy] = {name: Rule(spec, rule) for name, rule in rules.items()}
        return found | {"logger": NoisyPolicy(found["thermostat"], self.RANDOM)}

    def true_return(self, policy: BatchPolicy | None) -> float:
        return float(24 * self.run(policy and acting(policy), self.REPEATS, self.seed + 1000)["reward"].mean())


class WatchedCampus(Campus):
    """The crowds are larger, and an operator who sees them turns the chiller up. No column says so."""

    RANDOM, CROWD = 0.15, 1.6

    def operator(self, readings: Readings) -> np.ndarray:
        return np.where(readings["crowd"], self.HIGH, self.thermostat(24, 25.5, readings["indoor"]))


class TrialCampus(WatchedCampus):
    """The same, with a column that marks the random settings."""

    arguments: ClassVar = Campus.arguments | {"randomised": "trial"}


class District(Plant):
    """CityLearn's five buildings with batteries, from its 2022 challenge, for twelve weeks.

    The controller is CityLearn's rule for batteries. In the logs, a fifth of its actions are random.
    """

    WEEKS, LATER_WEEKS, RANDOM, MOVED = 12, 4, 0.2, ("electrical_storage_soc", "net_electricity_consumption")
    FIRST_HOUR = pd.Timestamp("2016-08-01")

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.first_week = 7 * seed % 36
        names = self._env(0, 1).observation_names[0]
        self.arguments = {  # type: ignore[misc]
            "agent": "building",
            "time": "timestamp",
            "action": "charge",
            "reward": "reward",
            "exogenous": [name for name in names if name not in self.MOVED],
        }

    @staticmethod
    def _env(week: int, weeks: int) -> Any:
        from citylearn.citylearn import CityLearnEnv  # docs/decision-results.md says how to install it

        hours = {"simulation_start_time_step": 1 + 168 * week, "simulation_end_time_step": 1 + 168 * (week + weeks)}
        with warnings.catch_warnings(action="ignore"):
            return CityLearnEnv("citylearn_challenge_2022_phase_1", central_agent=False, **hours)

    @staticmethod
    def controller(now: Readings) -> np.ndarray:
        return np.where((now["hour"] > 5.5) & (now["hour"] < 14.5), 0.11, -0.067)

    def run(self, choose: Choose | None, seed: int, later: bool = False) -> pd.DataFrame:
        week, weeks = (self.first_week + self.WEEKS, self.LATER_WEEKS) if later else (self.first_week, self.WEEKS)
        env, rng, rows = self._env(week, weeks), np.random.default_rng(seed), []
        seen, names, most = env.reset(), env.observation_names[0], env.action_space[0].high[0]
        times = pd.date_range(self.FIRST_HOUR + pd.Timedelta(weeks=week), periods=168 * weeks, freq="h")
        for time in times:
            now = with_clock(time, (1, len(seen)), **dict(zip(names, np.transpose(seen), strict=True)))
            actions = (choose or self.controller)(now)[0]
            if choose is None:
                actions = np.where(rng.random(len(seen)) < self.RANDOM, rng.uniform(-most, most, len(seen)), actions)
            after, paid, _, _ = env.step(actions[:, None].tolist())
            rows.append(np.column_stack([seen, actions, paid]))
            seen = after
        table = pd.DataFrame(np.concatenate(rows), columns=[*names, "charge", "reward"])
        return table.assign(timestamp=times.repeat(len(seen)), building=np.tile(np.arange(len(seen)), len(times)))

    def table(self) -> pd.DataFrame:
        return self.run(None, self.seed)

    def policies(self, spec: TaskSpec) -> dict[str, BatchPolicy]:
        def surplus(now: Readings) -> np.ndarray:
            return (now["solar_generation"] - now["non_shiftable_load"]) / 6.4

        rules = {
            "controller": self.controller,
            "idle": lambda now: 0.0,
            "follow the surplus": surplus,
            "half the surplus": lambda now: surplus(now) / 2,
            "charge at night": lambda now: np.where((now["hour"] > 8.5) & (now["hour"] < 21.5), -0.08, 0.091),
        }
        found: dict[str, BatchPolicy] = {name: Rule(spec, rule) for name, rule in rules.items()}
        noisy = {"logger": self.RANDOM, "twice as random": 2 * self.RANDOM}
        return found | {name: NoisyPolicy(found["controller"], share) for name, share in noisy.items()}

    def true_return(self, policy: BatchPolicy | None, later: bool = False) -> float:
        """In the weeks of the table, or in those that follow them."""
        return float(24 * self.run(policy and acting(policy), self.seed + 1000, later)["reward"].mean())
