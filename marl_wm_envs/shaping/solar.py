"""All of SOLAR's shaping in one line."""

import json
import os
from base64 import b64decode, b64encode
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from pettingzoo import ParallelEnv
from safetensors.numpy import load, save

from marl_wm_envs.core.adapters import AnyEnv, as_parallel
from marl_wm_envs.core.env import layers
from marl_wm_envs.core.errors import ConfigError, DataError, check_range
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.core.uncertainty import UncertaintyModel, is_imagined
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.recording import record
from marl_wm_envs.shaping.batches import is_shaped
from marl_wm_envs.shaping.cooperative import CooperativePotential, has_places, layout_reads_observations
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.shaping.gate_store import GateStore
from marl_wm_envs.shaping.learned import LearnedPotential
from marl_wm_envs.shaping.parallel import PotentialShaping
from marl_wm_envs.shaping.potential import Experience, Potential
from marl_wm_envs.shaping.rule import check_fits
from marl_wm_envs.shaping.steps import UPDATES, StepsPotential, arrivals
from marl_wm_envs.shaping.throttles import ExponentialThrottle

CHECKPOINT_EPISODES = 32
FEATURE_WEIGHTS = (1.0, 1.0, 0.0)
FIRST_FIT, REFIT_EVERY = 32, 2048  # episodes. Between the two, each fit waits for twice as many as the last.
MOST_EPISODES, MOST_NUMBERS = 1024, 2**22  # that are kept to fit to
REFIT_UPDATES = 500
PLAYED_EPISODES = 500


def nothing(state: Any) -> float:
    return 0.0


def played(env: ParallelEnv, model: Any, policy: Policy) -> Dataset:
    if model is None:
        return record(env, policy, PLAYED_EPISODES, seed=0)
    return model.rollout(None, policy, None, PLAYED_EPISODES, seed=0).to_dataset()


