"""Fits one predictor by maximum likelihood, and calibrates it on held-out steps."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.best import BestWeights, is_checked
from marl_wm_envs.training.loop import LOG_EVERY, Loop
from marl_wm_envs.training.state import Attributes
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.ensemble.distribution import ColumnDistribution
from marl_wm_envs.world_model.dynamics.ensemble.predictor import Predictor
from marl_wm_envs.world_model.dynamics.ensemble.targets import Examples

MOST_EPOCHS = 60
FEWEST_UPDATES = 300
MOST_HELD_OUT = 8192
CHUNK = 512
DRAWN_AHEAD = LOG_EVERY // 2  # so that no checkpoint falls between a draw and its use
# Whether a thing happens matters more than the last digit of how far it moves.
MOVE_WEIGHT = 0.3
RARE_DRAWS = 0.2  # of rows that are known to be rare, for each other draw
TEMPERATURES = (1.0, 0.4, 0.55, 0.7, 0.85, 1.2, 1.5, 2.0, 3.0)
WIDENINGS = (1.0, 0.7, 0.85, 1.2, 1.5, 2.0, 3.0)


class ExampleBatch(NamedTuple):
    """Examples on the device, cut down to a predictor's targets. All are [rows, columns]."""

    inputs: Tensor
    values: Tensor
    valid: Tensor
    given: Tensor

    @classmethod
    def of(cls, examples: Examples, predictor: Predictor) -> "ExampleBatch":
        wanted = predictor.targets.column.cpu().numpy()
        parts = [examples.inputs, *(part[:, wanted] for part in examples[1:])]
        return cls(*(torch.from_numpy(part).to(predictor.targets.column.device) for part in parts))

    def take(self, rows: Tensor) -> "ExampleBatch":
        return ExampleBatch(*(part[rows] for part in self))

    def predicted(self, predictor: Predictor, turn: Tensor | None) -> "Predicted":
        """All columns, or for a wide head those that `turn` picks from its blocks."""
        head, values = predictor.head, self.values.T.contiguous()
        tokens, support = predictor(self.inputs.T.contiguous())
        if head.blocks is None or turn is None:
            return Predicted(head(tokens, support, values, self.given.T), slice(None), values, self.valid.T)
        picked = head.blocks.picked(turn)
        weights = self.valid.T[picked] * head.blocks.sizes[:, None]
        return Predicted(head.of_turn(tokens, support, values, self.given.T, turn), picked, values[picked], weights)


class Predicted(NamedTuple):
    """Some columns of a batch."""

    distribution: ColumnDistribution
    columns: Tensor | slice
    values: Tensor  # [columns, rows]
    weights: Tensor  # [columns, rows]: how many columns each stands for, and zero where it is not valid

    def losses(self) -> tuple[Tensor, Tensor]:
        """Each row's loss [rows], and the part of it that is due to classes."""
        of_class, of_move = ((loss.mean(0) * self.weights).sum(0) for loss in self.distribution.losses(self.values))
        return of_class + MOVE_WEIGHT * of_move, of_class


Checks = list[tuple[ExampleBatch, Tensor | None]]
"""Held-out batches, each with its turn."""


class PredictorUpdates:
    """The updates of one predictor. In a share of the rows no column is conditioned on another, for the marginals."""

    def __init__(
        self,
        predictor: Predictor,
        data: ExampleBatch,
        config: WorldModelConfig,
        updates: int,
        marginal_share: float,
        rare: np.ndarray | None = None,
    ) -> None:
        self.predictor, self.data, self.batch_size, self.marginal_share = (
            predictor,
            data,
            config.batch_size,
            marginal_share,
        )
        self.optimiser = Optimiser(predictor, config.learning_rate, updates, config.weight_decay)
        self.usable = data.valid.any(1)
        self.rare = None if rare is None else torch.from_numpy(rare).to(self.usable.device) & self.usable
        self.surprise = self.usable.float()
        self.memory = self.surprise.new_zeros(())  # the share of its surprise that a row keeps when it is drawn

    def draw(self) -> tuple[Tensor, Tensor]:
        """Rows and their weights for some updates, both [updates, batch].

        Rare events decide a task. Rows are drawn by their last surprise and weighted back, so chances stay unbiased.
        """
        chances = (self.surprise + 0.5 * self.surprise.mean() + 1e-6) * self.usable
        if self.rare is not None:
            chances = chances + self.rare * (RARE_DRAWS * chances.sum() / self.rare.sum())
        cumulative = chances.double().cumsum(0)
        picks = torch.rand(DRAWN_AHEAD, self.batch_size, device=chances.device, dtype=torch.float64) * cumulative[-1]
        drawn = torch.searchsorted(cumulative, picks, right=True)
        return drawn, chances.sum() / self.usable.sum() / chances[drawn]

    def update(self, rows: Tensor, weights: Tensor) -> dict[str, Tensor]:
        batch = self.data.take(rows)
        conditioned = torch.rand(len(rows), 1, device=rows.device) >= self.marginal_share
        blocks = self.predictor.head.blocks
        turn = None if blocks is None else torch.randint(2**30, blocks.sizes.shape, device=rows.device)
        losses, of_class = batch._replace(given=batch.given & conditioned).predicted(self.predictor, turn).losses()
        self.optimiser.minimise(loss := (losses * weights).mean())
        latest = of_class.detach().float().nan_to_num().clamp(0, 9).sqrt()
        self.surprise[rows] = torch.maximum(latest, self.memory * self.surprise[rows])
        self.memory.fill_(0.5)
        return {"loss": loss.detach()}


