"""The baselines' table is scored by benchmarks/lockstep.py, so that must count as `evaluate` does."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from marl_wm_envs import evaluate, make
from marl_wm_envs.core.policy import BatchPolicy, episode_seeds

RETURNS_OF = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "lockstep.py")["returns_of"]


class Erratic(BatchPolicy):
    """It draws its actions from all that it has seen, so a memory given to the wrong episode changes the return."""

    def act_batch(self, observations, masks):
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations, masks, memory):
        memory = observations.astype(float).sum(-1) + (0 if memory is None else memory + 1)
        draws = np.sin(1000 * memory[..., None] * np.arange(1, 9))
        if any(self.spec.action_counts):
            return ((2 + draws[..., : masks.shape[-1]]) * masks).argmax(-1), memory
        return draws[..., : self.spec.action_shape[-1]].astype(np.float32), memory


@pytest.mark.parametrize(("task", "simulator"), [("lbf/5x5-2p-1f", "lbforaging"), ("mamujoco/ant-4x2", "mujoco")])
def test_episodes_of_unequal_length_return_what_they_do_one_at_a_time(task, simulator, monkeypatch):
    pytest.importorskip(simulator)
    monkeypatch.setitem(RETURNS_OF.__globals__, "SIDE_BY_SIDE", 4)
    policy = Erratic((env := make(task)).task_spec)
    alone = evaluate(env, policy, episodes=6, seed=0)
    assert len(set(alone.lengths)) > 1 and len(set(alone.returns)) > 1
    assert RETURNS_OF(task, policy, [seed for seed, _ in episode_seeds(0, 6)]) == pytest.approx(alone.returns)
