"""Runs only where there is a GPU. `make gpu-check` gives each test a process of its own."""

import gc
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch

from fitted import ENVS, logs, tiny
from marl_wm_agents import (
    BC,
    COMAD,
    CQL,
    EWC,
    MAPPO,
    OMIGA,
    OWL,
    SOLAR,
    BCConfig,
    COMADConfig,
    CQLConfig,
    FineTuning,
    FromScratch,
    MAPPOConfig,
    MultiTask,
    Rehearsal,
    SOLARConfig,
    load_agent,
    run_stream,
)
from marl_wm_agents.cli import main
from marl_wm_envs import Dataset, PlateauGate, Run, VectorWorldModelEnv, WorldModel, WorldModelEnv, evaluate, report
from marl_wm_envs._accelerate.cuda_graphs import SWITCH, WARM_UP
from marl_wm_envs.training.best import BestWeights
from signals import SMALL, along
from toys import walk_right
from units import cart_arrays

GPU = os.environ.get("MARL_WM_TEST_DEVICE", "cuda")  # "cpu" tries the tests themselves

pytestmark = pytest.mark.skipif(GPU == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device")
across_devices = pytest.mark.parametrize(
    ("first", "second"), [(GPU, "cpu"), ("cpu", GPU), (GPU, GPU)], ids=["from-gpu", "to-gpu", "on-gpu"]
)


def barely_fitted(name="navigation", **sizes):
    return WorldModel.fit(logs(name, 30), tiny(updates=6, **sizes), device=GPU)


@pytest.mark.parametrize("name", ["navigation", "mixed"])
def test_the_latent_model_is_fitted_and_stepped_on_a_gpu(name):
    data = logs(name, 30)
    model = WorldModel.fit(data, tiny(updates=100), dynamics="latent", device=GPU)
    here, there = (m.rollout(data.at(0, 1), None, 1, 2000).states[:, 1] for m in (model, model.to("cpu")))
    assert here.mean(0) == pytest.approx(there.mean(0), abs=1e-3 + 0.2 * float(here.std(0).max()))
    envs = VectorWorldModelEnv(model, 8, tensors=True)
    envs.reset(seed=0)
    for _ in range(5):
        observations = envs.step(torch.zeros(8, *model.spec.action_shape))[0]
    assert observations.device.type == model.device.type and observations.isfinite().all()


def timestamped():
    """Logs in double precision."""
    arrays = cart_arrays(20)
    for name in ("observations", "next_observations"):
        arrays[name][..., 2] += 1.7e9
    return Dataset.from_arrays(**arrays)


def test_a_model_fitted_on_the_gpu_plays_on_the_cpu(tmp_path):
    model = WorldModel.fit(logs("corridor"), tiny(), device=GPU)
    model.save(tmp_path / "model.safetensors")
    assert report(model, logs("corridor"), walk_right).measures["policy"]["imagined_return"] == 1
    assert evaluate(WorldModelEnv.from_checkpoint(tmp_path / "model.safetensors"), walk_right, 5).mean == 1


def test_a_single_environment_takes_its_model_to_the_cpu():
    model = barely_fitted()
    env, there = WorldModelEnv(model), WorldModelEnv(model, device=GPU)
    assert (env.model.device.type, there.model.device.type, model.device.type) == ("cpu", GPU, GPU)
    for each in (env, there):
        each.reset(seed=0)
        assert 0 <= each.state_uncertainty() <= 1 and each.step(dict.fromkeys(each.agents, 1))[1]


@pytest.mark.parametrize("name", [*ENVS, "timestamps"])
def test_everything_runs_on_the_gpu(name, tmp_path):
    data = timestamped() if name == "timestamps" else logs(name, 30)
    model = WorldModel.fit(data, tiny(updates=6), device=GPU)
    agent = CQL(CQLConfig(updates=6, rollout_episodes=8), device=GPU).learn(data, model=model)
    envs = VectorWorldModelEnv(model, 4, tensors=True, pessimism=1.0)
    observations, info = envs.reset(seed=0)
    for _ in range(WARM_UP + 2):
        actions = agent.act_batch(observations.cpu().numpy(), info["action_mask"].cpu().numpy() != 0)
        observations, *others, info = envs.step(actions)
    assert all(part.device.type == GPU for part in (observations, *others))
    assert (
        report(model, data, agent).measures
        and model.rollout(data.at(0, 0), agent, 3, 4).states.dtype == data.spec.dtype
    )

    model.save(tmp_path / "model")
    rows = [part[data.step_frames] for part in (data.states, data.observations, data.masks, data.alive)]
    for device in ("cpu", GPU):
        loaded = WorldModel.load(tmp_path / "model", device)
        np.testing.assert_allclose(*(m.uncertainty(*rows, data.actions) for m in (model, loaded)), atol=1e-3)


def test_timestamps_stay_apart_on_the_gpu():
    states = WorldModel.fit(timestamped(), tiny(updates=20), device=GPU).rollout(None, None, 5, 8).states
    np.testing.assert_allclose(np.diff(states[..., 2], axis=1), 1 / 8, atol=1e-3)


@pytest.mark.parametrize("kind", [BC, CQL, OMIGA, COMAD, FromScratch, FineTuning, MultiTask, Rehearsal, EWC, OWL])
def test_an_agent_learns_on_either_device_and_acts_alike_on_both(kind, tmp_path):
    for data in (logs("mixed", 30), timestamped()):
        agent = kind(kind.config_type(width=16, batch_size=32, updates=12), device=GPU).learn(data)
        for device in ("cpu", GPU):
            agent.save(tmp_path / "agent")
            moved = load_agent(tmp_path / "agent", device)
            ours, theirs = (a.policy(greedy=True).act_batch(data.observations, data.masks) for a in (agent, moved))
            assert np.isclose(ours, theirs, atol=1e-3).mean() > 0.99  # rounding may break a tie
            agent = moved.learn(data)


@pytest.mark.parametrize("sizes", [{}, {"width": 128, "heads": 4}], ids=["float32", "bfloat16"])
def test_more_episodes_than_cudas_grid_has_blocks(sizes):
    data, count = logs("navigation", 30), 2**16 + 5
    model = barely_fitted(layers=1, **sizes)
    envs = VectorWorldModelEnv(model, count)
    observations, info = envs.reset(seed=0)
    for _ in range(WARM_UP + 2):
        assert np.isfinite(envs.step(np.ones((count, 2), int))[0]).all()
    rows = info["state"], observations, info["action_mask"], info["alive"], np.ones((count, 2), int)
    ours, theirs = model.uncertainty(*rows)[-99:], model.to("cpu").uncertainty(*(part[-99:] for part in rows))
    np.testing.assert_allclose(ours, theirs, atol=2e-2 if sizes else 1e-3)
    policy = BC(BCConfig(updates=1, layers=1), device=GPU).learn(data).policy(greedy=True)
    assert (policy.act_batch(*rows[1:3])[-99:] == policy.act_batch(*(part[-99:] for part in rows[1:3]))).mean() > 0.98


def test_comad_learns_a_stream_on_the_gpu_and_plays_on_the_cpu(tmp_path):
    agent = COMAD(COMADConfig(**SMALL | {"updates": 250, "learning_rate": 0.01}), device=GPU)
    result = run_stream(agent, **along(0, 1, 0), out=tmp_path)
    assert result.heads == [0, 1, 0] and result.performance > 85
    on_cpu = load_agent(tmp_path / "agent.safetensors", "cpu")
    assert evaluate(along(1)["stream"][0](), on_cpu.policy(1), 20).mean > 0.9


def states(envs, seed=0, mode=lambda step: nullcontext()):
    envs.reset(seed=seed)
    found = []
    for step in range(8):
        with mode(step):
            found.append(envs.step(np.zeros(envs.action_space.shape))[-1]["state"])
    return np.stack(found)


def assert_as_eager(found, model):
    with patch.dict(os.environ, {SWITCH: "0"}):
        np.testing.assert_allclose(found, states(VectorWorldModelEnv(model, 16)), atol=1e-4)


def test_captured_steps_follow_their_seed_and_agree_with_eager_ones():
    envs = VectorWorldModelEnv(model := barely_fitted("drift"), 16)
    first, other, again = (states(envs, seed) for seed in (0, 1, 0))
    assert_as_eager(first, model), assert_as_eager(again, model), assert_as_eager(states(deepcopy(envs)), model)
    assert not np.allclose(other, first, atol=1e-4)


def test_a_capture_in_inference_mode_serves_calls_outside_it_and_the_reverse():
    model = barely_fitted("drift")
    for inside in (range(WARM_UP + 1), range(WARM_UP + 1, 8)):
        envs = VectorWorldModelEnv(model, 16)
        assert_as_eager(states(envs, mode=lambda step, inside=inside: torch.inference_mode(step in inside)), model)
    BC(BCConfig(updates=6), device=GPU).learn(logs("drift", 30))  # all graphs share the default generator


def test_a_capture_survives_old_graphs_that_wait_for_the_collector():
    model = barely_fitted("drift")
    old, envs = VectorWorldModelEnv(model, 16), VectorWorldModelEnv(model, 16)
    states(old)
    old.cycle, held, calls = old, [old], itertools.count()
    del old

    def discard(*_):
        if next(calls) == WARM_UP:
            held.clear()
            if gc.isenabled():
                gc.collect()

    model.dynamics.outcome.register_forward_pre_hook(discard)
    assert_as_eager(states(envs), model)


def test_a_captured_step_follows_changed_and_replaced_weights():
    envs = VectorWorldModelEnv(model := barely_fitted("drift"), 16)
    before = states(envs)
    for change in (lambda weight: weight.data.mul_(0.5), lambda weight: setattr(weight, "data", 3 * weight.data)):
        for weight in model.dynamics.parameters():
            change(weight)
        assert_as_eager(after := states(envs), model)
        assert not np.allclose(after, before, atol=1e-4)


def test_a_users_functions_and_same_step_resets():
    rules = {"reward_fn": lambda state, *_: np.full(len(state), 2), "termination_fn": lambda s, *_: np.ones(len(s))}
    envs = VectorWorldModelEnv(barely_fitted(), 4, autoreset_mode="same-step", **rules)
    envs.reset(seed=0)
    _, rewards, terminated, _, info = envs.step(np.ones((4, 2), int))
    assert (rewards == 2).all() and terminated.all() and info["alive"].all()


def test_torchs_defaults_and_another_thread_change_nothing():
    def losses():
        return CQL(CQLConfig(updates=12), device=GPU).learn(logs("mixed", 30)).metrics[0]

    plain = pytest.approx(losses(), rel=0.02, abs=1e-3)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(losses).result() == plain
    with torch.device(GPU), torch.autocast(GPU), torch.inference_mode():
        assert losses() == plain


@pytest.mark.parametrize(("kind", "settings"), [(CQL, {}), (CQL, {"recurrent": True}), (Rehearsal, {})])
def test_captured_updates_agree_with_eager_ones(kind, settings, monkeypatch):
    """In its second call, Rehearsal takes turns between two graphs."""

    def losses():
        agent, data = kind(kind.config_type(updates=20, **settings), device=GPU), logs("corridor", 30)
        return agent.learn(data, 1).learn(data).metrics[-1]

    captured = losses()
    monkeypatch.setenv(SWITCH, "0")
    assert captured == pytest.approx(losses(), rel=0.02, abs=1e-3)


@across_devices
def test_a_fit_resumes_on_another_device(first, second, tmp_path):
    data, config = logs("drift", 30), tiny(updates=200, batch_size=8)
    with (
        pytest.raises(InterruptedError),
        patch.object(BestWeights, "restore_if_overfitted", side_effect=InterruptedError),
    ):
        WorldModel.fit(data, config, device=first, run=(run := Run(tmp_path, checkpoint_seconds=0)))
    before = run.metrics
    assert WorldModel.fit(data, config, device=second, run=run).device.type == second
    assert run.metrics[: len(before)] == before != run.metrics


@across_devices
def test_mappo_resumes_on_another_device(first, second, tmp_path):
    def stop(agent):
        if len(agent.metrics) == 2:
            raise InterruptedError

    model, config = barely_fitted(), MAPPOConfig(episodes=4, rollout_steps=8)
    with pytest.raises(InterruptedError):
        stopped = MAPPO(config, device=first)
        stopped.learn(model.to(first), 96, run=Run(tmp_path, checkpoint_seconds=0), after_round=stop)
    agent = MAPPO(config, device=second).learn(model.to(second), 96, run=tmp_path)
    assert len(agent.metrics) == 3 and agent.metrics[0] == stopped.metrics[0]


@across_devices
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
    agent = SOLAR(config, device=GPU).learn(data, model=WorldModel.fit(data, tiny(updates=6), device=GPU))
    assert agent.history[-1]["probe_updates"] == 16


def test_mappo_learns_in_a_model_on_the_gpu():
    model = WorldModel.fit(logs("corridor"), tiny(), device=GPU)
    agent = MAPPO(MAPPOConfig(steps=30_000), device=GPU).learn(model)
    assert evaluate(ENVS["corridor"](), agent, 20).mean > logs("corridor").returns.mean()


def test_the_command_line_trains_on_the_gpu(tmp_path):
    logs("navigation", 30).save(path := tmp_path / "logs.h5")
    assert main(f"train {path} --method bc --updates 6 --device {GPU} --out {tmp_path}/run".split()) == 0
    assert load_agent(tmp_path / "run" / "agent.safetensors", "cpu").updates_done == 6
