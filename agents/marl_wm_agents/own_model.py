"""For a method that fits its own world model when it is given none."""

from typing import Any

from marl_wm_agents.agent import Agent
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.run import CHECKPOINTS, Run
from marl_wm_envs.world_model.model import WorldModel


def fit_model(
    agent: Agent[Any], data: Dataset, run: Run | PathLike | None, progress: bool, **options: Any
) -> WorldModel:
    """A later call to `learn`, as along a stream, fits in a folder of its own within the run's."""
    if run is not None and agent.updates_done:
        run = (run if isinstance(run, Run) else Run(run)).folder / CHECKPOINTS / f"{agent.run_stage}-model"
    return WorldModel.fit(data, seed=agent.seed, device=agent.device, progress=progress, run=run, **options)
