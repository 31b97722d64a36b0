"""The world model: fitting it, storing it and asking it questions."""

from copy import deepcopy
from dataclasses import asdict, fields
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from marl_wm_envs.core.errors import ConfigError, DataError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.memory import check_memory, memory_errors
from marl_wm_envs.core.policy import Memory, Policy
from marl_wm_envs.core.registry import check_plain_fields, config_from, import_path
from marl_wm_envs.core.spec import TaskSpec, check_horizon
from marl_wm_envs.core.uncertainty import state_uncertainty
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.recoding import recoded
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.data.wild import tame_steps
from marl_wm_envs.nn.devices import Device, pick_device
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.identity import code_identity, digest, fingerprint, is_users_code
from marl_wm_envs.training.run import Run
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.choice import Chooser
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
from marl_wm_envs.world_model.dynamics.registry import DYNAMICS, find_dynamics
from marl_wm_envs.world_model.dynamics.sequences import usable_steps
from marl_wm_envs.world_model.fitted_logs import FittedLogs
from marl_wm_envs.world_model.imagination import Imagination, Start, Stepper, StepRules
from marl_wm_envs.world_model.migration import migrated
from marl_wm_envs.world_model.provenance import Provenance
from marl_wm_envs.world_model.rollout import Rollout, play, rollout_bytes

KIND = "marl-wm-envs world model"
NO_CHOICE: dict[str, Any] = {"reasons": [], "candidates": []}  # format 1 made none
_TAME = WeakKeyDictionary[Dataset, np.ndarray]()


