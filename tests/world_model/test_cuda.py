"""Runs only where there is a GPU."""

import numpy as np
import pytest
import torch

from fitted import ENVS, logs, tiny
from marl_wm_agents import (
    COMAD,
    CQL,
    MAPPO,
    SOLAR,
    COMADConfig,
    CQLConfig,
    MAPPOConfig,
    SOLARConfig,
    load_agent,
    run_stream,
)
from marl_wm_envs import PlateauGate, Run, VectorWorldModelEnv, WorldModel, WorldModelEnv, evaluate, report
from marl_wm_envs.nn.capture import SWITCH
from signals import SMALL, along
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
    model = WorldModel.fit(data, tiny(updates=6), device="cuda")
    agent = CQL(CQLConfig(updates=6, rollout_episodes=8), device="cuda").learn(data, model=model)
    envs = VectorWorldModelEnv(model, 4, tensors=True)
    observations, info = envs.reset(seed=0)
    arrays = observations.cpu().numpy(), info["action_mask"].cpu().numpy() != 0
    assert all(part.is_cuda for part in envs.step(agent.act_batch(*arrays))[:4])

    agent.save(tmp_path / "agent.safetensors")
    on_cpu = load_agent(tmp_path / "agent.safetensors", "cpu")
    np.testing.assert_allclose(*(a.policy(greedy=True).act_batch(*arrays) for a in (agent, on_cpu)), atol=1e-3)


def test_comad_learns_a_stream_on_the_gpu_and_plays_on_the_cpu(tmp_path):
    agent = COMAD(COMADConfig(**SMALL | {"updates": 250, "learning_rate": 0.01}), device="cuda")
    result = run_stream(agent, **along(0, 1, 0), out=tmp_path)
    assert result.heads == [0, 1, 0] and result.performance > 85
    on_cpu = load_agent(tmp_path / "agent.safetensors", "cpu")
    assert evaluate(along(1)["stream"][0](), on_cpu.policy(1), 20).mean > 0.9


def test_captured_steps_follow_their_seed_and_agree_with_eager_ones(monkeypatch):
    model = WorldModel.fit(logs("drift", 30), tiny(updates=6), device="cuda")

    def states(envs, seed):
        envs.reset(seed=seed)
        return np.stack([envs.step(np.zeros(envs.action_space.shape))[-1]["state"] for _ in range(8)])

    captured = VectorWorldModelEnv(model, 16)
    first, other, again = (states(captured, seed) for seed in (0, 1, 0))
    monkeypatch.setenv(SWITCH, "0")
    for same in (again, states(VectorWorldModelEnv(model, 16), 0)):
        np.testing.assert_allclose(same, first, atol=1e-4)
    assert not np.allclose(other, first, atol=1e-4)


def test_captured_updates_agree_with_eager_ones(monkeypatch):
    def losses():
        return CQL(CQLConfig(updates=20), device="cuda").learn(logs("corridor", 30)).metrics[0]

    captured = losses()
    monkeypatch.setenv(SWITCH, "0")
    assert captured == pytest.approx(losses(), rel=0.02, abs=1e-3)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_run_resumes_on_another_device(first, second, tmp_path):
    data, scores = logs("corridor", 30), iter([0.0, 1.0])
    model = WorldModel.fit(data, tiny(updates=6), device=first)
    config = CQLConfig(updates=200, width=8, rollout_episodes=8)
    with pytest.raises(StopIteration):
        run = Run(tmp_path, checkpoint_seconds=0, evaluate=lambda policy: next(scores), evaluations=2)
        CQL(config, device=first).learn(data, model=model, run=run)
    before = run.metrics[-1]
    agent = CQL(config, device=second).learn(data, model=model.to(second), run=tmp_path)
    assert [row["update"] for row in agent.metrics] == [100, 200] and agent.metrics[0].items() <= before.items()


def test_solar_shapes_and_probes_on_the_gpu(monkeypatch):
    monkeypatch.setattr(PlateauGate, "on_plateau", True)
    data = logs("navigation", 30)
    config = SOLARConfig(updates=80, gate="open", gate_every=5, search_after=2, probe_updates=2, rollout_episodes=8)
    agent = SOLAR(config, device="cuda").learn(data, model=WorldModel.fit(data, tiny(updates=6), device="cuda"))
    assert agent.history[-1]["probe_updates"] == 16


def test_mappo_learns_in_a_model_on_the_gpu():
    model = WorldModel.fit(logs("corridor"), tiny(), device="cuda")
    agent = MAPPO(MAPPOConfig(steps=30_000), device="cuda").learn(model)
    assert evaluate(ENVS["corridor"](), agent, 20).mean > logs("corridor").returns.mean()
