"""Fits one stage by maximum likelihood, and calibrates it on held-out steps."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.loop import LOG_EVERY, Loop
from marl_wm_envs.training.state import Attributes
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.config import WorldModelConfig
from marl_wm_envs.world_model.forecast import Forecast
from marl_wm_envs.world_model.stage import Stage
from marl_wm_envs.world_model.targets import Examples

MOST_EPOCHS = 60
FEWEST_UPDATES = 300
MOST_HELD_OUT = 8192
CHUNK = 512
DRAWN_AHEAD = LOG_EVERY // 2  # so that no checkpoint falls between a draw and its use
CHECKS = 8
# Whether a thing happens matters more than the last digit of how far it moves.
MOVE_WEIGHT = 0.3
TEMPERATURES = (1.0, 0.4, 0.55, 0.7, 0.85, 1.2, 1.5, 2.0, 3.0)
WIDENINGS = (1.0, 0.7, 0.85, 1.2, 1.5, 2.0, 3.0)


class Batch(NamedTuple):
    """Examples on the device, cut down to a stage's targets. All are [rows, columns]."""

    inputs: Tensor
    values: Tensor
    valid: Tensor
    told: Tensor

    @classmethod
    def of(cls, examples: Examples, stage: Stage) -> "Batch":
        wanted = stage.targets.column.cpu().numpy()
        parts = [examples.inputs, *(part[:, wanted] for part in examples[1:])]
        return cls(*(torch.from_numpy(part).to(stage.targets.column.device) for part in parts))

    def take(self, rows: Tensor) -> "Batch":
        return Batch(*(part[rows] for part in self))

    def forecast(self, stage: Stage) -> Forecast:
        return stage.head(*stage(self.inputs.T.contiguous()), self.values.T.contiguous(), self.told.T)

    def losses(self, stage: Stage) -> tuple[Tensor, Tensor]:
        """Each row's loss [rows], and the part of it that is due to classes."""
        of_class, of_move = (
            (loss.mean(0) * self.valid.T).sum(0) for loss in self.forecast(stage).losses(self.values.T)
        )
        return of_class + MOVE_WEIGHT * of_move, of_class


class Fitting:
    """The updates of one stage. In `untold` of the rows no column hears another, for the marginals."""

    def __init__(self, stage: Stage, data: Batch, config: WorldModelConfig, updates: int, untold: float) -> None:
        self.stage, self.data, self.batch_size, self.untold = stage, data, config.batch_size, untold
        self.optimiser = Optimiser(stage, config.learning_rate, updates, config.weight_decay)
        self.usable = data.valid.any(1)
        self.surprise = self.usable.float()
        self.memory = self.surprise.new_zeros(())  # the share of its surprise that a row keeps when it is drawn

    def draw(self) -> tuple[Tensor, Tensor]:
        """Rows and their weights for some updates, both [updates, batch].

        Rare events decide a task. Rows are drawn by their last surprise and weighted back, so chances stay unbiased.
        """
        chances = (self.surprise + 0.5 * self.surprise.mean() + 1e-6) * self.usable
        cumulative = chances.double().cumsum(0)
        picks = torch.rand(DRAWN_AHEAD, self.batch_size, device=chances.device, dtype=torch.float64) * cumulative[-1]
        drawn = torch.searchsorted(cumulative, picks, right=True)
        return drawn, chances.sum() / self.usable.sum() / chances[drawn]

    def update(self, rows: Tensor, weights: Tensor) -> dict[str, Tensor]:
        batch = self.data.take(rows)
        hears = torch.rand(len(rows), 1, device=rows.device) >= self.untold
        losses, of_class = batch._replace(told=batch.told & hears).losses(self.stage)
        self.optimiser.minimise(loss := (losses * weights).mean())
        latest = of_class.detach().float().nan_to_num().clamp(0, 9).sqrt()
        self.surprise[rows] = torch.maximum(latest, self.memory * self.surprise[rows])
        self.memory.fill_(0.5)
        return {"loss": loss.detach()}


