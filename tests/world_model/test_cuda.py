"""Runs only where there is a GPU."""

import numpy as np
import pytest
import torch

from fitted import ENVS, logs, tiny
from marl_wm_agents import CQL, CQLConfig, load_agent
from marl_wm_envs import VectorWorldModelEnv, WorldModel, WorldModelEnv, evaluate, report
from toys import walk_right

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_model_fitted_on_the_gpu_plays_on_the_cpu(tmp_path):
    model = WorldModel.fit(logs("corridor"), tiny(), device="cuda")
    model.save(tmp_path / "model.safetensors")
    assert report(model, logs("corridor"), walk_right).measures["policy"]["imagined_return"] == 1
    assert evaluate(WorldModelEnv.from_checkpoint(tmp_path / "model.safetensors"), walk_right, 5).mean == 1


@pytest.mark.parametrize("name", ENVS)
def test_everything_runs_on_the_gpu(name, tmp_path):
    data = logs(name, 30)
    model = WorldModel.fit(data, tiny(updates=3), device="cuda")
    agent = CQL(CQLConfig(updates=3, rollout_episodes=8), device="cuda").learn(data, model=model)
    envs = VectorWorldModelEnv(model, 4, tensors=True)
    observations, info = envs.reset(seed=0)
    arrays = observations.cpu().numpy(), info["action_mask"].cpu().numpy() != 0
    assert all(part.is_cuda for part in envs.step(agent.act_batch(*arrays))[:4])

    agent.save(tmp_path / "agent.safetensors")
    on_cpu = load_agent(tmp_path / "agent.safetensors", "cpu")
    np.testing.assert_allclose(*(a.policy(greedy=True).act_batch(*arrays) for a in (agent, on_cpu)), atol=1e-3)
