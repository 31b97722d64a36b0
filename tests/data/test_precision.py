"""Values that float32 cannot tell apart stay apart."""

from dataclasses import replace

import numpy as np
import pytest

from marl_wm_envs import DataError, Dataset

CLOCK = 1.7e9 + 0.25 * np.arange(40)


def logs(**changes):
    small = np.arange(40) / 3
    given = {
        "observations": small[:, None, None],
        "states": small[:, None],
        "actions": small[:, None],
        "rewards": small,
    }
    given |= {name: values.reshape(given[name].shape) for name, values in changes.items()}
    return Dataset.from_arrays(**given, episode_ids=np.arange(40) // 10)


def steps_of(data, name):
    return getattr(data, name)[data.step_frames if name in ("observations", "states") else slice(None)].ravel()


@pytest.mark.parametrize("name", ["observations", "states", "actions", "rewards"])
def test_a_clock_survives_a_file_a_selection_and_a_join(name, tmp_path):
    logs(**{name: CLOCK}).save(tmp_path / "logs.h5")
    plain = logs()
    for data in (Dataset.load(tmp_path / "logs.h5"), Dataset.join([plain, Dataset.load(tmp_path / "logs.h5")])):
        data = data.select([-4, -3, -2, -1])
        assert data.spec.double_precision and data.spec.observation_spaces["agent_0"].dtype == np.float64
        assert steps_of(data, name).tolist() == CLOCK.tolist()
    assert not plain.spec.double_precision and plain.observations.dtype == np.float32


def test_naming_a_task_does_not_round_a_file(tmp_path):
    logs(observations=CLOCK).save(tmp_path / "logs.h5")
    data = Dataset.load(tmp_path / "logs.h5", task=replace(logs().spec, name="mine"))
    assert data.spec.name == "mine" and steps_of(data, "observations").tolist() == CLOCK.tolist()


@pytest.mark.parametrize(
    "values", [2**24 + np.arange(40), np.datetime64("2024-01-01T00:00:00") + np.arange(40)], ids=["ids", "times"]
)
def test_large_whole_numbers_stay_apart(values):
    assert steps_of(logs(observations=values), "observations").tolist() == values.astype(np.int64).tolist()


@pytest.mark.parametrize("dtype", [np.int64, object, "datetime64[ns]"])
def test_nanoseconds_that_float64_would_merge_are_refused(dtype):
    ticks = 1_700_000_000_000_000_000 + np.arange(40)
    with pytest.raises(DataError, match=r"even float64 cannot tell apart \(row 1, agent_0, column 0\). Subtract"):
        logs(observations=ticks.astype(dtype))
    seconds = (ticks + 10**9 * np.arange(40)).astype(dtype)
    assert len(set(steps_of(logs(observations=seconds), "observations"))) == 40
