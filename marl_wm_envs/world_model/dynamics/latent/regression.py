"""Ridge regression that is judged on rows which it was not fitted on."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

RIDGES = (1e6, 1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7)  # for each row; the first leaves only the mean
MOST_FEATURES = 1024
SELECTION_RIDGE = 1e-4


def ridge(features: Tensor, targets: Tensor, held_features: Tensor, held_targets: Tensor) -> Tensor:
    """Weights [features + 1, targets], whose last row is the bias, with each target's best ridge on held-out rows."""
    kept, mean = most_related(features, targets, MOST_FEATURES), targets.double().mean(0)
    design = features[:, kept].double()
    design -= (centre := design.mean(0))
    variances, directions = torch.linalg.eigh(design.T @ design / len(design))
    moments = directions.T @ (design.T @ (targets - mean) / len(design))
    fits = torch.stack([directions @ (moments / (variances[:, None].clamp(min=0) + size)) for size in RIDGES])
    errors = torch.stack(
        [((held_features[:, kept] - centre) @ fit + mean - held_targets).square().sum(0) for fit in fits]
    )
    best = fits[errors.argmin(0), :, torch.arange(targets.shape[1])].T
    weights = best.new_zeros(features.shape[1] + 1, targets.shape[1])
    weights[kept], weights[-1] = best, mean - centre @ best
    return weights.float()


def most_related(features: Tensor, targets: Tensor, most: int) -> Tensor:
    """[at most `most`]: the `features` [rows, features] that correlate best with `targets` [rows, targets]."""
    if features.shape[1] <= most:
        return torch.arange(features.shape[1])
    moments = (features.T @ (targets - targets.mean(0))).square().sum(1)
    return (moments / features.var(0, correction=0).clamp(min=1e-12)).topk(most).indices.sort().values


class Selection:
    """Chooses named blocks of features by two-fold cross-validation. The blocks' products are computed once."""

    def __init__(self, base: Tensor, targets: Tensor, fold: Tensor) -> None:
        """`base` [rows, features] is always used. `fold` [rows] is true for about half of the episodes."""
        self.folds, self.targets = (fold, ~fold), targets - targets.mean(0)
        self.design = torch.cat([self.targets, torch.ones(len(base), 1), base - base.mean(0)], 1)
        self.halves = [self.design[rows] for rows in self.folds]
        self.grams = torch.stack([half.T @ half for half in self.halves]).double()
        self.names: list[Hashable] = [None] * self.design.shape[1]
        self.total = float(self.targets.square().sum())
        self.error = self._error(self.grams)

    @property
    def chosen(self) -> list:
        return [name for name in dict.fromkeys(self.names) if name is not None]

    def error_with(self, blocks: Sequence[Tensor]) -> float:
        """The summed squared error if `blocks`, each [rows, features], were added."""
        return self._error(self._extended(torch.cat(list(blocks), 1)))

    def gain_with(self, block: Tensor) -> float:
        """The largest share of any target's error that `block` [rows, features] would remove."""
        return float((1 - self._errors(self._extended(block)) / self._errors(self.grams).clamp(min=1e-12)).max())

    def add(self, name: Hashable, block: Tensor) -> None:
        self.grams, self.names = self._extended(block), self.names + [name] * block.shape[1]
        self._keep(torch.cat([self.design, block - block.mean(0)], 1))

    def remove(self, name: Hashable) -> None:
        kept = torch.tensor([other != name for other in self.names])
        self.grams, self.names = self.grams[:, kept][:, :, kept], [other for other in self.names if other != name]
        self._keep(self.design[:, kept])

    def prune(self, tolerated: float) -> None:
        """Remove, one by one, the blocks without which the error grows by less than that share."""
        while self.chosen:
            masks = {name: torch.tensor([other != name for other in self.names]) for name in self.chosen}
            errors = {name: self._error(self.grams[:, kept][:, :, kept]) for name, kept in masks.items()}
            if errors[spare := min(errors, key=errors.__getitem__)] > (1 + tolerated) * self.error:
                return
            self.remove(spare)

    def residuals(self) -> Tensor:
        """[rows, targets]"""
        outputs = self.targets.shape[1]
        return self.targets - self.design[:, outputs:] @ self._weights(self.grams.sum(0)).float()

    def _keep(self, design: Tensor) -> None:
        self.design, self.halves, self.error = design, [design[rows] for rows in self.folds], self._error(self.grams)

    def _extended(self, block: Tensor) -> Tensor:
        grams, block = [], block - block.mean(0)
        for gram, half, rows in zip(self.grams, self.halves, self.folds, strict=True):
            mixed, own = (half.T @ block[rows]).double(), (block[rows].T @ block[rows]).double()
            grams.append(torch.cat([torch.cat([gram, mixed], 1), torch.cat([mixed.T, own], 1)]))
        return torch.stack(grams)

    def _weights(self, grams: Tensor) -> Tensor:
        outputs = self.targets.shape[1]
        penalty = SELECTION_RIDGE * len(self.targets) * torch.eye(grams.shape[-1] - outputs)
        return torch.linalg.solve(grams[..., outputs:, outputs:] + penalty, grams[..., outputs:, :outputs])

    def _error(self, grams: Tensor) -> float:
        return float(self._errors(grams).sum())

    def _errors(self, grams: Tensor) -> Tensor:
        signed = torch.cat([-torch.eye(self.targets.shape[1]).expand(2, -1, -1), self._weights(grams)], 1)
        return (signed * (grams.flip(0) @ signed)).sum((0, 1))