class Best:
    """The weights with the lowest held-out loss so far."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.kept = stage, deepcopy(stage)
        self.lowest: float | None = None
        self.latest: float | None = None

    def offer(self, loss: float) -> None:
        self.latest = loss
        if self.lowest is None or loss < self.lowest:
            self.lowest = loss
            self.kept.load_state_dict(self.stage.state_dict())

    def settle(self) -> None:
        """Small logs overfit. A slight rise is noise, though, and the last weights have had their rate lowered."""
        if self.lowest is not None and (self.latest or 0) > self.lowest + 0.05 + 0.1 * abs(self.lowest):
            self.stage.load_state_dict(self.kept.state_dict())


@dataclass(frozen=True)
class StageTrainer:
    """What the stages of one fit share."""

    config: WorldModelConfig
    trainer: Trainer

    @property
    def device(self) -> torch.device:
        return self.trainer.device

    def train(
        self, name: str, stage: Stage, examples: Examples, held_out: Examples, share: float = 1.0, untold: float = 0.0
    ) -> None:
        """Take `share` of the configured updates."""
        config, device = self.config, self.device
        data, held = Batch.of(examples, stage.to(device)), Batch.of(held_out, stage)
        held_rows = held.valid.any(1).nonzero()[:, 0]
        held_rows = held_rows[torch.randperm(len(held_rows), device=device)[:MOST_HELD_OUT]]
        enough = max(FEWEST_UPDATES, MOST_EPOCHS * int(data.valid.any(1).sum()) // config.batch_size)
        updates = min(max(round(share * config.updates), min(config.updates, FEWEST_UPDATES)), enough)
        checks = [held.take(rows) for rows in held_rows.split(CHUNK) if len(rows)]

        fitting, best = Fitting(stage, data, config, updates, untold), Best(stage)
        update, drawn = self.trainer.capture(fitting.update), list[tuple[Tensor, Tensor]]()

        def step(index: int) -> dict[str, Any]:
            if index % DRAWN_AHEAD == 0:
                drawn[:] = zip(*fitting.draw(), strict=True)
            metrics: dict[str, Any] = update(*drawn[index % DRAWN_AHEAD])
            if checks and (updates - 1 - index) % max(1, updates // CHECKS) == 0:
                metrics["held_out_loss"] = _held_out_loss(stage, checks)
                best.offer(metrics["held_out_loss"])
            return metrics

        state = {
            "fitting": Attributes(fitting, "optimiser", "surprise", "memory"),
            "best": Attributes(best, "kept", "lowest", "latest"),
        }
        self.trainer.train(Loop(name=name, steps=updates, step=step, networks=stage, state=state))
        best.settle()
        if checks:
            _calibrate(stage, checks)


@torch.no_grad()
def _held_out_loss(stage: Stage, checks: list[Batch]) -> float:
    return float(
        torch.cat([batch.losses(stage)[0] for batch in checks]).clamp(max=10 * checks[0].values.shape[1]).mean()
    )


@torch.no_grad()
def _calibrate(stage: Stage, checks: list[Batch]) -> None:
    """Give each feature the temperature and the widening under which the held-out steps are likeliest."""
    targets = stage.targets
    costs = {
        name: targets.slack.new_zeros(len(grid), len(targets.feature))
        for name, grid in (("temperature", TEMPERATURES), ("widening", WIDENINGS))
    }
    for batch in checks:
        forecast, values, valid = batch.forecast(stage), batch.values.T, batch.valid.T
        pooled = forecast.logits.mean(0, keepdim=True)
        for row, temperature in enumerate(TEMPERATURES):
            of_class = Forecast(forecast.choices, pooled / temperature, None).losses(values)[0][0]
            costs["temperature"][row] += (of_class.clamp(max=12) * valid).sum(1)
        for row, widening in enumerate(WIDENINGS):
            widened = forecast._replace(
                choices=forecast.choices._replace(widening=widening * forecast.choices.widening)
            )
            costs["widening"][row] += (widened.losses(values)[1].mean(0).clamp(max=12) * valid).sum(1)
    for name, grid in (("temperature", TEMPERATURES), ("widening", WIDENINGS)):
        by_feature = torch.zeros_like(costs[name]).index_add_(1, targets.feature, costs[name])
        getattr(targets, name).copy_(by_feature.new_tensor(grid)[by_feature.argmin(0)[targets.feature]])