class SolarShaping(PotentialShaping):
    """PotentialShaping with every part chosen for you.

    The gate is fed by the training episodes, and holds. The potential counts the steps to go if `data` holds a success
    or a well-paid step. Otherwise it is the cooperative one or, where no Layout gives positions, a learned value.
    It and the reward's scale come from `data`, or from the episodes that it sees.

    Args:
        env: Any that `as_parallel` takes.
        gamma: The learner's discount.
        model: A WorldModel of `env`, for the throttle. A wrapped WorldModelEnv needs none.
        data: Logs of `env`, with its own rewards.
        layout: For an environment that brings none.
        policy: One that sometimes succeeds. The steps to go are then also fitted to its play in `model`, or in `env`.
        potential: Steps to go that are fitted already, or their file, in place of `data` and `policy`.
        strength: The potential's range, as a share of the range of the discounted returns.
        progress: Shows a bar while the steps to go are fitted.
        options: `gate`, `throttle`, `mode`, `learner_bootstraps` and `central_critic`, as for PotentialShaping.

    >>> from marl_wm_envs import make
    >>> SolarShaping(make("lbf/bottom")).gate
    PlateauGate(closed after 0 checkpoints)
    """

    def __init__(
        self,
        env: AnyEnv,
        gamma: float = 0.99,
        model: UncertaintyModel | None = None,
        data: Dataset | None = None,
        layout: Layout | None = None,
        *,
        policy: Policy | None = None,
        potential: StepsPotential | PathLike | None = None,
        strength: float = 1.0,
        progress: bool = True,
        **options: Any,
    ) -> None:
        check_range(0, strength=strength)
        if unknown := options.keys() - {"gate", "throttle", "mode", "learner_bootstraps", "central_critic"}:
            raise ConfigError(f"SolarShaping takes no {' or '.join(sorted(unknown))}: see PotentialShaping")
        if data is not None and not isinstance(data, Dataset):
            raise ConfigError(f"data must be a Dataset, not a {type(data).__name__}: see Dataset.load")
        if data is not None and is_shaped(data.metadata):
            raise DataError("data holds the shaped rewards of shape_dataset: pass the logs that it was made from")
        if layout is not None and not isinstance(layout, Layout):
            raise ConfigError(f"layout must be a Layout, not a {type(layout).__name__}")
        if potential is not None and any(source is not None for source in (data, policy, layout)):
            raise ConfigError("a potential is fitted already, so it takes no data, policy or layout")
        if not isinstance(potential, StepsPotential | str | os.PathLike | None):
            raise ConfigError("potential must be a StepsPotential or its file: for any other, use PotentialShaping")
        env = env if isinstance(env, VectorEnv) else as_parallel(env)  # which the base refuses
        chosen: dict[str, Any] = {"gate": PlateauGate(hold=True, training_episodes=CHECKPOINT_EPISODES)}
        chosen["throttle"] = ExponentialThrottle() if model is not None or is_imagined(env) else None
        super().__init__(env, nothing, gamma, 0.0, model=model, **chosen | options)
        self.strength, self._layout = strength, layout
        self._logged: TaskSpec | None = None  # of a potential that is not refitted
        self._store = GateStore() if self.gate is None else self.gate._store
        self._loaded: tuple[int | None, list[bytes]] | None = None
        self._depth = sum(isinstance(layer, SolarShaping) for layer in layers(env))  # nested ones may share a gate
        self._own_spec: tuple[TaskSpec, TaskSpec]  # the environment's, and the same with the given Layout
        if potential is not None:
            self._use_steps(potential if isinstance(potential, StepsPotential) else StepsPotential.load(potential))
        elif logs := [
            part for part in (data, None if policy is None else played(env, model, policy)) if part is not None
        ]:
            self._fit_logs(logs, policy is not None, progress)

    def _fit_logs(self, logs: list[Dataset], needs_steps: bool, progress: bool) -> None:
        own = self._logged = logs[0].spec
        check_fits(own, "the data", logs[-1].spec, compare_actions=False)
        known = getattr(self.env, "task_spec", own)
        fitting = known.layout if known.describe_shapes() == own.describe_shapes() else None
        spec = replace(own, layout=self._layout or own.layout or fitting)
        parts = [Experience.to_fit(part, layout_reads_observations(spec))[:-1] for part in logs]
        experience = Experience._make([*map(np.concatenate, zip(*parts, strict=True)), True])
        if needs_steps or arrivals(experience).any():
            self._use_steps(StepsPotential._fit_experience(spec, experience, self.gamma, UPDATES, 0, progress))
        else:
            self._adopt(spec, self._fitted(spec, experience, 3 * REFIT_UPDATES))

    def _logged_specs(self) -> list[object]:
        return [getattr(self.model, "spec", None), self._logged]

    def _use_steps(self, steps: StepsPotential) -> None:
        self.potential, self.weight, self._logged = steps, self.strength * steps.weight, steps.spec

    def _fitted(self, spec: TaskSpec, experience: Experience, updates: int) -> dict[str, np.ndarray]:
        if not has_places(spec):
            return LearnedPotential._fit_experience(spec, experience, self.gamma, updates, seed=0).arrays
        scale = experience.reward_scale(self.gamma) / sum(FEATURE_WEIGHTS)
        (potential := CooperativePotential(spec))._measure(experience)
        return potential.arrays | {"scale": np.array([scale])}

    def _adopt(self, spec: TaskSpec, arrays: dict[str, np.ndarray]) -> None:
        potential: Potential = (
            CooperativePotential(spec, FEATURE_WEIGHTS) if has_places(spec) else LearnedPotential(spec, {})
        )
        potential.arrays = arrays
        self.potential, self.weight = potential, self.strength * float(arrays.get("scale", [1.0])[0])

    def _begin(self) -> None:
        if self._logged is not None:
            check_fits(self._logged, "the data", self._spec, self._reads_actions)
            return
        if self._loaded is None or self._own_spec[0] is not self._spec:
            self._own_spec = self._spec, replace(self._spec, layout=self._layout or self._spec.layout)
        self._load(self._store.read(self._key("potential")))
        self._with_observations = layout_reads_observations(self._own_spec[1])
        self._vectors, self._rewards = [self._vector(self._with_observations)], list[float]()

    def _load(self, stored: list[bytes]) -> None:
        if (self._index, stored) != self._loaded:
            self.potential, self._loaded = nothing, (self._index, stored)
            if stored:
                self._adopt(self._own_spec[1], load(stored[0]))

    def _episode_state(self) -> dict[str, Any]:
        stored = self._loaded[1] if self._loaded else []
        return super()._episode_state() | {"potential": [b64encode(entry).decode() for entry in stored]}

    def _resume_episode(self, state: dict[str, Any]) -> None:
        if self._logged is None:
            self._load(list(map(b64decode, state["potential"])))
        super()._resume_episode(state)

    @property
    def _shared(self) -> GateStore:
        return self._store

    def _note(self, reward: float, survived: bool) -> None:
        if self._logged is None:
            self._vectors.append(self._vector(self._with_observations))
            self._rewards.append(reward)
            if not self._acting:
                self._learn(survived)
        super()._note(reward, survived)

    def _learn(self, survived: bool) -> None:
        """Keep the episode where all copies see it. Whichever finds a fit due makes it for them all."""
        final = np.arange(len(self._vectors)) == len(self._rewards)
        rows = np.column_stack([self._vectors, [*self._rewards, 0.0], final, final & (not survived)])
        if not np.isfinite(rows).all():
            raise DataError("the episode's states or rewards hold NaN or an infinite value")
        store, episodes = self._store, self._key("episodes")
        with store.alone():
            if self.gate is not None and not self.gate._counts(self._index):
                return
            count, numbers, fitted = self._counts()
            count, numbers = count + 1, numbers + rows.size
            store.replace(self._key("counts"), json.dumps([count, numbers, fitted]).encode())
            store.append(episodes, rows.tobytes())
            if count % FIRST_FIT == 0:
                store.keep_last(episodes, max(2, min(MOST_EPISODES, MOST_NUMBERS * count // numbers)))
        if count % REFIT_EVERY == 0 or (FIRST_FIT <= count < REFIT_EVERY and count.bit_count() == 1):
            if not (kept := store.read(episodes)):  # another copy has just moved on to the next task
                return
            spec, rows = self._own_spec[1], np.frombuffer(b"".join(kept)).reshape(-1, rows.shape[1])
            experience = Experience(rows[:, :-3].astype(spec.dtype), rows[:, -3], rows[:, -2] > 0, rows[:, -1] > 0)
            self._publish(self._fitted(spec, experience, REFIT_UPDATES), count)

    def _publish(self, arrays: dict[str, np.ndarray], episodes: int) -> None:
        """While this copy was fitting, another may have finished a later fit, or restarted the gate."""
        with self._store.alone():
            count, numbers, fitted = self._counts()
            if fitted < episodes <= count:
                self._store.replace(self._key("potential"), save(arrays))
                self._store.replace(self._key("counts"), json.dumps([count, numbers, episodes]).encode())

    def _counts(self) -> list[int]:
        """The episodes seen, the numbers in them, and the episodes that had been seen at the last fit."""
        return json.loads((self._store.read(self._key("counts")) or [b"[0, 0, 0]"])[0])

    def _key(self, name: str) -> str:
        return f"{name} of task {self._index} at depth {self._depth}"

    def __getstate__(self) -> dict[str, Any]:
        self._store.share(None)
        return super().__getstate__()
