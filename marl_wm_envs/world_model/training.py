"""Fits one stage by maximum likelihood, and calibrates it on held-out steps."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.progress import counted
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.world_model.config import WorldModelConfig
from marl_wm_envs.world_model.forecast import Forecast
from marl_wm_envs.world_model.stage import Stage
from marl_wm_envs.world_model.targets import Examples

MOST_EPOCHS = 60
FEWEST_UPDATES = 300
MOST_HELD_OUT = 8192
CHUNK = 512
DRAWN_AHEAD = 50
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


def train(
    stage: Stage,
    examples: Examples,
    held_out: Examples,
    config: WorldModelConfig,
    *,
    share: float = 1.0,
    untold: float = 0.0,
    title: str | None = None,
) -> None:
    """Take `share` of the configured updates. In `untold` of the rows no column hears another, for the marginals."""
    data, held = Batch.of(examples, stage), Batch.of(held_out, stage)
    usable, device = data.valid.any(1), data.inputs.device
    held_rows = held.valid.any(1).nonzero()[:, 0]
    held_rows = held_rows[torch.randperm(len(held_rows), device=device)[:MOST_HELD_OUT]]
    checks = [held.take(rows) for rows in held_rows.split(CHUNK) if len(rows)]
    enough = max(FEWEST_UPDATES, MOST_EPOCHS * int(usable.sum()) // config.batch_size)
    updates = min(max(round(share * config.updates), min(config.updates, FEWEST_UPDATES)), enough)
    optimiser = Optimiser(stage, config.learning_rate, updates, config.weight_decay)

    # Rare events decide a task. Rows are drawn by their last surprise and weighted back, so chances stay unbiased.
    surprise, best, best_weights = usable.float(), np.inf, None
    for update in counted(updates, title or "", title is not None):
        if update % DRAWN_AHEAD == 0:
            chances = (surprise + 0.5 * surprise.mean() + 1e-6) * usable
            cumulative = chances.double().cumsum(0)
            picks = torch.rand(DRAWN_AHEAD, config.batch_size, device=device, dtype=torch.float64) * cumulative[-1]
            drawn = torch.searchsorted(cumulative, picks, right=True)
            weights = chances.sum() / usable.sum() / chances[drawn]
        rows = drawn[update % DRAWN_AHEAD]
        batch = data.take(rows)
        hears = torch.rand(len(rows), 1, device=device) >= untold
        loss, of_class = batch._replace(told=batch.told & hears).losses(stage)
        optimiser.minimise((loss * weights[update % DRAWN_AHEAD]).mean())
        surprise[rows] = torch.maximum(
            of_class.detach().nan_to_num().clamp(0, 9).sqrt(), 0.5 * surprise[rows] * (update > 0)
        )

        if checks and (updates - 1 - update) % max(1, updates // CHECKS) == 0:
            latest = _held_out_loss(stage, checks)
            if latest < best:
                best, best_weights = latest, deepcopy(stage.state_dict())
    if not all(parameter.isfinite().all() for parameter in stage.parameters()):
        raise ConfigError("fitting diverged: lower learning_rate")
    # Small logs overfit. A slight rise is noise, though, and the last weights have had their rate lowered.
    if best_weights is not None and latest > best + 0.05 + 0.1 * abs(best):
        stage.load_state_dict(best_weights)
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
