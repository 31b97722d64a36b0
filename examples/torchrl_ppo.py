"""TorchRL's PPO, trained only in a shaped model and then tried in the real task. docs/trainers.md makes the model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import tyro
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper
from torchrl.modules import MLP, MaskedCategorical, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from marl_wm_envs import SolarShaping, WorldModelEnv, evaluate, make

GAMMA, ROUND = 0.95, 250
KEYS = {name: ("team", name) for name in ("action", "reward", "done", "terminated", "value", "advantage")}
SEEN, MASK, LOGITS = (("team", name) for name in ("observation", "action_mask", "logits"))


def network(inputs: int, outputs: int, key: tuple[str, str]) -> TensorDictModule:
    return TensorDictModule(MLP(inputs, outputs, num_cells=[64, 64]), [SEEN], [key])


def train(env: ParallelEnv, steps: int, seed: int) -> Callable[[dict, dict], dict]:
    torch.manual_seed(seed)
    team = {"team": env.possible_agents}
    # Without these two settings, TorchRL would end the episode at the first death.
    wrapped = PettingZooWrapper(env, group_map=team, use_mask=True, done_on_any=False, seed=seed)
    inputs, actions = wrapped.observation_spec[SEEN].shape[-1], wrapped.observation_spec[MASK].shape[-1]
    actor = ProbabilisticActor(
        network(inputs, actions, LOGITS),
        {"logits": LOGITS, "mask": MASK},
        [KEYS["action"]],
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    loss = ClipPPOLoss(actor, network(inputs, 1, KEYS["value"]), reduction="none")
    loss.set_keys(**KEYS, value_target=("team", "value_target"))
    loss.make_value_estimator(gamma=GAMMA, lmbda=0.8, average_gae=True)
    optimiser = torch.optim.Adam(loss.parameters(), 3e-3)
    for _ in range(max(1, steps // ROUND)):
        with torch.no_grad():
            batch = loss.value_estimator(wrapped.rollout(ROUND, actor, break_when_any_done=False))
        for _ in range(8):
            parts = loss(batch)
            total = parts["loss_objective"] + parts["loss_critic"] + parts["loss_entropy"]
            optimiser.zero_grad()
            total[batch["team", "mask"]].mean().backward()  # the dead have rows too
            optimiser.step()

    def policy(observations: dict, infos: dict) -> dict:
        masks = np.array([infos[agent]["action_mask"] for agent in observations], bool)
        chosen = actor(TensorDict({SEEN: np.array(list(observations.values())), MASK: masks}))[KEYS["action"]]
        return dict(zip(observations, chosen.tolist(), strict=True))

    return policy


def main(
    checkpoint: Path = Path("runs/grid/model.safetensors"), steps: int = 30_000, episodes: int = 200, seed: int = 0
) -> None:
    env = SolarShaping(WorldModelEnv.from_checkpoint(checkpoint), GAMMA)
    print(f"real return {evaluate(make(env.task_spec.name), train(env, steps, seed), episodes, seed=1).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
