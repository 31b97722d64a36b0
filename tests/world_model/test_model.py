"""Fitting, storing and asking a model."""

import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fitted import ENVS, always, barely_fitted, logs, model, tiny
from marl_wm_envs import ActionError, ConfigError, DataError, Dataset, FileFormatError, WorldModel, WorldModelConfig
from toys import walk_right


def futures(fitted, seed=0):
    played = fitted.rollout(None, None, horizon=6, samples=8, seed=seed)
    return {field.name: getattr(played, field.name) for field in fields(played)[1:]}


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.fixture
def saved(tmp_path):
    barely_fitted("corridor").save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ENVS)
def test_a_loaded_model_imagines_what_the_saved_one_did(name, tmp_path):
    fitted = barely_fitted(name)
    fitted.save(tmp_path / "model.safetensors")
    loaded = WorldModel.load(tmp_path / "model.safetensors", "cpu")
    assert (loaded.spec, loaded.config) == (fitted.spec, fitted.config)
    assert same(futures(loaded), futures(fitted))
    assert not same(futures(loaded, seed=1), futures(fitted))


def test_the_seed_alone_decides_the_model():
    data, config = logs("mixed", 30), tiny(updates=3)
    torch.manual_seed(5)
    before = torch.get_rng_state()
    with torch.no_grad():
        again = WorldModel.fit(data, config, device="cpu")
    assert torch.equal(torch.get_rng_state(), before)
    assert same(futures(again), futures(barely_fitted("mixed")))
    assert not same(futures(WorldModel.fit(data, config, seed=1, device="cpu")), futures(again))


def test_the_paper_preset_fits_and_is_stored_with_its_history(tmp_path, unfused):
    config = WorldModelConfig.preset("paper", updates=2, batch_size=8, history=3)
    assert (config.members, config.width, config.layers, config.heads, config.feedforward) == (5, 128, 4, 4, 512)
    fitted = WorldModel.fit(logs("navigation", 30).select(range(4)), config, device="cpu")
    fitted.save(tmp_path / "model.safetensors")
    assert same(futures(WorldModel.load(tmp_path / "model.safetensors", "cpu")), futures(fitted))


