"""Standard scores of columns, and the way back."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.scaling import scale_of
from marl_wm_envs.nn.tables import Tables


class Scaler(Tables):
    """Gives float32 standard scores, whatever the columns' units and origins. A constant reads as zero."""

    mean: Tensor
    std: Tensor
    whole: Tensor  # only whole numbers were seen
    limit: Tensor

    @classmethod
    def fit(cls, values: np.ndarray, counted: np.ndarray | bool, dtype: type, limit: float = np.inf) -> Self:
        """From those `values` [rows, ...] that are `counted`, which broadcasts to them. Scores end at `limit`."""
        (mean, std, whole), counted = np.zeros((3, *values.shape[1:])), np.broadcast_to(counted, values.shape)
        for column in np.ndindex(mean.shape):
            if len(own := values[:, *column][counted[:, *column]]):
                mean[column], std[column], whole[column] = *scale_of(own)[:2], (own == own.round()).all()
        return cls(dtype, mean=mean, std=std, whole=whole > 0, limit=limit)

    def forward(self, values: Tensor) -> Tensor:
        scores = (values - self.mean) / torch.where(self.std > 0, self.std, torch.inf)
        return scores.clamp(-self.limit, self.limit).float()

    def inverse(self, scores: Tensor) -> Tensor:
        """In the columns' own units. One that held only whole numbers is rounded."""
        values = self.mean + self.std * scores
        return torch.where(self.whole, values.round(), values)
