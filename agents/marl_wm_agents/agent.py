"""What all agents share: the learning loop, acting, and the checkpoint."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, fields
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.acting import ActorPolicy, TeamPolicy
from marl_wm_agents.action_codes import action_limits
from marl_wm_agents.actors import Actors
from marl_wm_agents.checks import check_same_task
from marl_wm_agents.config import AgentConfig
from marl_wm_agents.journals import agent_journal
from marl_wm_agents.migrations import migrated
from marl_wm_envs.core.errors import ConfigError, FileFormatError, MarlWmError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.wild import without_wild_steps
from marl_wm_envs.nn import checkpoint
from marl_wm_envs.nn.devices import Device, own_streams, pick_device, seeded
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.runs.journal import METRICS_EVERY, Journal, all_finite, digest, means
from marl_wm_envs.runs.parts import Attributes, Part
from marl_wm_envs.runs.run import Run, opened

KIND = "marl-wm-envs agent"

Config = TypeVar("Config", bound=AgentConfig)


class Training(Protocol):
    """What lives for one call to `learn`."""

    @property
    def parts(self) -> Mapping[str, Part]:
        """All that an update changes, beside the agent's networks."""

    def __call__(self, turn: int, journal: Journal) -> dict[str, Tensor] | None:
        """Takes one gradient step, and returns its metrics as scalars on the device. None if it was spent elsewhere."""


