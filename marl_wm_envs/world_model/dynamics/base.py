"""The base class of every kind of model. A subclass writes `build`, `initial`, `step` and `loss`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import seeded
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.training.best import BestWeights, is_checked
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.state import Attributes, weights_within
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
from marl_wm_envs.world_model.dynamics.sequences import LoggedSequences, Sequences
from marl_wm_envs.world_model.frames import FrameFormat, ModelState

MOST_EXAMPLES, HELD_OUT_BATCHES = 100_000, 8
# In standard deviations of the logs: an error or a disagreement this small is float32's, not the model's.
ROUNDING = 1e-5
SCALES = ("frame_scale", "action_scale", "reward_scale")

Config = TypeVar("Config", bound=DynamicsConfig)


class Prediction(NamedTuple):
    """One sampled step, in the task's own units. The first five fields are required."""

    frame: Tensor
    """[batch, frame_size]"""
    rewards: Tensor
    """[batch, agents]"""
    alive: Tensor
    """[batch, agents]: who goes on. The time limit is applied for you."""
    memory: Tensor
    """[batch, ...]: the model's own state for the next step."""
    disagreement: Tensor
    """[batch]: how unsure the model is, such as its members' standard deviation in standard scores. It is calibrated on
    held-out steps, to give the uncertainty."""
    truncated: Tensor | None = None
    """[batch, agents]: who has left without having ended, as at a time limit of its own."""
    expected_frame: Tensor | None = None
    """[batch, frame_size]: the mean of `frame`, which the report scores if it is there."""
    member_rewards: Tensor | None = None
    """[members, batch, agents]: what each member expects. Pessimism pays the lowest."""
    outcome_disagreement: Tensor | None = None
    """[batch]: disagreement about rewards and endings. These errors do not compound, so only an unusual one counts."""
    excess: Tensor | None = None
    """[batch]: how far the step starts outside the logs, in their standard deviations, if it can tell better than the
    range of each feature does."""