@dataclass(frozen=True)
class PredictorTrainer:
    """What the predictors of one fit share."""

    config: WorldModelConfig
    trainer: Trainer

    @property
    def device(self) -> torch.device:
        return self.trainer.device

    def train(
        self,
        name: str,
        predictor: Predictor,
        examples: Examples,
        held_out: Examples,
        share: float = 1.0,
        marginal_share: float = 0.0,
        rare: np.ndarray | None = None,
    ) -> None:
        """Take `share` of the configured updates. Rows that are `rare` [rows] are in every batch."""
        config, device = self.config, self.device
        data, held = ExampleBatch.of(examples, predictor.to(device)), ExampleBatch.of(held_out, predictor)
        held_rows = held.valid.any(1).nonzero()[:, 0]
        held_rows = held_rows[torch.randperm(len(held_rows), device=device)[:MOST_HELD_OUT]]
        enough = max(FEWEST_UPDATES, MOST_EPOCHS * int(data.valid.any(1).sum()) // config.batch_size)
        updates = min(max(round(share * config.updates), min(config.updates, FEWEST_UPDATES)), enough)
        checks = _checks(predictor, held, held_rows)

        fitting, best = PredictorUpdates(predictor, data, config, updates, marginal_share, rare), BestWeights(predictor)
        update, drawn = self.trainer.capture(fitting.update), list[tuple[Tensor, Tensor]]()

        def step(index: int) -> dict[str, Any]:
            if index % DRAWN_AHEAD == 0:
                drawn[:] = zip(*fitting.draw(), strict=True)
            metrics: dict[str, Any] = update(*drawn[index % DRAWN_AHEAD])
            if checks and is_checked(index, updates):
                metrics["held_out_loss"] = _held_out_loss(predictor, checks)
                best.offer(metrics["held_out_loss"])
            return metrics

        state = {
            "fitting": Attributes(fitting, "optimiser", "surprise", "memory"),
            "best": Attributes(best, "kept", "lowest", "latest"),
        }
        self.trainer.train(Loop(name=name, steps=updates, step=step, networks=predictor, state=state))
        best.restore_if_overfitted()
        if checks:
            _calibrate(predictor, checks)


def _checks(predictor: Predictor, held: ExampleBatch, rows: Tensor) -> Checks:
    """A wide head gets a batch for every turn, so that each of its columns is checked."""
    if not len(rows):
        return []
    if (blocks := predictor.head.blocks) is None:
        return [(held.take(chunk), None) for chunk in rows.split(CHUNK)]
    batches = [held.take(chunk) for chunk in rows.tensor_split(-(-len(rows) // CHUNK))]
    turns = torch.arange(max(blocks.longest, len(batches)), device=rows.device)
    return list(zip(cycle(batches), turns.split(1)))


@torch.no_grad()
def _held_out_loss(predictor: Predictor, checks: Checks) -> float:
    losses = torch.cat([batch.predicted(predictor, turn).losses()[0] for batch, turn in checks])
    return float(losses.clamp(max=10 * len(predictor.targets.column)).mean())


@torch.no_grad()
def _calibrate(predictor: Predictor, checks: Checks) -> None:
    """Give each feature the temperature and the widening under which the held-out steps are likeliest."""
    targets = predictor.targets
    costs = {
        name: targets.slack.new_zeros(len(grid), len(targets.feature))
        for name, grid in (("temperature", TEMPERATURES), ("widening", WIDENINGS))
    }
    for batch, turn in checks:
        distribution, columns, values, weights = batch.predicted(predictor, turn)
        pooled = distribution.logits.mean(0, keepdim=True)
        for row, temperature in enumerate(TEMPERATURES):
            of_class = ColumnDistribution(distribution.support, pooled / temperature, None).losses(values)[0][0]
            costs["temperature"][row, columns] += (of_class.clamp(max=12) * weights).sum(1)
        for row, widening in enumerate(WIDENINGS):
            widened = distribution._replace(
                support=distribution.support._replace(widening=widening * distribution.support.widening)
            )
            costs["widening"][row, columns] += (widened.losses(values)[1].mean(0).clamp(max=12) * weights).sum(1)
    for name, grid in (("temperature", TEMPERATURES), ("widening", WIDENINGS)):
        by_feature = torch.zeros_like(costs[name]).index_add_(1, targets.feature, costs[name])
        getattr(targets, name).copy_(by_feature.new_tensor(grid)[by_feature.argmin(0)[targets.feature]])