def test_a_checkpoint_needs_no_simulator(tmp_path):
    barely_fitted("navigation").save(tmp_path / "model.safetensors")
    script = """
import sys
sys.modules.update(mpe2=None, lbforaging=None, pygame=None)
from marl_wm_envs import WorldModelEnv
env = WorldModelEnv.from_checkpoint(sys.argv[1], render_mode="rgb_array")
env.reset(seed=0)
print(len(env.step(dict.fromkeys(env.agents, 0))[0]), env.render().ndim)
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "model.safetensors"], capture_output=True, text=True)
    assert run.stdout.split() == ["2", "3"], run.stderr


@pytest.mark.parametrize("history", [1, 3])
@pytest.mark.parametrize("has_final", [True, False])
@pytest.mark.parametrize("steps", [1, 2])
def test_the_smallest_logs_fit(steps, has_final, history, unfused):
    seen = np.random.default_rng(0).normal(size=(2 * steps + 1, 2, 3))
    data = Dataset.from_arrays(
        observations=seen[:-1],
        next_observations=seen[1:] if has_final else None,
        actions=np.ones((2 * steps, 2)),
        rewards=np.ones(2 * steps),
        episode_ids=np.repeat([0, 1], steps),
    )
    played = WorldModel.fit(data, tiny(updates=2, history=history), device="cpu").rollout(None, None, 3, 4)
    assert np.isfinite(played.observations).all()
    assert (played.rewards[played.taken] == 1).all()


def test_a_rollout_starts_at_a_logged_step():
    data = logs("corridor")
    played = model("corridor").rollout(data.at(3, 2), walk_right, horizon=6, samples=5)
    start = data.states[data.first_frames[3] + 2]
    assert played.states.shape == (5, 7, 2)
    assert played.uncertainty.shape == (5, 6)
    assert (played.states[:, 0] == start).all()
    assert played.lengths.tolist() == [4 - start.min()] * 5
    assert played.returns.tolist() == [1] * 5


def test_a_policy_with_memory_is_reset_for_each_sample():
    class Counting:
        def reset(self, seed):
            self.steps = 0

        def __call__(self, observations, infos):
            self.steps += 1
            return dict.fromkeys(observations, self.steps - 1)

    played = barely_fitted("coin").rollout(None, Counting(), horizon=3, samples=4)
    assert played.actions[..., 0].tolist() == [[0, 1, 2]] * 4


@pytest.mark.parametrize("name", ENVS)
def test_branches_are_a_valid_dataset_that_starts_in_the_logs(name):
    data = logs(name, 30)
    branches = barely_fitted(name).branch(data, None, episodes=50, horizon=4)
    assert (branches.n_episodes, branches.lengths.max()) == (50, 4)
    assert {s.tobytes() for s in branches.states[branches.first_frames]} <= {s.tobytes() for s in data.states}


def test_a_rollout_names_a_bad_action():
    with pytest.raises(ActionError, match="episode 0, step 2"):
        model("corridor").rollout([2, 2], always(a=1, b=0))


@pytest.mark.parametrize(
    ("start", "cause"),
    [([1, 2, 3], "2 numbers"), ("left", "2 numbers"), ([0, np.nan], r"state\[1\] is nan"), ([9, 0], "from 0 to 4")],
)
def test_a_bad_start_is_named(start, cause):
    with pytest.raises(ConfigError, match=cause):
        barely_fitted("corridor").rollout(start, None)


def test_bad_arguments_are_named():
    data, fitted = logs("corridor", 30), barely_fitted("corridor")
    with pytest.raises(ConfigError, match="takes a Dataset"):
        WorldModel.fit("logs.h5")
    with pytest.raises(ConfigError, match="unknown preset"):
        WorldModel.fit(data, "large")
    with pytest.raises(ConfigError, match="WorldModelConfig"):
        WorldModel.fit(data, {"updates": 5})
    with pytest.raises(ConfigError, match="unknown device"):
        WorldModel.fit(data, device="gpu")
    with pytest.raises(DataError, match="one episode cannot be split"):
        WorldModel.fit(data.select([0]))
    with pytest.raises(ConfigError, match="samples"):
        fitted.rollout(None, None, samples=0)
    with pytest.raises(ConfigError, match="a policy is a callable"):
        fitted.rollout(None, "agent.safetensors")
    with pytest.raises(DataError, match="but the model has"):
        fitted.rollout(logs("drift", 30).at(0), None)


@pytest.mark.parametrize("change", [{"members": 1}, {"history": 0}, {"held_out": 1}, {"heads": 3}, {"updates": 2.5}])
def test_the_config_names_a_bad_value(change):
    with pytest.raises(ConfigError, match=next(iter(change))):
        WorldModelConfig(**change)


def test_a_cut_off_or_damaged_file_is_refused(saved):
    content = saved.read_bytes()
    for size in (0, 4, 100, len(content) - 1):
        saved.write_bytes(content[:size])
        with pytest.raises(FileFormatError, match="cut off"):
            WorldModel.load(saved)
    saved.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(FileFormatError, match="checksum"):
        WorldModel.load(saved)


def test_a_foreign_file_is_refused(saved):
    for write in (lambda: save_file({"weight": np.ones(3)}, saved), lambda: logs("corridor", 30).save(saved)):
        write()
        with pytest.raises(FileFormatError, match="not a marl-wm-envs world model"):
            WorldModel.load(saved)


def test_a_newer_version_is_refused(saved):
    with safe_open(saved, "np") as file:
        metadata = file.metadata()
    save_file(load_file(saved), saved.with_name("newer"), metadata | {"format_version": "3"})
    with pytest.raises(FileFormatError, match="version 3"):
        WorldModel.load(saved.with_name("newer"))


def test_an_interrupted_save_leaves_the_old_file(saved, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(type(saved), "write_bytes", write_half)
    with pytest.raises(KeyboardInterrupt):
        barely_fitted("drift").save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_frames_that_were_not_logged_teach_nothing():
    data, found = logs("drift", 30), []
    for filler in (0, 50):
        observations, states, last = data.observations.copy(), data.states.copy(), data.first_frames + data.lengths
        observations[last], states[last] = filler, filler
        cut = replace(data, observations=observations, states=states, has_final=np.zeros(data.n_episodes, bool))
        found.append(futures(WorldModel.fit(cut, tiny(updates=3), device="cpu")))
    assert same(*found)