class Dynamics(nn.Module, ABC, Generic[Config]):
    """What a `WorldModel` has learned of a task's steps. `WorldModel.fit(data, dynamics=YourClass)` makes one.

    It sees a moment of an episode as one vector, a frame: the state, every agent's observation, and the action masks.
    Its parameters and buffers are saved, loaded, resumed and moved to the device for you.
    """

    config_type: ClassVar[type] = DynamicsConfig
    """A frozen dataclass that extends `DynamicsConfig`. Its fields become flags on the command line."""
    accelerated: ClassVar[bool] = False
    """True promises that `step` only computes on tensors, never branches on their values, treats each row alike, and
    draws only from its generator. It then runs as a CUDA graph or as native code."""

    frame_scale: Scaler
    """Turns frames [..., frame_size] into standard scores. Its `inverse` turns those back."""
    action_scale: Scaler
    """Does the same for encoded actions [..., agents, width]."""
    reward_scale: Scaler
    """Does the same for rewards [..., agents]."""
    agents_join = False
    """Whether an absent agent came back in the logs. If none did, none does in the model."""
    agents_leave = True
    """Whether any agent left before the time limit in the logs. If none did, none does in the model."""

    def __init__(self, spec: TaskSpec, config: Config) -> None:
        super().__init__()
        self.spec, self.config, self.format = spec, config, FrameFormat(spec)
        self.frame_size, self.action_width = self.format.size, self.format.encode_actions.width
        self.history = int(config.history or 1)

    # What a subclass writes.

    def build(self) -> None:
        """Make the networks, as attributes. It is called before fitting, and when the model is loaded."""

    @abstractmethod
    def initial(self, frame: Tensor) -> Tensor:
        """The memory [batch, ...] with which an episode starts at `frame` [batch, frame_size]."""

    @abstractmethod
    def step(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        """Sample what follows the encoded `actions` [batch, agents, width].

        It may draw from torch as usual, which is seeded for it. Without a `generator`, only the disagreement is read.
        """

    def loss(self, batch: Sequences) -> Tensor:
        """One number to minimise. A subclass that has a `fit` of its own needs none."""
        raise ConfigError(f"{type(self).__name__} needs a loss, or a fit of its own")

    # What it may replace.

    def stages(self) -> dict[str, tuple[nn.Module, Callable[[Sequences], Tensor]]]:
        """By name, the parts that are fitted one after another, each with its loss. By default there is one."""
        return {"dynamics": (self, self.loss)}

    def observe(self, state: ModelState, actions: Tensor, frame: Tensor) -> Tensor:
        """The memory after a logged step to `frame`. The default is right unless `step` remembers what it sampled."""
        return self._checked_step(state, actions, None).memory

    def fit(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        """Learn from the steps `training` [rows] of the logs, and use the steps `held_out` [rows] only to check."""
        self._fit_scales(data, np.random.default_rng(0).permutation(training)[:MOST_EXAMPLES])
        self.build()
        self.to(trainer.device)
        self._check_before_fitting(data, training[:3])
        self._minimise_loss(data, training, held_out, trainer)

    def adapt(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        """As `fit`, on newer logs and from the present weights. One with its own `fit` and no `loss` starts anew."""
        if type(self).loss is Dynamics.loss:
            return self.fit(data, training, held_out, trainer)
        self.to(trainer.device).train()._minimise_loss(data, training, held_out, trainer.within("adapted"))

    def _minimise_loss(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        config = self.config
        logs = LoggedSequences(data, training, self.format, self.history)
        checks = []
        if len(held_out):
            held = LoggedSequences(data, held_out, self.format, self.history)
            checks = [held.sample(config.batch_size) for _ in range(HELD_OUT_BATCHES)]
        for name, (part, loss) in self.stages().items():
            self._train_stage(name, part, loss, logs, checks, trainer)

    def _train_stage(
        self,
        name: str,
        part: nn.Module,
        loss_of: Callable[[Sequences], Tensor],
        logs: LoggedSequences,
        checks: list[Sequences],
        trainer: Trainer,
    ) -> None:
        config = self.config
        optimiser = Optimiser(part, config.learning_rate, config.updates, config.weight_decay)
        best = BestWeights(part)

        def step(index: int) -> dict[str, Any]:
            if not isinstance(loss := loss_of(logs.sample(config.batch_size)), Tensor) or loss.ndim:
                raise ConfigError(f"{type(self).__name__}.loss must give one number as a tensor: take its mean")
            optimiser.minimise(loss)
            if not (checks and is_checked(index, config.updates)):
                return {"loss": loss}
            self.eval()
            with torch.no_grad():
                best.offer(float(torch.stack([loss_of(batch) for batch in checks]).mean()))
            self.train()
            return {"loss": loss, "held_out_loss": best.latest}

        state: dict[str, Any] = {"optimiser": optimiser, "best": Attributes(best, "kept", "lowest", "latest")}
        trainer.train(Loop(name=name, steps=config.updates, step=step, networks=part, state=state))
        best.restore_if_overfitted()

    def header(self) -> dict[str, Any]:
        """What `restore` needs beside the tensors, as JSON."""
        return {}

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Make the modules that `fit` made. They are then filled with `tensors`, which is their `state_dict`."""
        for name in SCALES:
            setattr(self, name, Scaler.read(tensors, name))
        self.build()

    def show(self, frame: Tensor, alive: Tensor, generator: torch.Generator) -> Tensor:
        """`frame` [batch, frame_size] with the observations and masks that belong to its state, which a user chose."""
        if not self.spec.state_is_observations:
            raise ConfigError(
                f"{type(self).__name__} cannot tell the observations from a state: start at a step from Dataset.at"
            )
        return frame

    def given_next_frame(self, data: Dataset, rows: np.ndarray, generator: torch.Generator) -> "GivenOutcomes | None":
        """For the report: the outcomes of the steps `rows`, if it can condition them on the logged next frame."""
        return None

    def varied_starts(self, frames: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The starts of its episodes, given the logged `frames` [starts, frame_size] and `alive` [starts, agents]."""
        return frames, alive

    def prepared(self, state: ModelState) -> ModelState:
        """Called before each step of an imagined episode, for look-ups that an `accelerated` step cannot make."""
        return state

    def exogenous_states(self, data: Dataset) -> Tensor | None:
        """[steps, ...]: what `told_exogenous` needs, if the rest of a step depends on the next exogenous features."""
        return None

    def told_exogenous(self, state: ModelState, known: Tensor, where: Tensor) -> ModelState:
        """A state whose next step moves the exogenous features as `known` [batch, ...] says, `where` [batch]."""
        return state

    @property
    def refit_type(self) -> "type[Dynamics]":
        """The class that `compare` fits on parts of the same logs."""
        return type(self)

    @property
    def exogenous_columns(self) -> np.ndarray:
        """Those of a frame that `compare` takes from the logs."""
        return np.array(self.spec.exogenous, int)

    @property
    def uses_hints(self) -> bool:
        """Whether it takes the effects of actions from the randomised or exploratory ones."""
        return False

    @property
    def confounded(self) -> bool:
        """Whether randomised actions had other results in its logs than deliberate ones."""
        return False

    @property
    def summary(self) -> str:
        """A few words for the model's `repr`."""
        return type(self).__name__

    @property
    def description(self) -> str:
        """What kind of model it is, for the report."""
        return f"{type(self).__name__}, history {self.history}"

    @property
    def static_columns(self) -> np.ndarray:
        """[frame_size]: those that it holds still by design."""
        return np.zeros(self.frame_size, bool)

    @property
    def terminates(self) -> bool:
        """False promises that episodes end only at the time limit."""
        return self.agents_leave

    @property
    def ignores_next_frame(self) -> bool:
        """Whether rewards had to be learned without the next frame, because the logs lack it where it matters."""
        return False

    # What the library calls.

    @torch.no_grad()
    def predict(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        """`step` for the task's own `actions` [batch, agents, ...], brought within the task's spaces."""
        return self.predict_encoded(state, self.format.encode_actions(actions, state.alive), generator)

    def predict_encoded(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        found, acting = (self.step if self.accelerated else self._checked_step)(state, actions, generator), state.alive
        alive = (found.alive if self.agents_leave else found.alive | acting) & (acting | self.agents_join)
        truncated = acting & ~alive & (False if found.truncated is None else found.truncated)
        # Where the truncated are the last to go, the episode is cut short, and they would have gone on.
        alive = alive | (truncated & ~alive.any(1, keepdim=True))
        frame = self.format.within_spaces(found.frame.to(state.frame.dtype)) * self.format.shown(acting | alive)
        rewards = torch.where(acting, found.rewards.to(frame.dtype), 0)
        return found._replace(frame=frame, rewards=rewards, alive=alive, truncated=truncated)

    @torch.no_grad()
    def start(self, frame: Tensor, alive: Tensor, generator: torch.Generator | None = None) -> ModelState:
        """Episodes that begin at `frame` [batch, frame_size], with those who are `alive` [batch, agents].

        A model that is unsure of the hidden state draws one from the `generator`, here and in `logged_states`.
        """
        return ModelState.of(frame, alive, alive.new_zeros(len(alive)).long(), self.initial(frame))

    @torch.no_grad()
    def logged_states(self, data: Dataset, rows: np.ndarray, generator: torch.Generator | None = None) -> ModelState:
        """What it would have known before the steps `rows` [batch] of the logs, going back `history` frames."""
        device, now = self.format.observation_columns.device, data.step_frames[rows]
        ages = data.step_ages[rows]

        def moment(lag: np.ndarray) -> list[Tensor]:
            at = now - lag
            arrays = (
                self.format.logged(data, at),
                data.alive[at],
                ages - lag,
            )
            return [torch.from_numpy(array).to(device) for array in arrays]

        seen = np.minimum(ages, self.history - 1)
        frame, alive, steps = moment(seen)
        state = ModelState.of(frame, alive, steps, self.initial(frame))
        for lag in range(seen.max(initial=0), 0, -1):
            (frame, alive, steps), taken = moment(np.minimum(lag - 1, seen)), data.actions[rows - np.minimum(lag, seen)]
            with seeded(lag, device):
                encoded = self.format.encode_actions(torch.from_numpy(taken).to(device), state.alive)
                observed = ModelState.of(frame, alive, steps, self.observe(state, encoded, frame))
            state = state.replaced(torch.from_numpy(seen >= lag).to(device), observed)
        return state

    def _check_before_fitting(self, data: Dataset, rows: np.ndarray) -> None:
        name, device, own = type(self).__name__, self.format.limits.device, set(map(id, self.parameters()))
        for key, value in vars(self).items():
            if isinstance(value, Tensor) or any(id(weight) not in own for weight in weights_within(value)):
                raise ConfigError(
                    f"self.{key} of {name} would be neither trained nor saved: make it a module, parameter or buffer"
                )
        self.eval()
        with seeded(0, device):
            memory = self.initial(torch.zeros(2, self.frame_size, device=device).to(self.format.limits))
            if not isinstance(memory, Tensor) or memory.shape[:1] != (2,):
                raise ConfigError(f"{name}.initial must give one tensor whose first axis is the batch: join its parts")
            self.predict(self.logged_states(data, rows), torch.from_numpy(data.actions[rows]).to(device), None)
        self.train()

    def _checked_step(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        name, device, (rows, agents) = type(self).__name__, state.frame.device, state.alive.shape
        seed = 0 if generator is None else int(torch.randint(2**62, (), generator=generator, device=device))
        with seeded(seed, device):
            found = self.step(state, actions, generator)
        if not isinstance(found, Prediction):
            raise ConfigError(f"{name}.step must give a Prediction, not a {type(found).__name__}")
        shapes = (rows, self.frame_size), (rows, agents), (rows, agents), tuple(state.memory.shape), (rows,)
        members = found.member_rewards.shape[:1] if isinstance(found.member_rewards, Tensor) else ()
        optional = (rows, agents), (rows, self.frame_size), (*members, rows, agents), (rows,), (rows,)
        for field, part, shape in zip(found._fields, found, (*shapes, *optional), strict=True):
            if part is None and field in found._field_defaults:
                continue
            if not isinstance(part, Tensor) or part.shape != shape:
                gave = tuple(part.shape) if isinstance(part, Tensor) else repr(part)
                raise ConfigError(f"the {field} that {name}.step gives must be a tensor of shape {shape}, not {gave}")
            if not part.isfinite().all():
                raise ConfigError(f"the {field} that {name}.step gave holds NaN or an infinite value")
        return found._replace(alive=found.alive.bool(), disagreement=found.disagreement.clamp(min=0))

    def _fit_scales(self, data: Dataset, rows: np.ndarray) -> None:
        """An absent agent's zeros do not count."""
        now, dtype = data.step_frames[rows], self.spec.dtype
        moments, acting = np.concatenate([now, (now + 1)[data.logged_frames[now + 1]]]), data.alive[now]
        frames = self.format.logged(data, moments)
        shown = self.format.shown(torch.from_numpy(data.alive[moments])).numpy()
        actions = self.format.encode_actions(torch.from_numpy(data.actions[rows]), torch.from_numpy(acting)).numpy()
        self.frame_scale = Scaler.fit(frames, shown, dtype)
        self.action_scale = Scaler.fit(actions, acting[..., None], dtype)
        self.reward_scale = Scaler.fit(data.rewards[rows], acting, dtype)


class GivenOutcomes(NamedTuple):
    """What a model makes of logged steps when it is shown how they ended."""

    asked: np.ndarray
    """[rows]: those for which it can say."""
    rewards: np.ndarray
    """[draws, asked, agents]"""
    alive: np.ndarray
    """[asked, agents]"""
    terminated: np.ndarray
    """[asked, agents]"""
