"""What if the expert had taken over in the worst logged episode? Run `marl-wm demo` first."""

from pathlib import Path

import tyro

from marl_wm_envs import Dataset, WorldModel, scripted_policy


def main(run: Path = Path("runs/demo")) -> None:
    data, model = Dataset.load(run / "data.h5"), WorldModel.load(run / "model.safetensors")
    worst, expert = int(data.returns.argmin()), scripted_policy(data.spec.name)
    for step in range(0, data.lengths[worst], 4):
        futures = model.rollout(data.at(worst, step), expert, horizon=None, samples=64)
        doubt = futures.uncertainty[futures.taken].mean()
        print(f"from step {step}: return {futures.returns.mean():.2f}, uncertainty {doubt:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
