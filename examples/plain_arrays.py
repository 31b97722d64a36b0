"""From a plant's logs to a better controller, with no simulator.

Two pumps fill one leaking tank, whose level should stay at 5. The logs are one long shift with no endings.
"""

import numpy as np
import tyro

from marl_wm_agents import CQL
from marl_wm_envs import Dataset, WorldModel, WorldModelConfig, report


def shift_log(steps: int) -> dict[str, np.ndarray]:
    """Stands in for your own files. Each pump was switched on or off at random."""
    rng = np.random.default_rng(0)
    pumping = rng.integers(2, size=(steps, 2))
    levels = np.full(steps + 1, 5.0)
    for step in range(steps):
        levels[step + 1] = 0.8 * levels[step] + 0.8 * pumping[step].sum() + rng.normal(0, 0.05)
    return {
        "observations": np.repeat(levels[:-1, None, None], 2, axis=1),  # [steps, agents, features]
        "actions": pumping,  # [steps, agents]
        "rewards": -abs(levels[1:] - 5),  # [steps]
    }


def main(steps: int = 20_000, updates: int = 1000) -> None:
    data = Dataset.from_arrays(**shift_log(steps), horizon=50)
    model = WorldModel.fit(data, WorldModelConfig(updates=updates), progress=True)
    agent = CQL().learn(data, updates, model=model, progress=True)
    trust = report(model, data, agent)
    print(trust)
    print(f"logged return {data.returns.mean():.1f}, imagined {trust.measures['policy']['imagined_return']:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
