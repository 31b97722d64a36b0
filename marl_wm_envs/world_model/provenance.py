"""What a model remembers of its logs, so that its checkpoint is all that an environment needs."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.base import Dynamics, Prediction
from marl_wm_envs.world_model.frames import FrameFormat, ModelState
from marl_wm_envs.world_model.preconditions import Preconditions
from marl_wm_envs.world_model.support import Support
from marl_wm_envs.world_model.trips import Trips

MOST_STARTS = 10_000
TYPICAL_FRAMES = 256
MOST_CALIBRATION_STEPS = 10_000
CHUNK = 512
# In standard deviations of the logs. Members that agree this well on all held-out steps set no stricter standard.
LEAST_DISAGREEMENT = 0.01
# Errors made outside the logs compound, and outlast the step: the shares of `strayed` that stay and that a step adds.
KEPT, ADDED, MOST_KEPT = 0.9, 0.2, 10.0
# In standard deviations outside the logs: where a reward above their mean starts to fade, and where it is gone.
FADES, FADED = 0.5, 1.5


class Provenance(Tables):
    start_frames: Tensor  # [starts, frame columns]
    start_alive: Tensor  # [starts, agents]
    typical_frames: Tensor  # [frames, frame columns], which fix the view that is rendered
    usual_outcome_disagreement: Tensor  # what 99.9% of the held-out steps stay below
    usual_disagreement: Tensor  # what 99% of them stay below
    reward_std: Tensor
    mean_rewards: Tensor  # [agents]
    ending_rate: Tensor  # the share of the logged steps at which the task ended
    support: Support
    preconditions: Preconditions
    trips: Trips

    @classmethod
    def of(
        cls, dynamics: Dynamics, data: Dataset, trainer: Trainer, training: np.ndarray, held_out: np.ndarray
    ) -> Self:
        """`training` and `held_out` [rows] are the steps of the logs that the model was fitted and calibrated on."""
        rng, every, format = np.random.default_rng(0), np.union1d(training, held_out), FrameFormat(data.spec)
        frames = data.step_frames[every]
        first = np.intersect1d(data.first_frames, frames)
        first = np.sort(rng.permutation(first if len(first) else frames)[:MOST_STARTS])
        rows = rng.permutation(held_out if len(held_out) else training)[:MOST_CALIBRATION_STEPS]
        predictions = list(predict_logged(dynamics, data, rows))
        outcomes = [found.outcome_disagreement for found in predictions if found.outcome_disagreement is not None]
        usual = float(torch.cat(outcomes).quantile(0.999)) if outcomes else 0.0
        disagreement = torch.cat([_disagreement(found, usual) for found in predictions])
        typical = rng.permutation(frames)[:TYPICAL_FRAMES]
        starts, frames = (dynamics.format.logged(data, at) for at in (first, typical))
        logged = (torch.from_numpy(part).to(dynamics.format.limits.device) for part in (starts, data.alive[first]))
        start_frames, start_alive = (part.cpu() for part in dynamics.varied_starts(*logged))
        acting = data.alive[data.step_frames[training]]
        return cls(
            data.spec.dtype,
            start_frames=start_frames,
            typical_frames=frames,
            start_alive=start_alive,
            usual_outcome_disagreement=usual,
            usual_disagreement=max(float(disagreement.quantile(0.99)), LEAST_DISAGREEMENT),
            reward_std=data.team_rewards[training].std(),
            mean_rewards=(data.rewards[training] * acting).sum(0, float) / np.maximum(acting.sum(0), 1),
            ending_rate=data.team_ended[training].mean(),
            support=Support.fit(format, data, every),
            preconditions=Preconditions.fit(format, data, training, dynamics.config.updates, trainer),
            trips=Trips.fit(format, data, every),
        )

    def include(self, format: FrameFormat, earlier: "Provenance") -> None:
        """Add the starts and the reach of the `earlier` logs of an adapted model."""
        for name, most in (
            ("start_frames", MOST_STARTS),
            ("start_alive", MOST_STARTS),
            ("typical_frames", TYPICAL_FRAMES),
        ):
            both = torch.cat([getattr(earlier, name).cpu(), getattr(self, name)])
            setattr(self, name, both[np.sort(np.random.default_rng(0).permutation(len(both))[:most])])
        support, trips = deepcopy(earlier.support).cpu(), deepcopy(earlier.trips).cpu()
        self.trips = self.trips.joined(self.support, trips, support)
        self.support = self.support.joined(format, support)

    def uncertainty(self, prediction: Prediction, strayed: Tensor | float = 0.0) -> Tensor:
        """[batch], from 0 to 1, and the same on every task: at most 1% of the held-out steps lie above 0.5."""
        ratio = _disagreement(prediction, self.usual_outcome_disagreement) / self.usual_disagreement + strayed
        return (ratio / (ratio + 1)).float()

    def strayed(self, state: ModelState, excess: Tensor, prediction: Prediction) -> Tensor:
        """[batch]: `state.strayed` after a step that lies outside the `support` by `excess` [batch]."""
        excess = excess if prediction.excess is None else torch.maximum(excess, prediction.excess)
        return torch.maximum(excess, KEPT * state.strayed.clamp(max=MOST_KEPT) + ADDED * excess)

    def supported(self, rewards: Tensor, steps: Tensor, strayed: Tensor, unmet: Tensor | None) -> Tensor:
        """`rewards` [batch, agents] without the gain over the logs that nothing in them supports.

        Outlasting the logged episodes is a gain too, so their mean counts only as far as they last `steps` [batch].
        """
        lasting = (-self.ending_rate * steps).exp()[:, None]
        usual = torch.minimum(self.mean_rewards, self.mean_rewards * lasting)
        share = ((strayed - FADES) / (FADED - FADES)).clamp(0, 1)
        share = share if unmet is None else torch.maximum(share, unmet)
        return rewards - share[:, None] * (rewards - usual).relu()


def _disagreement(prediction: Prediction, usual_for_outcomes: Tensor | float) -> Tensor:
    """[batch]. An error in the state compounds. One in the reward does not, so it counts only where it is unusual."""
    if prediction.outcome_disagreement is None:
        return prediction.disagreement
    return prediction.disagreement + (prediction.outcome_disagreement - usual_for_outcomes).relu()


def predict_logged(dynamics: Dynamics, data: Dataset, rows: np.ndarray, seed: int = 0) -> Iterator[Prediction]:
    """Predictions for the steps `rows` of the logs, a chunk at a time."""
    generator = torch.Generator(dynamics.format.limits.device).manual_seed(seed)
    for chunk in np.split(rows, range(CHUNK, len(rows), CHUNK)):
        actions = torch.from_numpy(data.actions[chunk]).to(generator.device)
        yield dynamics.predict(dynamics.logged_states(data, chunk, generator), actions, generator)
