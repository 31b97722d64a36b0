"""From a table of logs to a verdict: would another thermostat do better? It writes its own table first."""

from pathlib import Path

import numpy as np
import pandas as pd
import tyro

from marl_wm_envs import Dataset, TaskSpec, WorldModel, WorldModelConfig, compare


def write_logs(path: Path, days: int) -> None:
    """Two rooms, whose heaters come on only below 18 °C. One action in five is a random trial."""
    rng, indoor, rows = np.random.default_rng(0), {"hall": 18.0, "office": 18.0}, []
    for time in pd.date_range("2025-01-06", periods=24 * days, freq="h"):
        outdoor = 6 - 4 * np.cos(time.hour * np.pi / 12) + rng.normal(0, 0.5)
        for room, degrees in indoor.items():
            heats = rng.random() < 0.5 if rng.random() < 0.2 else degrees < 18
            indoor[room] += 0.05 * (outdoor - degrees) + 1.5 * heats + rng.normal(0, 0.1)
            cost = abs(indoor[room] - 21) + 0.5 * heats
            rows.append([time, room, round(degrees, 1), round(outdoor, 1), "on" if heats else "off", round(-cost, 2)])
    pd.DataFrame(rows, columns=["time", "room", "indoor", "outdoor", "heater", "reward"]).to_csv(path, index=False)


def thermostat(spec: TaskSpec, below: float):
    def policy(observations, infos):
        return {room: "on" if row["indoor"] < below else "off" for room, row in spec.decode(observations).items()}

    return policy


def main(out: Path = Path("runs/verdict"), days: int = 100, updates: int = 4000, episodes: int = 500) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_logs(out / "logs.csv", days)

    data = Dataset.from_table(
        out / "logs.csv", agent="room", time="time", action="heater", reward="reward", exogenous="outdoor"
    )
    model = WorldModel.fit(data, WorldModelConfig(updates=updates), progress=True)
    policies = {f"heat below {below} °C": thermostat(data.spec, below) for below in (17, 19, 21)}
    result = compare(model, data, policies, episodes=episodes, progress=True)
    print(result)
    result.save(out)


if __name__ == "__main__":
    tyro.cli(main)
