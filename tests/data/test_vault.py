import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorstore

from marl_wm_envs import DataError, Dataset, FileFormatError, MissingDependencyError
from marl_wm_envs.data import reading


def write(folder, arrays, steps=None):
    """As flashbax does: one run, and a time axis far longer than what was written."""
    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}

    def create(key, shape, chunks, dtype):
        spec = {"driver": "zarr", "kvstore": base | {"path": key}, "metadata": {"chunks": chunks}}
        return tensorstore.open(spec, create=True, shape=shape, dtype=dtype).result()

    for name, array in arrays.items():
        create(f"{name}.", (1, 10**13, *array.shape[1:]), (1, 2, *array.shape[1:]), array.dtype)[0, : len(array)] = (
            array
        )
    create("vault_index", (1,), (1,), np.int32)[0] = len(arrays["observations"]) if steps is None else steps
    return folder


def flags(*steps):
    return np.isin(np.arange(7), steps)[:, None] * np.ones((7, 2), np.float32)


@pytest.fixture
def arrays():
    """An episode of 2 steps that ends, one of 3 that times out, and the start of a third."""
    return {
        "observations": np.arange(1, 43, dtype=np.float32).reshape(7, 2, 3),
        "actions": np.ones((7, 2), np.int32),
        "rewards": np.arange(7, dtype=np.float32).repeat(2).reshape(7, 2),
        "terminals": flags(1),
        "truncations": flags(4),
        "infos.legals": np.ones((7, 2, 4), np.float32),
        "infos.state": np.arange(1, 8, dtype=np.float32)[:, None],
    }


@pytest.mark.parametrize("block_bytes", [1, 2**24])
def test_episodes_are_read_and_no_final_observation_is_invented(arrays, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block_bytes)
    data = Dataset.load(write(tmp_path / "a #1 b%20é.vlt/Good", arrays).parent)
    assert (data.lengths.tolist(), data.returns.tolist()) == ([2, 3, 2], [1, 9, 11])
    assert data.states[:, 0].tolist() == [1, 2, 0, 3, 4, 5, 0, 6, 7, 0] and not data.has_final.any()
    assert np.array_equal(data.observations[data.step_frames], arrays["observations"])
    assert np.flatnonzero(data.terminated[:, 0]).tolist() == [1]
    assert np.flatnonzero(data.truncated[:, 0]).tolist() == [4, 6] and data.spec.action_counts == (4, 4)


def test_continuous_actions_with_no_state(arrays, tmp_path):
    del arrays["infos.legals"], arrays["infos.state"]
    arrays["actions"] = np.linspace(-1, 1, 28, dtype=np.float32).reshape(7, 2, 2)
    data = Dataset.load(write(tmp_path, arrays))
    assert np.array_equal(data.actions, arrays["actions"]) and data.spec.state_is_observations


def test_the_real_vault_holds_the_same_play_as_its_pymarl_file(real_logs):
    vault = Dataset.load(real_logs / "vault/3m.vlt/Medium", "smac/3m")
    source = Dataset.load(real_logs / "pymarl/smac-3m-medium.h5", "smac/3m").select(range(200))
    assert vault.n_transitions == 5023 and vault.spec.layout and not vault.has_final.any()
    for name in ("observations", "states", "masks", "alive"):
        assert np.array_equal(*(getattr(data, name)[data.step_frames] for data in (vault, source))), name
    assert np.array_equal(vault.actions, source.actions) and np.array_equal(vault.returns, source.returns)
    assert np.array_equal(vault.team_ended, source.team_ended)
    with pytest.raises(DataError, match=r"\[30, 30, 30\].*smac/8m has observations \[80,"):
        Dataset.load(real_logs / "vault/3m.vlt", "smac/8m")


def test_reading_imports_no_jax(arrays, tmp_path):
    script = "import sys, marl_wm_envs; marl_wm_envs.Dataset.load('.'); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=write(tmp_path, arrays)).returncode == 0


@pytest.mark.parametrize(
    ("change", "steps", "error", "cause"),
    [
        ({"rewards": None}, None, FileFormatError, r"lacks OG-MARL's \['rewards'\]"),
        ({"rewards": np.zeros((7, 3), "f")}, None, DataError, r"rewards has shape \(7, 3\)"),
        ({"rewards": np.where(flags(3), np.nan, 0)}, None, DataError, "episode 1, step 1: rewards hold NaN"),
        ({"actions": np.full((7, 2), 4, np.int32)}, None, DataError, "episode 0, step 0: .*out of range"),
        ({}, 0, DataError, "empty"),
        ({}, 20, FileFormatError, "cut off"),
        ({"observations": np.zeros((7, 2, 4000), "f")}, 2**31 - 1, FileFormatError, "claims"),
    ],
)
def test_a_bad_vault_is_explained(arrays, change, steps, error, cause, tmp_path):
    write(tmp_path, {name: array for name, array in (arrays | change).items() if array is not None}, steps)
    with pytest.raises(error, match=cause):
        Dataset.load(tmp_path)


def test_a_half_copied_vault_is_explained(arrays, tmp_path):
    shutil.rmtree(write(tmp_path, arrays) / "d")
    with pytest.raises(FileFormatError, match="cut off"):
        Dataset.load(tmp_path)


def test_several_qualities_and_a_missing_extra_are_explained(arrays, tmp_path, monkeypatch):
    write(tmp_path / "Good", arrays), write(tmp_path / "Poor", arrays)
    with pytest.raises(FileFormatError, match=r"\['Good', 'Poor'\]: name one"):
        Dataset.load(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(MissingDependencyError, match=r"marl-wm-envs\[vault\]"):
        Dataset.load(tmp_path / "Good")