class WorldModel:
    """A task as it was learned from its logs. Get one from `fit` or `load`."""

    def __init__(
        self, dynamics: Dynamics, provenance: Provenance, fitted_logs: FittedLogs, choice: dict[str, Any]
    ) -> None:
        self.dynamics, self.config = dynamics.eval().requires_grad_(False), dynamics.config
        self._provenance, self._fitted_logs, self._choice = provenance, fitted_logs, choice
        self._stepper = Stepper(dynamics, provenance)

    @classmethod
    def fit(
        cls,
        data: Dataset,
        config: DynamicsConfig | str | None = None,
        *,
        dynamics: type | str | None = None,
        seed: int = 0,
        device: Device = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
    ) -> "WorldModel":
        """Learn from all but `config.held_out` of the episodes, and choose the kind of dynamics on those.

        Args:
            data: The logs.
            config: A `WorldModelConfig` or the name of a preset. For `dynamics` of your own, its `config_type`.
            dynamics: "ensemble", "latent", or a subclass of `Dynamics`, its name or module:Class. None chooses.
            seed: Fixes the result.
            device: By default a GPU if there is one.
            progress: Shows a bar.
            run: A folder for metrics and checkpoints, from which the same call resumes.
        """
        if not isinstance(data, Dataset):
            raise ConfigError(
                f"fit takes a Dataset, not {type(data).__name__}: see Dataset.load and Dataset.from_arrays"
            )
        kind, device = None if dynamics is None else find_dynamics(dynamics), pick_device(device)
        settings = _config_for(find_dynamics(kind), config)
        return cls._learned(data, kind, settings, None, Trainer(seed=seed, device=device, run=run, progress=progress))

    def update(
        self, data: Dataset, *, seed: int = 0, progress: bool = False, run: Run | PathLike | None = None
    ) -> "WorldModel":
        """A new model that has gone on learning from newer logs. This one stays as it is.

        If they contradict it, as after a change of the plant, the new model is fitted on them alone. To keep all that
        the earlier logs showed, join those with them. The other arguments are as for `fit`.
        """
        trainer = Trainer(seed=seed, device=self.device, run=run, progress=progress)
        return self._learned(logs_for(self, data, "update"), type(self.dynamics), self.config, self, trainer)

    @classmethod
    def _learned(
        cls,
        data: Dataset,
        kind: type[Dynamics] | None,
        settings: DynamicsConfig,
        earlier: "WorldModel | None",
        trainer: Trainer,
    ) -> "WorldModel":
        seed, device = trainer.seed, trainer.device
        with trainer:
            kept, held = split_episodes(data, settings.held_out, seed)
            if trainer.run is not None:
                trainer.settings = {"seed": seed, "data": digest(data), "config": asdict(settings)}
                trainer.settings |= {"code": code_identity(kind)["code"]} if kind and is_users_code(kind) else {}
                trainer.settings |= {"model": identity_of(earlier)} if earlier else {}

            @cache
            def sides(history: int) -> tuple[np.ndarray, np.ndarray]:
                usable = usable_steps(data, history)
                if not (usable & kept[data.step_episodes]).any():
                    raise DataError("every step outside the held-out episodes has a wild cell in it: log more")
                return np.flatnonzero(usable & kept[data.step_episodes]), np.flatnonzero(
                    usable & held[data.step_episodes]
                )

            def changes(history: int) -> tuple[bool, bool]:
                """Whether agents join, and whether they leave."""
                now = data.step_frames[sides(history)[0]]
                before, after = data.alive[now], data.alive[now + 1]
                return bool((after > before).any()), bool((after < before).any())

            def fit(kind: type[Dynamics], config: DynamicsConfig, trainer: Trainer) -> Dynamics:
                fitted = kind(data.spec, config)
                fitted.agents_join, fitted.agents_leave = changes(fitted.history)
                fitted.fit(data, *sides(fitted.history), trainer)
                return fitted.eval().to(device)

            chooser, adapted = Chooser(fit, data, trainer, *sides(1)), None
            if earlier is None:
                fitted = chooser.choose(kind, settings)
            else:
                old = earlier.dynamics
                if np.less_equal(changes(old.history), (old.agents_join, old.agents_leave)).all():
                    adapted = deepcopy(old).cpu().requires_grad_(True)
                    adapted.adapt(data, *sides(old.history), trainer)
                    adapted.eval().to(device)
                fitted = chooser.choose_update(old, adapted)
            provenance = Provenance.of(fitted, data, trainer, *sides(fitted.history))
            logs = FittedLogs.of(data.select(~held), data.select(held))
            if earlier is not None and fitted is adapted:
                provenance.include(fitted.format, earlier._provenance)
                logs = logs._replace(earlier=earlier._fitted_logs)
            return cls(fitted, provenance.to(device), logs, chooser.record)

    @classmethod
    @memory_errors()
    @own_settings()
    def load(cls, path: PathLike, device: Device = None, *, dynamics: type | str | None = None) -> "WorldModel":
        """Needs that one file, and no simulator.

        A file never imports code. For `dynamics` of your own, pass the class or register it with `register_dynamics`.
        """
        device = pick_device(device)
        with checkpoint.reading(path, KIND) as stored:
            header, tensors = stored if "class" in stored[0] else migrated(*stored)
            kind = DYNAMICS.for_file(path, header["class"], dynamics)
            provenance, fitted_logs = Provenance.read(tensors, "provenance"), FittedLogs.read(tensors)
            weights = {name: tensor for name, tensor in tensors.items() if not name.startswith("provenance.")}
            fitted = kind(TaskSpec.from_dict(header["spec"]), config_from(kind.config_type, header["config"]))
            fitted.agents_join, fitted.agents_leave = header["agents_join"], header["agents_leave"]
            fitted.restore(header["dynamics"], weights)
            fitted.load_state_dict(weights)
        return cls(fitted.to(device), provenance.to(device), fitted_logs, header.get("choice", NO_CHOICE))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An interrupted save leaves what was at `path` whole."""
        header: dict[str, Any] = {
            "class": import_path(type(self.dynamics)),
            "spec": self.spec.to_dict(),
            "config": asdict(self.config),
            "choice": self._choice,
        }
        header |= {name: getattr(self.dynamics, name) for name in ("agents_join", "agents_leave")}
        header["dynamics"] = self.dynamics.header()
        tensors = self.dynamics.state_dict() | self._provenance.state_dict(prefix="provenance.")
        checkpoint.write(path, KIND, header, tensors | self._fitted_logs.tensors())

    @property
    def spec(self) -> TaskSpec:
        """The task of the logs."""
        return self.dynamics.spec

    @property
    def device(self) -> torch.device:
        """Where its steps run."""
        return self._provenance.start_frames.device

    @cached_property
    def _logged_action_bounds(self) -> np.ndarray:
        return self._provenance.support.action_bounds(self.dynamics.format)

    @memory_errors()
    @own_settings()
    def to(self, device: Device) -> "WorldModel":
        """A copy on `device`. Environments that use this model stay where they are."""
        device = pick_device(device)
        return WorldModel(
            deepcopy(self.dynamics).to(device), deepcopy(self._provenance).to(device), self._fitted_logs, self._choice
        )

    @memory_errors()
    def rollout(
        self,
        start: Start,
        policy: Policy | None,
        horizon: int | None = 20,
        samples: int = 64,
        *,
        seed: int | None = 0,
        pessimism: float | None = None,
    ) -> Rollout:
        """What if `policy` took over at `start`? Returns `samples` futures, with their uncertainty.

        Args:
            start: A logged step from `Dataset.at`, a state, or None for random logged starts.
            policy: None plays random legal actions.
            horizon: The most steps to take. None plays until the task's time limit.
            pessimism: As for `WorldModelEnv`.
        """
        check_counts(samples=samples)
        check_horizon(horizon=horizon)
        imagination = imagination_of(self, StepRules(pessimism=pessimism), seed)
        least = rollout_bytes(imagination, samples, horizon)
        check_memory(least, "a rollout", samples=samples, horizon=horizon)
        return play(imagination, imagination.start(start, samples), policy, horizon, seed)

    @memory_errors()
    def branch(
        self,
        data: Dataset,
        policy: Policy | None,
        *,
        episodes: int = 1000,
        horizon: int = 5,
        seed: int | None = 0,
        pessimism: float | None = None,
        steps: np.ndarray | None = None,
        memory: Memory = None,
    ) -> Dataset:
        """Short imagined episodes that start at random steps of `data`, for a learner to mix with its logs.

        `steps` [episodes] chooses those steps instead, and `memory` [episodes, ...] is what the policy remembers there.
        """
        check_counts(episodes=episodes, horizon=horizon)
        check_horizon(horizon=horizon)
        imagination = imagination_of(self, StepRules(pessimism=pessimism), seed)
        check_memory(rollout_bytes(imagination, episodes, horizon), "rollouts", episodes=episodes, horizon=horizon)
        if data not in _TAME:  # a learner branches from the same logs many times
            _TAME[data] = np.flatnonzero(tame_steps(data))
        rows = np.random.default_rng(seed).choice(_TAME[data], episodes) if steps is None else steps
        return play(imagination, imagination.logged(data, rows), policy, horizon, seed, memory).to_dataset()

    def uncertainty(
        self,
        states: np.ndarray,
        observations: np.ndarray,
        masks: np.ndarray,
        alive: np.ndarray,
        actions: np.ndarray | None = None,
    ) -> np.ndarray:
        """[rows], from 0 to 1, for arrays [rows, ...] as in a Dataset. The same rows always give the same numbers.

        It is that of taking `actions`. Without them it is the state's own: the mean over three fixed legal actions.
        """
        spec, rows = self.spec, len(states)
        shapes = (spec.state_size,), spec.observation_bounds.shape[1:], spec.full_masks.shape, (spec.n_agents,)
        given = {"states": states, "observations": observations, "masks": masks, "alive": alive, "actions": actions}
        for (name, array), shape in zip(given.items(), (*shapes, spec.action_shape), strict=True):
            if array is not None and (np.shape(array) != (rows, *shape) or not np.isfinite(array).all()):
                raise DataError(f"{name} must be finite and of shape {(rows, *shape)}, and have {np.shape(array)}")
        if not rows:
            return np.zeros(0)
        states, observations, masks, alive = map(np.asarray, (states, observations, masks, alive))
        if actions is None:
            return state_uncertainty(self, states, observations, masks > 0, alive)
        frames = self.dynamics.format.pack(states, observations, masks)
        arrays: list[np.ndarray] = [frames, alive > 0, np.asarray(actions, spec.action_dtype)]
        frame, acting, taken = (torch.tensor(array, device=self.device) for array in arrays)
        with own_settings():
            state = self.dynamics.start(frame, acting)
        return self._stepper.uncertainty(state, taken).cpu().numpy().astype(float)

    def __repr__(self) -> str:
        return f"WorldModel({self.spec.name}: {self.dynamics.summary} on {self.device})"


def _config_for(kind: type[Dynamics], config: object) -> DynamicsConfig:
    expected = kind.config_type
    check_plain_fields(expected, config if isinstance(config, expected) else None)
    if config is None:
        return expected()
    if isinstance(config, str) and hasattr(expected, "preset"):
        return expected.preset(config)
    if not isinstance(config, expected):
        raise ConfigError(f"config must be a {expected.__name__} or a preset's name, not {type(config).__name__}")
    return config_from(expected, {field.name: getattr(config, field.name) for field in fields(expected)})


def imagination_of(model: WorldModel, rules: StepRules, seed: int | None = None) -> Imagination:
    """How the environments and the trust report reach a model's inner parts."""
    if not isinstance(model, WorldModel):
        raise ConfigError(f"expected a WorldModel, not {type(model).__name__}: for a file, use load or from_checkpoint")
    return Imagination(model._stepper, rules, seed)


