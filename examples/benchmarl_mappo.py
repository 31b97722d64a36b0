"""BenchMARL's MAPPO, trained only in a shaped model and then tried in the real task. Run `marl-wm demo` first."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import tyro
from benchmarl.algorithms import MappoConfig
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from tensordict import TensorDict
from torchrl.envs import EnvBase, ExplorationType, PettingZooWrapper, set_exploration_type

from marl_wm_envs import Dataset, SolarShaping, WorldModelEnv, evaluate, make

GAMMA, ROUND = 0.95, 1000


class ModelTask(PettingZooClass):
    """BenchMARL's own class for PettingZoo, around an environment that exists already."""

    def __init__(self, env: SolarShaping) -> None:
        super().__init__("model", {"max_cycles": env.task_spec.horizon})
        self.env = env

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int, device: str) -> Callable[[], EnvBase]:
        options = {"group_map": {"team": self.env.possible_agents}, "use_mask": True, "done_on_any": False}
        return lambda: PettingZooWrapper(deepcopy(self.env), return_state=True, seed=seed, device=device, **options)

    def supports_discrete_actions(self) -> bool:
        return True


def main(run: Path = Path("runs/demo"), steps: int = 40_000, episodes: int = 500, seed: int = 0) -> None:
    model = WorldModelEnv.from_checkpoint(run / "model.safetensors")
    env = SolarShaping(model, GAMMA, data=Dataset.load(run / "data.h5"), central_critic=True)

    config, algorithm, network = (
        ExperimentConfig.get_from_yaml(),
        MappoConfig.get_from_yaml(),
        MlpConfig.get_from_yaml(),
    )
    config.max_n_frames, config.gamma, config.lr, algorithm.entropy_coef, network.num_cells = (
        steps,
        GAMMA,
        1e-3,
        0.01,
        [128, 128],
    )
    config.on_policy_collected_frames_per_batch, config.on_policy_n_envs_per_worker = min(steps, ROUND), 1
    config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = 8, 250
    config.evaluation, config.create_json, config.loggers = False, False, []
    with tempfile.TemporaryDirectory() as config.save_folder:
        (experiment := Experiment(ModelTask(env), algorithm, network, seed, config)).run()

    @torch.no_grad()
    @set_exploration_type(ExplorationType.RANDOM)
    def policy(observations: dict, infos: dict) -> dict:
        masks = np.array([infos[agent]["action_mask"] for agent in observations], bool)
        team = TensorDict({"observation": np.array([*observations.values()]), "action_mask": masks}, len(masks))
        return dict(zip(observations, experiment.policy(TensorDict(team=team))["team", "action"].tolist(), strict=True))

    print(f"real return {evaluate(make(model.task_spec.name), policy, episodes, seed=1).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
