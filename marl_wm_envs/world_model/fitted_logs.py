"""What a model remembers of the steps that it was fitted on, so that a report can leave them out."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset


class FittedLogs(NamedTuple):
    episodes: np.ndarray  # [episodes], their fingerprints

    @classmethod
    def of(cls, training: Dataset, held_out: Dataset) -> Self:
        return cls(training.fingerprints())

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(tensors["provenance.fitted_on"].numpy())

    def tensors(self) -> dict[str, Tensor]:
        """For the model's checkpoint. Every name starts with "provenance."."""
        return {"provenance.fitted_on": torch.from_numpy(self.episodes)}