def without_fading(model: WorldModel) -> WorldModel:
    """The same dynamics, which pay every gain, however far from the logs."""
    provenance = deepcopy(model._provenance)
    provenance.mean_rewards.fill_(1e30)  # only what lies above it fades
    provenance.ending_rate.zero_()
    return WorldModel(model.dynamics, provenance, model._fitted_logs, model._choice)


def logs_for(model: WorldModel, data: Dataset, caller: str) -> Dataset:
    """`data` as the `model` reads it."""
    imagination = imagination_of(model, StepRules())
    if not isinstance(data, Dataset):
        raise ConfigError(f"{caller} takes a Dataset, not {type(data).__name__}: see Dataset.load")
    imagination.check_fits(data := recoded(data, model.spec))
    return data


def identity_of(model: object) -> str | None:
    """For a run's record: a hash of all that a WorldModel plays by, or of whatever stands in for one."""
    if isinstance(model, WorldModel):
        dynamics, kind = model.dynamics, type(model.dynamics)
        code = code_identity(kind)["code"] if is_users_code(kind) else None
        weights = dynamics.state_dict(), model._provenance.state_dict()
        return fingerprint([type(model), model.spec.to_dict(), weights, dynamics.header(), model.config, code])
    return None if model is None else fingerprint(model)
