"""The main job on any built-in task: record, fit, train CQL with the model, and try it in the real task."""

import tyro

from marl_wm_agents import CQL
from marl_wm_envs import WorldModel, WorldModelConfig, WorldModelEnv, evaluate, make, record, scripted_policy


def main(task: str = "cn/3", noise: float = 0.55, episodes: int = 2000, updates: int = 4000) -> None:
    data = record(make(task), scripted_policy(task, noise), episodes, seed=0, progress=True)
    model = WorldModel.fit(data, WorldModelConfig(updates=updates), progress=True)
    agent = CQL().learn(data, updates, model=model, progress=True)

    imagined, real = (evaluate(env, agent, seed=1).mean for env in (WorldModelEnv(model), make(task)))
    print(f"logged return {data.returns.mean():.2f}, imagined {imagined:.2f}, real {real:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
