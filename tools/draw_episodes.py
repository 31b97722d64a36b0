"""Draws the README's picture from a demo's folder: its agent's episode in the real task, and in the model."""

from pathlib import Path

import tyro
from matplotlib.figure import Figure

from marl_wm_agents import load_agent
from marl_wm_envs import WorldModelEnv, make
from marl_wm_envs.core.rendering import Renderer


def main(run: Path = Path("runs/demo"), seed: int = 0, out: Path = Path("docs/episodes.png")) -> None:
    """Both start in the real task's first state for `seed`, and then go their own ways."""
    agent, imagined = load_agent(run / "agent.safetensors"), WorldModelEnv.from_checkpoint(run / "model.safetensors")
    real = make(agent.spec.name)
    real.reset(seed=seed)
    episodes, start = {}, {"start": real.state()}
    for name, env in (("Real", real), ("Imagined", imagined)):
        observations, infos = env.reset(seed=seed, options=start)
        agent.reset(seed)
        episodes[name] = [(env.state(), 0.0)]
        while env.agents:
            observations, rewards, _, _, infos = env.step(agent(observations, infos))
            episodes[name].append((env.state(), rewards["agent_0"]))

    renderer: Renderer = real._renderer  # one view for both rows
    steps = max(map(len, episodes.values()))
    figure = Figure((1.3 * steps, 3.1), layout="constrained")
    for row, (name, moments) in enumerate(episodes.items()):
        for step, (state, reward) in enumerate(moments):
            axis = figure.add_subplot(
                2, steps, row * steps + step + 1, xticks=[], yticks=[], ylabel="" if step else name
            )
            axis.imshow(renderer.draw(state))
            axis.set_title(f"step {step}" + (f": reward {reward:g}" if reward else ""), fontsize=8)
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
