"""A plain network over the last few steps. It shares no structure with the other kinds, and so makes other errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.layers import EnsembleLinear
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.base import Dynamics, Prediction
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
from marl_wm_envs.world_model.frames import ModelState

WIDTH, MOST_EPOCHS, MOST_ROWS, MOST_CELLS, RESIDUALS, LIMIT = 256, 40, 100_000, 8_000_000, 2048, 8.0
OF_REWARDS, OF_ENDINGS = 0.2, 0.3  # their weights in the loss, beside the frame's 1


@dataclass(frozen=True, kw_only=True)
class AutoregressiveConfig(DynamicsConfig):
    batch_size: int = 256
    history: int | None = 4
    learning_rate: float = 1e-2
    weight_decay: float = 0.3
    exogenous: tuple[int, ...] = ()
    """The columns of a frame that `compare` takes from the logs."""


class Autoregressive(Dynamics[AutoregressiveConfig]):
    """Its memory [batch, history - 1, columns] holds earlier frames, actions and rewards, the latest first.

    Its noise is a held-out step's whole error, so features that err together in the logs do so here too.
    """

    config_type = AutoregressiveConfig
    residuals: Tensor  # [RESIDUALS, frame_size + agents]
    ranges: Tensor  # [2, frame_size + agents]: of the next frame and the rewards. All are in standard scores.

    def build(self) -> None:
        agents, actions = self.spec.n_agents, self.spec.n_agents * self.action_width
        self.moment_size, outputs = self.frame_size + actions + agents, self.frame_size + agents
        inputs = self.history * self.moment_size
        hidden = [EnsembleLinear(1, inputs, WIDTH), nn.SiLU(), EnsembleLinear(1, WIDTH, WIDTH), nn.SiLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(WIDTH, outputs + agents))
        self.linear = nn.Linear(inputs, outputs + agents)
        self.register_buffer("residuals", torch.zeros(RESIDUALS, outputs))
        self.register_buffer("ranges", torch.zeros(2, outputs))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The frame's change and the rewards [batch, frame_size + agents], and the logits of going on."""
        outputs = self.linear(inputs) + self.network(inputs[None])[0]
        return outputs[:, : -self.spec.n_agents], outputs[:, -self.spec.n_agents :]

    def initial(self, frame: Tensor) -> Tensor:
        moment = nn.functional.pad(self.frame_scale(frame), (0, self.moment_size - self.frame_size))
        return moment[:, None].repeat(1, self.history - 1, 1)

    def step(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        (means, logits), now = self(self._inputs(state, actions)), self.frame_scale(state.frame)
        drawn = means + self.residuals[torch.randint(RESIDUALS, (len(means),))]
        drawn = (drawn + nn.functional.pad(now, (0, self.spec.n_agents))).clamp(*self.ranges)
        frame, paid = drawn.split([self.frame_size, self.spec.n_agents], 1)
        moment = torch.cat([now, self.action_scale(actions).flatten(1), paid * state.alive], 1)
        return Prediction(
            self.frame_scale.inverse(frame),
            self.reward_scale.inverse(paid),
            torch.rand_like(logits[:, :1]) < logits.sigmoid(),  # one draw for all, so that a team can end as one
            torch.cat([moment[:, None], state.memory[:, :-1]], 1),
            torch.zeros_like(means[:, 0]),
        )

    @torch.no_grad()
    def logged_states(self, data: Dataset, rows: np.ndarray, generator: torch.Generator | None = None) -> ModelState:
        now, ages, moments = data.step_frames[rows], data.step_ages[rows], []
        for lag in range(1, self.history):
            at, began = rows - np.minimum(lag, ages), torch.from_numpy(lag <= ages)[:, None]
            frame = self.frame_scale(torch.from_numpy(self.format.logged(data, data.step_frames[at])))
            actions = self.action_scale(self._actions(data, at)).flatten(1)
            moments.append(torch.cat([frame, actions * began, self._rewards(data, at) * began], 1))
        arrays = self.format.logged(data, now), data.alive[now], ages
        frame, alive, steps = map(torch.from_numpy, arrays)
        return ModelState.of(frame, alive, steps, torch.stack(moments, 1))

    def fit(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        rng, config = np.random.default_rng(0), self.config
        training = rng.permutation(training)[: min(MOST_ROWS, MOST_CELLS // self.frame_size)]
        self._fit_scales(data, training)
        self.build()
        inputs, targets, counted, goes_on = self._examples(data, training)
        updates = min(config.updates, MOST_EPOCHS * len(training) // config.batch_size + 1)
        optimiser = Optimiser(self, config.learning_rate, updates, config.weight_decay)

        def step(index: int) -> dict[str, Any]:
            rows = torch.randint(len(inputs), (config.batch_size,))
            means, logits = self(inputs[rows])
            squares = (means - targets[rows]).square() * counted[rows]
            loss = squares[:, : self.frame_size].mean() + OF_REWARDS * squares[:, self.frame_size :].mean()
            loss = loss + OF_ENDINGS * nn.functional.binary_cross_entropy_with_logits(logits, goes_on[rows])
            optimiser.minimise(loss)
            return {"loss": loss}

        trainer.train(Loop(name="dynamics", steps=updates, step=step, networks=self, state={"optimiser": optimiser}))
        now = nn.functional.pad(inputs[:, : self.frame_size], (0, self.spec.n_agents))
        self.ranges = torch.stack(tuple((now + targets * counted).aminmax(dim=0)))
        inputs, targets, counted, _ = self._examples(
            data, rng.choice(held_out if len(held_out) else training, RESIDUALS)
        )
        self.residuals = (targets - self(inputs)[0].detach()) * counted

    @property
    def exogenous_columns(self) -> np.ndarray:
        return np.array(self.config.exogenous, int)

    def _inputs(self, state: ModelState, actions: Tensor) -> Tensor:
        """[batch, inputs]: the frame, its earlier changes, the actions, earlier actions and rewards, and who acts."""
        frames = torch.cat([self.frame_scale(state.frame)[:, None], state.memory[..., : self.frame_size]], 1)
        parts = frames[:, 0], frames.diff(dim=1), self.action_scale(actions), state.memory[..., self.frame_size :]
        return torch.cat([part.flatten(1) for part in (*parts, state.alive)], 1).clamp(-LIMIT, LIMIT)

    def _examples(self, data: Dataset, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of the steps `rows`: inputs, targets, which of those count, and who goes on. Each is [rows, columns]."""
        state, later = self.logged_states(data, rows), data.step_frames[rows] + 1
        change = self.frame_scale(torch.from_numpy(self.format.logged(data, later))) - self.frame_scale(state.frame)
        goes_on = torch.from_numpy(data.alive[later])
        shown = self.format.shown(state.alive | goes_on) & torch.from_numpy(data.logged_frames[later, None])
        targets = torch.cat([change, self._rewards(data, rows)], 1)
        inputs = self._inputs(state, self._actions(data, rows))
        return inputs, targets, torch.cat([shown, state.alive], 1), goes_on.float()

    def _actions(self, data: Dataset, rows: np.ndarray) -> Tensor:
        return self.format.encode_actions(
            *map(torch.from_numpy, (data.actions[rows], data.alive[data.step_frames[rows]]))
        )

    def _rewards(self, data: Dataset, rows: np.ndarray) -> Tensor:
        """[rows, agents] in standard scores, which are zero for an absent agent."""
        return self.reward_scale(torch.from_numpy(data.rewards[rows])) * torch.from_numpy(
            data.alive[data.step_frames[rows]]
        )
