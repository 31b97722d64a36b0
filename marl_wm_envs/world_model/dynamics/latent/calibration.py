"""The last check of a fitted latent model, by whole forecasts of held-out episodes."""

import numpy as np
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.forecasts import BAND, BAND_PATHS, Forecasts, band_stretches
from marl_wm_envs.world_model.dynamics.latent.system import System

CALIBRATION_CELLS, CALIBRATION_STARTS = 12_000, 128
SPREADS = (1.0, 0.8, 1.25, 0.6, 1.5, 1.75, 2.0, 0.4, 0.25)
TOLERATED = 0.02  # by which a band's coverage may miss before the noise is changed


def calibrate(
    model: Dynamics[WorldModelConfig], system: System, data: Dataset, held_out: np.ndarray, noise: bool = True
) -> None:
    """Drop a network that forecasts worse than its linear part, and scale the process `noise` until the bands hold."""
    rows, lengths = band_stretches(
        data, held_out, min(CALIBRATION_STARTS, CALIBRATION_CELLS // model.frame_size + 2), 0
    )
    if not len(rows):
        return

    def forecasts(buffer: Tensor, value: float, columns: np.ndarray) -> Forecasts:
        buffer.fill_(value)
        return Forecasts.of(model, data, rows, lengths, BAND_PATHS).of_features(columns)

    sensors = system.wiring.readings.column.cpu().numpy()
    for part in system.transitions:  # the exogenous one first, since the other follows it
        own = np.concatenate([sensors[block.sensors.cpu().numpy()] for block in part.parts])
        # Under a hidden cause, the model that forecasts the logs best is the one that mistakes it for the actions.
        if part.surprises and not part.gated and not (system.wiring.confounded and len(part.parts[0].inputs)):
            errors = {gain: forecasts(part.gain, gain, own).feature_error() for gain in (0.0, 1.0)}
            part.gain.fill_(min(errors, key=errors.__getitem__))
        if not noise:
            continue
        misses = {}
        for spread in SPREADS:
            shares = forecasts(part.spread, spread, own).coverage().values()
            misses[spread] = max((abs(share - BAND) for share in shares), default=0)
            if misses[spread] <= TOLERATED:
                break
        best = min(misses, key=misses.__getitem__)
        part.spread.fill_(best if misses[best] < misses[SPREADS[0]] - TOLERATED / 2 else SPREADS[0])
