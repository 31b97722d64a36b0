import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorstore
from gymnasium import spaces

from marl_wm_envs import DataError, Dataset, FileFormatError, MissingDependencyError, TaskSpec
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.data import reading
from pucks import last_rows, pucks


def write(folder, arrays, steps=None, runs=1):
    """As flashbax does: the rows in that many runs side by side, and a time axis far longer than what was written."""
    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    rows = len(arrays["observations"]) // runs

    def create(key, shape, chunks, dtype):
        spec = {"driver": "zarr", "kvstore": base | {"path": key}, "metadata": {"chunks": chunks}}
        return tensorstore.open(spec, create=True, shape=shape, dtype=dtype).result()

    for name, array in arrays.items():
        tail = array.shape[1:]
        store = create(f"{name}.", (runs, 10**13, *tail), (1, max(2, rows // 4), *tail), array.dtype)
        store[:, :rows] = array.reshape(runs, rows, *tail)
    create("vault_index", (1,), (1,), np.int32)[0] = rows if steps is None else steps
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


def sliding(lengths=(20,) * 40):
    """Every episode's end is flagged in `terminals`."""
    logs, ids = pucks(lengths)
    both = np.ones((len(ids), 2), np.float32)
    return {
        "observations": logs["observations"].astype(np.float32),
        "actions": logs["actions"],
        "rewards": logs["rewards"][:, None].astype(np.float32) * both,
        "terminals": last_rows(ids)[:, None] * both,
        "truncations": 0 * both,
    }


@pytest.mark.parametrize("copies", [True, False])
def test_runs_side_by_side_are_read_one_after_another_with_a_state_for_each_agent(copies, tmp_path):
    arrays = sliding()
    arrays["terminals"][159::160] = 0  # each run stops without a flag
    states = arrays["observations"].reshape(800, 4)
    arrays["infos.state"] = np.stack([states, states if copies else -states], axis=1)
    data = Dataset.load(write(tmp_path, arrays, runs=5))
    assert data.lengths.tolist() == [20] * 40 and not data.metadata
    assert np.array_equal(data.states[data.step_frames], states if copies else np.hstack([states, -states]))
    assert np.array_equal(data.actions, arrays["actions"]) and np.array_equal(data.rewards, arrays["rewards"])


@pytest.mark.parametrize(
    ("lengths", "ended"),
    [([20] * 4, [0] * 4), ([20, 7, 20, 12], [0, 1, 0, 1]), ([20, 7, 19, 12], [1] * 4), ([1] * 4, [1] * 4)],
)
def test_a_length_at_which_the_episodes_pile_up_is_the_time_limit(lengths, ended, tmp_path):
    data = Dataset.load(write(tmp_path, sliding(lengths)))
    last = np.cumsum(lengths) - 1
    assert data.team_ended[last].tolist() == ended and (~data.truncated[last, 0]).tolist() == ended


@pytest.mark.parametrize(("legal", "space"), [(4, spaces.Discrete(4)), (1, spaces.Box(1, 1, (1,)))])
def test_one_float_beside_several_legal_flags_is_an_index(arrays, legal, space, tmp_path):
    arrays |= {"actions": np.ones((7, 2, 1), np.float32), "infos.legals": np.ones((7, 2, legal), np.float32)}
    assert Dataset.load(write(tmp_path, arrays)).spec.action_spaces["agent_0"] == space


def test_a_task_takes_the_padding_off_its_narrower_agents(arrays, tmp_path):
    pushes = {"thigh": spaces.Box(-1, 1, (2,)), "foot": spaces.Box(-1, 1, (1,))}
    task = TaskSpec(list(pushes), {"thigh": unbounded(3), "foot": unbounded(2)}, pushes, unbounded(1), horizon=5)
    arrays["actions"] = np.full((7, 2, 2), 0.5, np.float32)
    with pytest.raises(DataError, match="foot has 2 features in unnamed, but its column 2 holds 6 in row 0"):
        Dataset.load(write(tmp_path / "full", arrays), task)
    arrays["observations"][:, 1, 2] = 0
    data = Dataset.load(write(tmp_path / "padded", arrays), task)
    assert data.spec == task and data.actions[0].tolist() == [[0.5, 0.5], [0.5, 0]]
    for found in (data, Dataset.load(tmp_path / "padded")):
        assert np.array_equal(found.observations[found.step_frames], arrays["observations"])


@pytest.mark.parametrize("flag", ["terminals", "truncations"])
def test_an_agent_leaves_with_its_own_flag(arrays, flag, tmp_path):
    arrays["terminals"], arrays["truncations"] = 0 * flags(), 0 * flags()
    arrays[flag][1, 1] = arrays["terminals"][4, 0] = 1
    assert Dataset.load(write(tmp_path / "goes on", arrays)).alive[:7].all()
    arrays["observations"][2:5, 1] = 0
    data = Dataset.load(write(tmp_path / "leaves", arrays))
    assert data.lengths.tolist() == [5, 2] and data.alive[:6, 1].tolist() == [1, 1, 0, 0, 0, 0]
    assert (data.terminated[1, 1], data.truncated[1, 1]) == (flag == "terminals", flag == "truncations")


@pytest.mark.parametrize("shift", [1, -1, None], ids=["late", "early", "missing"])
def test_episodes_end_at_their_resets_whatever_the_flags_say(shift, tmp_path):
    arrays = sliding()
    arrays["terminals"] = np.roll(arrays["terminals"], shift or 0, axis=0) * bool(shift)
    data = Dataset.load(write(tmp_path, arrays))
    assert data.lengths.tolist() == [20] * 40 and data.spec.horizon == 20 and not data.team_ended.any()


def test_a_clock_stays_exact(arrays, tmp_path):
    arrays["infos.state"] = 1.7e9 + np.arange(7.0)[:, None]
    data = Dataset.load(write(tmp_path, arrays))
    assert np.array_equal(data.states[data.step_frames], arrays["infos.state"])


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