class Agent(TeamPolicy, Generic[Config]):
    """An offline learner that is also its own policy. Its networks are built when it first sees a dataset."""

    algorithm: str
    config_type: type[Config]
    _records: tuple[str, ...] = ("metrics",)  # attributes that are saved as JSON
    _keeps_part_of_a_call = True  # the updates before an interruption

    def __init__(self, config: Config | None = None, *, seed: int = 0, device: Device = None) -> None:
        if config is not None and not isinstance(config, self.config_type):
            raise ConfigError(f"{self.algorithm} takes a {self.config_type.__name__}, not a {type(config).__name__}")
        check_counts(0, seed=seed)
        # Another agent's config may extend this one's, and only this one's settings can be read back from a file.
        own = {part.name: getattr(config, part.name) for part in fields(self.config_type)} if config else {}
        self.config = self.config_type(**own)
        self.seed, self.device = int(seed), pick_device(device)
        self.updates_done = 0
        self.metrics: list[dict[str, float]] = []
        """One dict for every 100 updates: `update`, and the mean of each loss since the one before."""
        self._networks = nn.ModuleDict()
        self._acting: BatchPolicy | None = None  # dropped whenever the networks change
        self.reset(self.seed)

    @property
    def spec(self) -> TaskSpec:  # type: ignore[override]
        """The task of the first dataset that the agent learned from."""
        return self._actors.spec

    @property
    def provenance(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {"behaviour": self.algorithm, "updates": self.updates_done}

    @property
    def _actors(self) -> Actors:
        if not self._networks:
            raise ConfigError(f"this {self.algorithm} agent has not learned yet: call learn(dataset) first")
        actors = self._networks["actors"]
        assert isinstance(actors, Actors)
        return actors

    @abstractmethod
    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Take `updates` gradient steps, by default the config's. A later call goes on from the present weights.

        `run` is a folder for metrics and checkpoints, from which the same call resumes. `after_update` is called with
        the number of this call's updates so far.
        """

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self._present_policy().act_batch(observations, masks)

    def _present_policy(self) -> BatchPolicy:
        if self._acting is None:
            self._acting = self.policy()
        self._acting.rng = self.rng
        return self._acting

    @own_settings()
    def policy(self, task: int | None = None, *, greedy: bool = False) -> BatchPolicy:
        """A copy of the actors, which later learning leaves alone. It is the same for every `task` of a stream.

        `greedy` takes the likeliest action instead of sampling, which can leave a team stuck in a loop.
        """
        return ActorPolicy(deepcopy(self._actors), self.seed, greedy)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `load_agent` reads."""
        header = {
            "algorithm": self.algorithm,
            "config": asdict(self.config),
            "spec": self.spec.to_dict(),
            "seed": self.seed,
            "updates_done": self.updates_done,
            **{name: getattr(self, name) for name in self._records},
        }
        checkpoint.write(path, KIND, header, self._networks.state_dict())

    @classmethod
    def _restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: Device) -> Self:
        header, tensors = migrated(header, tensors)
        agent = cls(cls.config_type(**header["config"]), seed=header["seed"], device=device)
        for name in ("updates_done", *cls._records):
            setattr(agent, name, header[name])
        agent._networks.update(agent._read_networks(TaskSpec.from_dict(header["spec"]), tensors))
        agent._networks.load_state_dict(tensors)
        return agent

    def _fit_networks(self, data: Dataset, limits: np.ndarray) -> dict[str, nn.Module]:
        """From usable steps, and the `limits` of the actions."""
        return {"actors": Actors.fit(data, self.config.encoder_size(1), limits)}

    def _read_networks(self, spec: TaskSpec, tensors: Mapping[str, Tensor]) -> dict[str, nn.Module]:
        return {"actors": Actors.read(spec, tensors, "actors", self.config.encoder_size(1))}

    def _check_dataset(self, dataset: Dataset) -> None:
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"learn takes a Dataset, not a {type(dataset).__name__}: see Dataset.load")
        if self._networks:
            check_same_task(dataset.spec, "the dataset", self.spec, "this agent")

    @own_settings()
    def _train(
        self,
        dataset: Dataset,
        updates: int | None,
        progress: bool,
        run: Run | PathLike | None,
        start: Callable[[Dataset, int], Training],
        after_update: Callable[[int], None] | None,
        **sources: object,
    ) -> Self:
        """Build the networks if there are none, and repeat the update that `start(usable steps, updates)` returns.

        `sources` name what else the result depends on, for the run's record.
        """
        updates = self.config.updates if updates is None else updates
        check_counts(updates=updates)
        self.config.check_trainable(dataset.spec.n_agents, self.device)
        before = self.updates_done
        seed = int(np.random.SeedSequence([self.seed, before]).generate_state(1)[0])
        with self._undone_on_failure(), opened(run) as folder, seeded(seed, self.device), torch.enable_grad():
            data = without_wild_steps(dataset)
            if not self._networks:
                self._networks = nn.ModuleDict(self._fit_networks(data, action_limits(dataset, data))).to(self.device)
            training, recent = start(data, updates), []
            parts: dict[str, Part] = {
                "networks": self._networks,
                "agent": Attributes(self, "updates_done", *self._records),
                **training.parts,
            }
            settings = {"updates": updates, "data": folder and digest(dataset), **sources}
            journal = agent_journal(self, folder, before, settings, updates, parts)
            self._acting = None
            for turn in journal.turns({"update": before}, f"Training {self.algorithm}", progress):
                if (measures := training(turn, journal)) is not None:
                    recent.append(measures)
                self.updates_done, self._acting = self.updates_done + 1, None
                if after_update is not None:
                    self._report(after_update, turn + 1, journal)
                if (turn + 1) % METRICS_EVERY == 0 or turn == updates - 1:
                    self.metrics.append({"update": self.updates_done, **(means(recent) if recent else {})})
                    journal.record(turn + 1, self.metrics[-1])
                    recent.clear()
        return self

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """No agent is left with networks that were built, half restored or ruined by a call that failed."""
        before = deepcopy({name: getattr(self, name) for name in ("_networks", "updates_done", *self._records)})
        try:
            yield
        except BaseException as error:
            learned = self._keeps_part_of_a_call and self.updates_done > before["updates_done"]
            if not learned or isinstance(error, FileFormatError) or not all_finite(self._networks.parameters()):
                vars(self).update(before)
            raise
        finally:
            self._acting = None

    def _report(self, after_update: Callable[[int], None], done: int, journal: Journal) -> None:
        """Before the checkpoint, so that a resumed run misses no call. What it draws does not change the learning."""
        try:
            with own_streams(self.device):
                after_update(done)
        except MarlWmError as error:
            if all_finite(self._networks.parameters()):
                raise
            raise journal.diverged("a weight is NaN") from error

    def __repr__(self) -> str:
        learned = f"{self.spec.name}: {self.updates_done} updates" if self._networks else "not learned yet"
        return f"{self.algorithm}({learned})"
