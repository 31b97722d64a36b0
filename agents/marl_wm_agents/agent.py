"""The base class of every agent. A subclass writes `build`, `update` and `act`, and inherits the rest."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy, deepcopy
from dataclasses import asdict, fields, is_dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from marl_wm_agents.acting import Choice, encoded_actions
from marl_wm_agents.attributes import BOOKKEEPING, AgentState, SavedAttributes
from marl_wm_agents.checks import (
    check_config,
    check_constructor,
    check_model,
    check_outcomes,
    check_same_task,
    name_is_taken,
)
from marl_wm_agents.config import AgentConfig
from marl_wm_agents.imagined_replay import ImaginedReplay
from marl_wm_agents.networks.actions import ActionCodec, action_limits
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_agents.replay import Replay
from marl_wm_envs._accelerate import Fused
from marl_wm_envs.core.arrays import checked_batch
from marl_wm_envs.core.errors import ActionError, ConfigError, DataError, FileFormatError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import BatchPolicy, Memory
from marl_wm_envs.core.registry import config_from, import_path
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.wild import without_wild_steps
from marl_wm_envs.nn.devices import Device, pick_device, seeded
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.identity import code_identity, digest, fingerprint, is_users_code
from marl_wm_envs.training.loop import LOG_EVERY, Loop, Metrics
from marl_wm_envs.training.run import CHECKPOINTS, LAST_AGENT, Run
from marl_wm_envs.training.state import (
    PLAIN,
    Attributes,
    packed,
    state_of,
)
from marl_wm_envs.training.trainer import Trainer, all_finite
from marl_wm_envs.world_model.model import WorldModel, identity_of

KIND = "marl-wm-envs agent"

Config = TypeVar("Config")


class Agent(SavedAttributes, BatchPolicy, Generic[Config]):
    """A learner that is also its own policy.

    Whatever `__init__`, `build` and `update` keep in attributes is the agent's state: modules, optimisers, tensors,
    arrays, numbers, and lists or dicts of those. It is moved to the device, saved, loaded and resumed for you.

    Args:
        config: An instance of the class's `config_type`. By default its defaults.
        seed: Fixes the first weights and all that learning draws from torch.
        device: By default a GPU if there is one.
    """

    algorithm: ClassVar[str]
    """The name in its files and runs. By default the class's own."""
    config_type: ClassVar[type] = AgentConfig
    """A frozen dataclass, whose fields become the method's flags on the command line."""
    imitates: ClassVar[bool] = False
    """True if `update` reads no reward and no next frame. It then learns from all steps, and takes no model."""
    learns_online: ClassVar[bool] = False
    """True if its `learn` takes an environment in place of logs."""
    accelerated: ClassVar[bool] = False
    """True promises that `update` and `act` only compute on tensors, never branch on their values, and treat each row
    alike. They then run as a CUDA graph or as native code, where either is faster."""
    needs_model: ClassVar[bool] = False
    """True if it always learns with a world model, which a sweep then fits for it."""
    run_files: ClassVar[tuple[str, ...]] = ()
    """The files of its own that `learn` leaves in a run's folder."""
    progress_unit: ClassVar[str] = "update"
    """What the first column of its metrics counts."""

    scaling: Scaling
    """What `build` was given."""
    replay: Replay
    """Draws the batches. It exists during `learn` only."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.algorithm = vars(cls).get("algorithm", cls.__name__)
        named = [kind for base in vars(cls).get("__orig_bases__", ()) for kind in get_args(base) if is_dataclass(kind)]
        if named and "config_type" not in vars(cls):
            cls.config_type = cast(type, named[0])
        if not cls._is_bundled():  # a subclass makes that promise for itself
            cls.accelerated = vars(cls).get("accelerated", False)
            check_constructor(cls)

    @classmethod
    def _is_bundled(cls) -> bool:
        return cls.__module__.startswith("marl_wm_agents.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _RESERVED:
            raise name_is_taken(self, name)
        if isinstance(value, nn.Module | Tensor):  # the fast `act` holds the one before
            vars(self)["_acting"] = None
        super().__setattr__(name, value)

    def __init__(self, config: Config | None = None, *, seed: int = 0, device: Device = None) -> None:
        check_config(type(self), config)
        check_counts(0, seed=seed)
        # Another agent's config may extend this one's, and only this one's settings can be read back from a file.
        own = {field.name: getattr(config, field.name) for field in fields(self.config_type)} if config else {}
        self.config: Config = self.config_type(**own)
        self.seed, self.device, self.greedy = int(seed), pick_device(device), False
        self.updates_done = 0
        self.metrics: list[dict[str, Any]] = []
        """One dict for every 100 updates: `update`, and the mean of each metric since the one before."""
        self._temporary, self._acting = set(), None
        self.reset(self.seed)

    # What a subclass writes.

    @abstractmethod
    def build(self, scaling: Scaling) -> None:
        """Make the networks, as attributes. It is called before the first update, and when the agent is loaded."""

    def prepare(self, data: Dataset, updates: int) -> None:
        """Called at the start of each `learn`. New attributes last until it returns: they resume but are not saved."""

    @abstractmethod
    def update(self, batch: Any) -> Metrics | None:
        """Take one gradient step on a `Batch`, and give a dict of single numbers to log."""

    @abstractmethod
    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[Choice, Tensor | None]:
        """From raw `observations` [batch, agents, features] and `masks` [batch, agents, actions], the team's choice.

        That is indices [batch, agents], actions encoded as in a `Batch`, or a distribution over either. The `memory`
        [batch, ...] is what the last step gave. At an episode's start it is None, which must mean the same as zeros.
        """

    def sample(self, index: int) -> Any:
        """The batch for the update with that index. If it is None, that update is skipped."""
        self.replay.advance(index)
        return self.replay.sample(*self._settings.batch_shape())

    def make_replay(self, data: Dataset, model: WorldModel | None) -> Replay:
        """Called before `prepare`, with the logs less their wild steps."""
        actions, returns = self.scaling.actions(), None if self.imitates else self.scaling.returns(self.gamma)
        if model is None or returns is None:
            return Replay(data, actions, returns, 0.0 if returns is None else self.gamma)
        return ImaginedReplay(data, actions, returns, model, self.live_policy, self._settings)

    def own_model(self) -> dict[str, Any] | None:
        """Arguments of `WorldModel.fit`, for a method that fits a world model when `learn` is given none."""
        return None

    def check_sources(self, dataset: Dataset, model: WorldModel | None) -> None:
        """Raise if `learn` cannot use them."""
        if hasattr(self, "scaling"):
            check_same_task(dataset.spec, "the dataset", self.spec, "this agent")
        if self.imitates and model is not None:
            raise ConfigError(f"{self.algorithm} only imitates the logs, so it takes no model")
        check_model(dataset.spec, model, "branch")
        if not self.imitates:
            check_outcomes(dataset)

    # What it inherits.

    @property
    def spec(self) -> TaskSpec:  # type: ignore[override]
        """The task that the agent plays."""
        if not hasattr(self, "scaling"):
            raise ConfigError(f"this {self.algorithm} agent has not learned yet: call learn first")
        return self.scaling.spec

    @property
    def codec(self) -> ActionCodec:
        """Turns what `act` chooses into the task's actions."""
        return self.scaling.actions()

    @property
    def gamma(self) -> float:
        """The discount: the config's, or else one that suits the task's time limit."""
        return self._settings.discount(self.spec.horizon)

    @property
    def provenance(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {"behaviour": self.algorithm, "updates": self.updates_done}

    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        model: WorldModel | None = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Take `updates` gradient steps, by default the config's. A later call goes on from the present weights.

        Args:
            dataset: The logs.
            updates: Gradient steps.
            model: With one, part of each batch comes from short rollouts of the agent that start at logged steps.
            progress: Shows a bar.
            run: A folder for metrics and checkpoints, from which the same call resumes.
            after_update: Called with the number of this call's updates so far.
        """
        updates = self.checked_updates(dataset, updates, model)
        if model is None and (options := self.own_model()) is not None:
            model = WorldModel.fit(
                dataset, **options, seed=self.seed, device=self.device, progress=progress, run=self._model_run(run)
            )

        def after_step(done: int) -> None:
            assert after_update is not None
            after_update(done)

        with self.open_trainer(run, progress) as trainer:
            data = without_wild_steps(dataset)
            if not hasattr(self, "scaling"):
                (scaling := Scaling(data.spec, data)).actions(action_limits(dataset, data))
                if not self.imitates:
                    scaling.returns(self._settings.discount(data.spec.horizon))
                self.initialise(scaling)
            with self.temporary_attributes():
                self.replay = self.make_replay(data, model)
                self.prepare(data, updates)
            if trainer.run is not None:
                trainer.settings |= {"updates": updates, "data": digest(dataset), "model": identity_of(model)}
            self.train(trainer, updates, after_step=after_update and after_step)
        return self

    @own_settings()
    def policy(self, task: int | None = None, *, greedy: bool = False) -> Self:
        """A copy to act with, which later learning leaves alone. It is the same for every `task` of a stream.

        `greedy` takes the likeliest action instead of sampling, which can leave a team stuck in a loop.
        """
        self.spec  # noqa: B018
        policy = deepcopy(self._without_training())
        policy.greedy = greedy
        policy.reset(self.seed)
        return policy

    def live_policy(self) -> Self:
        """The agent with a random stream and a memory of its own. It shares the networks, so it is cheap to make."""
        if self.accelerated:
            self._fused_act()
        return copy(self)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """The task's actions [batch, agents, ...] for rows that each start an episode."""
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        """As `act_batch`, from the `memory` that the step before gave. It also gives that for the next step."""
        return self._act_on_checked(*checked_batch(self.spec, observations, masks), memory)

    def _act_on_checked(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        spec, rows, arrays = self.spec, len(observations), (observations, masks, memory)
        if not rows:
            return np.zeros((0, *spec.action_shape), spec.action_dtype), memory
        act: Callable[..., Any] = self._fused_act() if self.accelerated else self.act
        with nullcontext() if self.accelerated and self._is_bundled() else self._evaluating():
            result = act(*(None if part is None else torch.tensor(part, device=self.device) for part in arrays))
            if type(result) is not tuple or len(result) != 2:
                raise ActionError(f"{self.algorithm}.act must give its choice and its memory, which may be None")
            choice, kept = result
            actions = encoded_actions(choice, (rows, *self.codec.box.shape), None if self.greedy else self.rng)
        if kept is not None and (not isinstance(kept, Tensor) or kept.shape[:1] != (rows,)):
            raise ActionError(f"the memory of {self.algorithm} must be one tensor whose first axis is the batch")
        return self.codec.decode(spec, actions), None if kept is None else kept.cpu().numpy()

    def __call__(self, observations: dict[str, Any], infos: dict[str, Any] | None = None) -> dict[str, Any]:
        agents = self.spec.agents
        if unknown := [agent for agent in observations if agent not in agents]:
            raise DataError(f"this policy does not know the agents {unknown}: it learned to play {list(agents)}")
        return super().__call__(observations, infos)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `load_agent` reads."""
        spec = self.spec.to_dict()
        self._check_all_is_saved()
        content, tensors = packed({"config": asdict(self._settings), **state_of(self._state())})
        header = {"algorithm": self.algorithm, "class": import_path(type(self)), "spec": spec}
        progress = {"seed": self.seed, "updates_done": self.updates_done, "metrics": self.metrics}
        checkpoint.write(path, KIND, header | progress | {"state": content}, tensors)

    @classmethod
    def _restore(cls, header: Mapping[str, Any], state: dict[str, Any], device: Device) -> Self:
        agent = cls(config_from(cls.config_type, state.pop("config")), seed=header["seed"], device=device)
        agent.updates_done, agent.metrics = header["updates_done"], header["metrics"]
        # What `__init__` made comes first, since `build` may depend on it.
        plain = {name for name, part in state.items() if not any(map(torch.is_tensor, tree_leaves(part)))}
        Attributes(agent, *agent._state().keys() & plain).load_state_dict(state)
        agent.initialise(Scaling(TaskSpec.from_dict(header["spec"]), state["scaling"]))
        if missing := agent._holders() - state.keys():
            raise KeyError(f"it lacks the {min(missing)} that {cls.__name__}.build makes")
        AgentState(agent).load_state_dict(state)
        return agent

    # What an agent with a `learn` of its own builds that from.

    def checked_updates(self, dataset: Dataset, updates: int | None, model: WorldModel | None) -> int:
        """Check the arguments of `learn`, and give the number of updates."""
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"learn takes a Dataset, not a {type(dataset).__name__}: see Dataset.load")
        self.check_sources(dataset, model)
        updates = self._settings.updates if updates is None else updates
        check_counts(updates=updates)
        self._settings.check_trainable(dataset.spec.n_agents, self.device)
        return updates

    @contextmanager
    def open_trainer(self, run: Run | PathLike | None, progress: bool) -> Iterator[Trainer]:
        """The Trainer for one call to `learn`. If the block fails before its first update or diverges, it is undone."""
        with own_settings():
            before: dict[str, Any] = vars(deepcopy(self._without_training())) | {"metrics": list(self.metrics)}
        self._acting = None
        try:
            with Trainer(seed=self.next_seed, device=self.device, run=run, progress=progress) as trainer:
                yield trainer
        except BaseException as error:
            if not self.keeps_updates(before["updates_done"]) or isinstance(error, FileFormatError):
                self.__dict__ = before
            raise
        finally:
            self.__dict__ = vars(self._without_training()) | {"metrics": self.metrics}

    def keeps_updates(self, before: int) -> bool:
        """Whether a call to `learn` that began after `before` updates, and failed, leaves the agent as it is now."""
        return self.updates_done > before and all_finite(self._networks())

    def initialise(self, scaling: Scaling) -> None:
        """Call `build`, and move what it made to the device."""
        if list(self._networks().parameters()):
            raise ConfigError(f"{self.algorithm} makes networks in __init__, where its seed has no say: use build")
        self.scaling, before = scaling, dict(vars(self))
        self.build(scaling)
        scaling.forget_source()
        for name in BOOKKEEPING - {"_acting"}:
            if vars(self)[name] is not before[name]:
                raise name_is_taken(self, name)
        self._built = frozenset(self._holders())
        self._check_all_is_saved()
        self._move_to_device()

    def train(
        self,
        trainer: Trainer,
        steps: int,
        *,
        after_step: Callable[[int], object] | None = None,
        stride: int = 1,
        log_every: int = LOG_EVERY,
    ) -> None:
        """Repeat `sample` and `update`. Each step adds `stride` to `updates_done`; the rest is as for a `Loop`."""
        first, run = self.updates_done, trainer.run
        if self.accelerated:
            with self.temporary_attributes():
                vars(self)["update"] = trainer.capture(self.update)

        def step(index: int) -> Metrics | None:
            metrics = None if (batch := self.sample(index)) is None else self.update(batch)
            self.updates_done += stride
            return metrics

        networks = self._networks()
        loop = Loop(
            name=self.run_stage,
            steps=steps,
            step=step,
            networks=networks,
            state={
                "agent": AgentState(self, networks),
                "progress": Attributes(self, "updates_done", "metrics", "rng"),
            },
            counter=self.progress_unit,
            first=first,
            stride=stride,
            log_every=log_every,
            on_row=lambda row: self.metrics.append(row),
            after_step=after_step,
        )
        if run is not None:
            trainer.settings = {"seed": self.seed, **trainer.settings, "config": asdict(self._settings)}
            trainer.settings |= {"earlier_learning": fingerprint(self.metrics)} if first else {}
            if is_users_code(type(self)):
                own = {f"self.{name}": value for name, value in self._state().items() if isinstance(value, PLAIN)}
                trainer.settings |= {"code": code_identity(type(self))["code"], "attributes": fingerprint(own)}
            loop.on_checkpoint = lambda: self.save(run.folder / LAST_AGENT)
            if (evaluate := run.evaluate) is not None:
                loop.evaluate = lambda: evaluate(self.policy())
        trainer.train(loop)

    @property
    def next_seed(self) -> int:
        """The seed of the next call to `learn`."""
        return int(np.random.SeedSequence([self.seed, self.updates_done]).generate_state(1)[0])

    @property
    def run_stage(self) -> str:
        """The name of the next call to `learn` in a run's folder. Each has its own, so that a whole script resumes."""
        return f"{self.algorithm}-from-{self.updates_done}" if self.updates_done else self.algorithm

    @property
    def _settings(self) -> Any:
        return self.config

    def _model_run(self, run: Run | PathLike | None) -> Run | PathLike | None:
        """A later call to `learn`, as along a stream, fits in a folder of its own within the run's."""
        if run is None or not self.updates_done:
            return run
        return (run if isinstance(run, Run) else Run(run)).folder / CHECKPOINTS / f"{self.run_stage}-model"

    def _fused_act(self) -> Callable[..., Any]:
        self._acting = self._acting or Fused(self._without_training().act)
        return self._acting

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Dropout is off, and what `act` draws from torch follows from the policy's seed."""
        training = [module for module in self._networks().modules() if module.training]
        try:
            for module in training:
                module.training = False
            with seeded(int(self.rng.integers(2**63)), self.device), torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def __repr__(self) -> str:
        learned = (
            f"{self.spec.name}: {self.updates_done} {self.progress_unit}s" if self.updates_done else "not learned yet"
        )
        return f"{self.algorithm}({learned})"


_RESERVED = {name for name in dir(Agent) if not name.startswith("__") and name not in BOOKKEEPING}
