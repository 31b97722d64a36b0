"""All of SOLAR's shaping in one line."""

import json
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from safetensors.numpy import load, save

from marl_wm_envs.core.doubt import Doubter, is_imagined
from marl_wm_envs.core.errors import ConfigError, DataError, check_range
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.spec import TaskSpec, check_shapes
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.shaping.cooperative import CooperativePotential, has_places, layout_reads_observations
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.shaping.learned import LearnedPotential
from marl_wm_envs.shaping.ledger import Ledger
from marl_wm_envs.shaping.parallel import PotentialShaping
from marl_wm_envs.shaping.potential import Experience, Potential
from marl_wm_envs.shaping.throttles import ExponentialThrottle

CHECKPOINT_EPISODES = 32
FEATURE_WEIGHTS = (1.0, 1.0, 0.0)
FIRST_FIT, REFIT_EVERY = 32, 2048  # episodes. Between the two, each fit waits for twice as many as the last.
MOST_EPISODES, MOST_NUMBERS = 1024, 2**22  # that are kept to fit to
REFIT_UPDATES = 500


def nothing(state: Any) -> float:
    return 0.0


class SolarShaping(PotentialShaping):
    """PotentialShaping with every part chosen for you, for any ParallelEnv.

    The gate is fed by the training episodes, and holds. The potential is the cooperative one where a Layout gives
    positions, and else a learned one. It and the reward's scale come from `data`, or from the episodes that it sees.

    Args:
        env: Any ParallelEnv.
        gamma: The learner's discount.
        model: A WorldModel of `env`, for the throttle. A wrapped WorldModelEnv needs none.
        data: Logs of `env`.
        layout: For an environment that brings none.
        strength: The potential's range, as a share of the range of the discounted returns.
        options: `gate`, `throttle`, `mode`, `learner_bootstraps` and `central_critic`, as for PotentialShaping.

    >>> from marl_wm_envs import make
    >>> SolarShaping(make("lbf/bottom"), throttle=None).gate
    PlateauGate(closed after 0 checkpoints)
    """

    def __init__(
        self,
        env: ParallelEnv,
        gamma: float = 0.99,
        model: Doubter | None = None,
        data: Dataset | None = None,
        layout: Layout | None = None,
        *,
        strength: float = 1.0,
        **options: Any,
    ) -> None:
        check_range(0, strength=strength)
        if unknown := options.keys() - {"gate", "throttle", "mode", "learner_bootstraps", "central_critic"}:
            raise ConfigError(f"SolarShaping takes no {' or '.join(sorted(unknown))}: see PotentialShaping")
        if data is not None and not isinstance(data, Dataset):
            raise ConfigError(f"data must be a Dataset, not a {type(data).__name__}: see Dataset.load")
        if layout is not None and not isinstance(layout, Layout):
            raise ConfigError(f"layout must be a Layout, not a {type(layout).__name__}")
        throttled = model is not None or is_imagined(env)
        chosen: dict[str, Any] = {"gate": PlateauGate(hold=True, training_episodes=CHECKPOINT_EPISODES)}
        chosen["throttle"] = ExponentialThrottle() if throttled else None
        super().__init__(env, nothing, gamma, 0.0, model=model, **chosen | options)
        if not throttled and "throttle" not in options:
            message = (
                "SolarShaping has no world model, so it is unthrottled. Pass model=, or throttle=None to accept that"
            )
            warnings.warn(message, stacklevel=2)
        self.strength, self._layout, self._logged = strength, layout, None if data is None else data.spec
        self._ledger = Ledger() if self.gate is None else self.gate._ledger
        self._loaded: object = None
        self._own_spec: tuple[TaskSpec, TaskSpec]  # the environment's, and the same with the given Layout
        if data is not None:
            known = getattr(env, "task_spec", data.spec)
            fitting = known.layout if known.describe_shapes() == data.spec.describe_shapes() else None
            spec = replace(data.spec, layout=layout or data.spec.layout or fitting)
            self._adopt(spec, self._fitted(spec, Experience.of(data, _reads_observations(spec)), 3 * REFIT_UPDATES))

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
            check_shapes(self._logged, "the data", self._spec)
            return
        if self._loaded is None or self._own_spec[0] is not self._spec:
            self._own_spec = self._spec, replace(self._spec, layout=self._layout or self._spec.layout)
        spec = self._own_spec[1]
        if (found := (self._index, self._ledger.read(self._key("potential")))) != self._loaded:
            self.potential, self._loaded = nothing, found
            if found[1]:
                self._adopt(spec, load(found[1][0]))
        self._with_observations = _reads_observations(spec)
        self._vectors, self._rewards = [self._vector(self._with_observations)], list[float]()

    def _note(self, reward: float, survived: bool) -> None:
        if self._logged is None:
            self._vectors.append(self._vector(self._with_observations))
            self._rewards.append(reward)
            if not self._acting and (self.gate is None or self.gate._counts(self._index)):
                self._learn(survived)
        super()._note(reward, survived)

    def _learn(self, survived: bool) -> None:
        """Keep the episode where all copies see it. Whichever finds a fit due makes it for them all."""
        final = np.arange(len(self._vectors)) == len(self._rewards)
        rows = np.column_stack([self._vectors, [*self._rewards, 0.0], final, final & (not survived)]).astype(np.float32)
        if not np.isfinite(rows).all():
            raise DataError("the episode's states or rewards hold NaN or an infinite value")
        ledger, episodes = self._ledger, self._key("episodes")
        with ledger.alone():
            count, numbers = json.loads((ledger.read(self._key("counts")) or [b"[0, 0]"])[0])
            count, numbers = count + 1, numbers + rows.size
            ledger.replace(self._key("counts"), json.dumps([count, numbers]).encode())
            ledger.append(episodes, rows.tobytes())
            if count % FIRST_FIT == 0:
                ledger.keep_last(episodes, max(2, min(MOST_EPISODES, MOST_NUMBERS * count // numbers)))
        if count % REFIT_EVERY == 0 or (FIRST_FIT <= count < REFIT_EVERY and count.bit_count() == 1):
            if not (kept := ledger.read(episodes)):  # another copy has just moved on to the next task
                return
            rows = np.frombuffer(b"".join(kept), np.float32).reshape(-1, rows.shape[1])
            experience = Experience(rows[:, :-3], rows[:, -3].astype(float), rows[:, -2] > 0, rows[:, -1] > 0)
            ledger.replace(self._key("potential"), save(self._fitted(self._own_spec[1], experience, REFIT_UPDATES)))

    def _key(self, name: str) -> str:
        return f"{name} of task {self._index}"

    def __getstate__(self) -> dict[str, Any]:
        self._ledger.share(None)
        return super().__getstate__()


def _reads_observations(spec: TaskSpec) -> bool:
    return has_places(spec) and layout_reads_observations(spec)
