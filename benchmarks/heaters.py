"""Forecasts two real heaters (APMonitor/arduino, Apache-2.0) ten steps ahead, beside linear fits with lags."""

import os
from pathlib import Path

import numpy as np
import torch
import tyro
from gymnasium import spaces

from marl_wm_envs import Dataset, WorldModel
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.world_model.dynamics.forecasts import replay, stretches
from rows import Row, markdown

EPISODE, AHEAD, LAGS, PATHS = 50, 10, (1, 3, 5, 10), 200


def linear_forecast(
    temperatures: np.ndarray, power: np.ndarray, fitted: np.ndarray, rows: np.ndarray, lags: int
) -> np.ndarray:
    """[rows, heaters]: AHEAD steps of an autoregression that is fitted on the steps `fitted`."""

    def design(recent: list[np.ndarray], now: np.ndarray) -> np.ndarray:
        return np.hstack([*recent, *(power[now - lag] for lag in range(lags)), np.ones((len(now), 1))])

    fitted = fitted[np.isin(fitted - lags + 1, fitted) & (fitted + 1 < len(temperatures))]
    past = [temperatures[fitted - lag] for lag in range(lags)]
    weights = np.linalg.lstsq(design(past, fitted), temperatures[fitted + 1], rcond=None)[0]
    recent = [temperatures[rows - lag] for lag in range(lags)]
    for step in range(AHEAD):
        recent = [design(recent, rows + step) @ weights, *recent[:-1]]
    return recent[0]


def errors(path: Path, seed: int) -> list[float]:
    """The model's and then each linear fit's, in standard deviations, from held-out steps with a past of max(LAGS)."""
    power, temperatures, _ = np.split(np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:], 3, 1)
    seen = {heater: [f"Temperature {heater} (degC)", f"Set Point {heater} (degC)"] for heater in "12"}
    data = Dataset.from_table(
        path,
        time="Time (sec)",
        action={heater: f"Heater {heater} (%)" for heater in seen},
        observations=seen,
        reward=lambda rows: {heater: -abs(rows[now] - rows[goal]).shift(-1) for heater, (now, goal) in seen.items()},
        horizon=EPISODE,
        action_space=spaces.Box(0, 100, (1,)),
    )
    model = WorldModel.fit(data, seed=seed, device="cpu")
    fitted, held = (
        np.flatnonzero(side[data.step_episodes]) for side in split_episodes(data, model.config.held_out, seed)
    )
    rows, lengths = stretches(data, held, len(held), AHEAD, seed)
    rows = rows[(lengths == AHEAD) & (data.step_ages[rows] >= max(LAGS))]
    paths = replay(model.dynamics, data, rows, np.full(len(rows), AHEAD), PATHS, torch.Generator().manual_seed(seed))
    forecasts = [
        paths.frames.mean(0)[:, -1, [0, 2]],
        *(linear_forecast(temperatures, power, fitted, rows, n) for n in LAGS),
    ]
    print(seed, model.dynamics.description, flush=True)
    return [float(np.sqrt(np.square((f - temperatures[rows + AHEAD]) / temperatures.std(0)).mean())) for f in forecasts]


def main(seeds: tuple[int, ...] = (3, 4, 5)) -> None:
    """Needs tables/heaters.txt in the folder that MARL_WM_TEST_DATA names. Each seed holds out another stretch."""
    torch.set_num_threads(1)
    path = Path(os.environ["MARL_WM_TEST_DATA"], "tables", "heaters.txt")
    names = ["The default model", *(f"A linear fit with {lags} lag{'s' * (lags > 1)}" for lags in LAGS)]
    found = np.transpose([errors(path, seed) for seed in seeds]).tolist()
    print(markdown(map(Row, names, found), map(str, seeds)))


if __name__ == "__main__":
    tyro.cli(main)
