import h5py
import numpy as np
import pytest

from marl_wm_envs import DataError, Dataset, FileFormatError
from marl_wm_envs.core import files
from marl_wm_envs.core.entities import observed_entities, state_entities
from pucks import pucks


def buffer(*episodes, limit=4, agents=2, features=1, state=1, actions=3):
    """PyMARL's padded arrays for episodes given by their rewards. Agents observe the row's number plus one."""
    tails = {"obs": (agents, features), "state": (state,), "actions": (agents, 1), "avail_actions": (agents, actions)}
    tails |= dict.fromkeys(["reward", "terminated", "filled"], (1,))
    arrays = {name: np.zeros((len(episodes), limit + 1, *tail)) for name, tail in tails.items()}
    for index, rewards in enumerate(episodes):
        n = len(rewards)
        for name in ("filled", "avail_actions", "actions"):
            arrays[name][index, : n + 1] = 1
        arrays["obs"][index, : n + 1] = np.arange(1, n + 2)[:, None, None]
        arrays["actions"][index, n] = 2
        arrays["reward"][index, :n, 0] = rewards
        arrays["terminated"][index, n - 1] = 1
    return arrays


def kill(arrays, episode, row, agent):
    arrays["obs"][episode, row:, agent] = arrays["actions"][episode, row:, agent] = 0
    arrays["avail_actions"][episode, row:, agent, 1:] = 0


def write(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.fixture
def load(tmp_path):
    return lambda arrays, task=None: Dataset.load(write(tmp_path / "logs.h5", arrays), task)


def endings(data):
    return data.team_ended[data.first_steps + data.lengths - 1].tolist()


def test_the_last_row_is_a_final_frame_whose_action_never_ran(load):
    data = load(buffer([0, 5], [1, 1, 1]))
    assert data.observations[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 4]
    assert data.actions.tolist() == [[1, 1]] * 5 and data.returns.tolist() == [5, 3]
    assert data.terminated[:, 0].tolist() == [0, 1, 0, 0, 1] and data.has_final.all() and data.spec.horizon == 4


def test_a_time_out_is_a_truncation_unless_it_pays_what_only_endings_pay(load):
    data = load(buffer([0, 9], [0, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 9]))
    assert endings(data) == [True, False, False, True]
    assert np.flatnonzero(data.truncated.all(1)).tolist() == [5, 9]


def test_an_unflagged_early_end_is_a_truncation(load):
    arrays = buffer([0, 0])
    arrays["terminated"][:] = 0
    assert load(arrays).truncated.tolist() == [[0, 0], [1, 1]]


def test_an_agent_that_sees_zeros_and_can_only_wait_is_dead(load):
    kill(arrays := buffer([1, 2, 4]), episode=0, row=1, agent=1)
    data = load(arrays)
    assert data.alive.tolist() == [[1, 1], [1, 0], [1, 0], [0, 0]] and data.returns.tolist() == [7]
    assert data.terminated.tolist() == [[0, 1], [0, 0], [1, 0]]


def test_a_reward_after_the_last_death_is_not_lost(load):
    arrays = buffer([1, 2, 4])
    kill(arrays, episode=0, row=1, agent=0)
    kill(arrays, episode=0, row=2, agent=1)
    assert load(arrays).returns.tolist() == [7]


def test_a_state_that_is_the_observations_is_noticed(load):
    arrays = buffer([0, 0])
    assert not load(arrays).spec.state_is_observations
    assert load(arrays | {"state": arrays["obs"][..., 0]}).spec.state_is_observations


def test_a_task_supplies_the_layout_and_the_true_limit(load):
    data = load(buffer([0] * 4, agents=3, features=30, state=48, actions=9), task="smac/3m")
    assert (data.spec.name, data.spec.horizon, data.spec.layout.presence) == ("smac/3m", 60, "health")
    assert endings(data) == [True]
    with pytest.raises(DataError, match=r"but smac/3m has observations \[30, 30, 30\]"):
        load(buffer([0]), task="smac/3m")


def test_a_folder_of_parts_is_one_dataset_in_numeric_order(tmp_path):
    write(tmp_path / "part_10.h5", buffer([0, 0, 0, 9], [0, 0, 0, 0]))
    write(tmp_path / "part_2.h5", buffer([1, 9], limit=2))
    data = Dataset.load(tmp_path)
    assert data.returns.tolist() == [10, 9, 0] and endings(data) == [True, True, False]


def test_a_bad_part_is_named(tmp_path):
    write(tmp_path / "part_0.h5", buffer([0]))
    second = write(tmp_path / "part_1.h5", buffer([0], features=2))
    with pytest.raises(DataError, match=r"part_1\.h5 has observations \[2, 2\]"):
        Dataset.load(tmp_path)
    second.write_bytes(second.read_bytes()[:-50])
    with pytest.raises(FileFormatError, match=r"part_1\.h5 is cut off"):
        Dataset.load(tmp_path)


def test_parts_must_fit_in_memory_together(tmp_path, monkeypatch):
    arrays = buffer([0, 0, 0])
    monkeypatch.setattr(files, "memory_bytes", lambda: 4 * sum(array.nbytes for array in arrays.values()))
    first, *_ = [write(tmp_path / f"part_{index}.h5", arrays) for index in range(30)]
    assert Dataset.load(first).n_episodes == 1
    with pytest.raises(FileFormatError, match="claims"):
        Dataset.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "at", "value", "cause"),
    [
        ("obs", (1, 2), np.nan, "episode 1, step 2: observations hold NaN"),
        ("reward", (1, 2), np.nan, "episode 1, step 2: rewards hold NaN"),
        ("actions", (1, 2), 3, "episode 1, step 2: the action 3 of agent_0 is out of range"),
        ("avail_actions", (1, 2, 0, 1), 0, "episode 1, step 2: the action 1 of agent_0 is illegal"),
        ("filled", (1, 1), 0, "episode 1 has no step, or a gap"),
        ("filled", (1, 3), 0, "episode 1, step 2: `terminated` is set here, but .* the last step is 1"),
        ("terminated", (1, 0), 1, "episode 1, step 0: `terminated` is set here, but .* the last step is 2"),
        ("filled", 1, 0, "episode 1 has no step, or a gap"),
    ],
)
def test_a_bad_value_is_named_with_its_file_and_place(load, name, at, value, cause):
    arrays = buffer([0], [0, 0, 0])
    arrays[name][at] = value
    with pytest.raises(DataError, match=rf"logs\.h5: {cause}"):
        load(arrays)


def test_mismatched_and_empty_buffers_are_refused(load):
    with pytest.raises(DataError, match=r"reward has shape \(1, 4, 1\), but obs implies \(1, 5, 1\)"):
        load(buffer([0]) | {"reward": np.zeros((1, 4, 1))})
    with pytest.raises(DataError, match="the dataset is empty"):
        load(buffer())


def sliding(per_row=1):
    """Each row of the buffer holds that many of the pucks' episodes."""
    logs, _ = pucks()
    arrays = buffer(*[[0] * 20 * per_row] * (40 // per_row), limit=20 * per_row, features=2)
    arrays["obs"][:, :-1] = logs["observations"].reshape(-1, 20 * per_row, 2, 2)
    arrays["obs"][:, -1] = logs["next_observations"][20 * per_row - 1 :: 20 * per_row]
    return arrays


def test_a_final_frame_that_a_reset_overwrote_is_unknown(load):
    arrays = sliding()
    assert load(arrays).has_final.all()
    arrays["obs"][:, -1] = np.roll(arrays["obs"][:, 0], -1, axis=0)
    data = load(arrays)
    assert not data.has_final.any() and not data.team_ended.any() and data.truncated.sum() == 80


def test_a_reset_inside_an_episode_ends_it(load):
    data = load(sliding(per_row=2))
    assert data.lengths.tolist() == [20] * 40 and data.has_final.tolist() == [False, True] * 20


def test_a_clock_stays_exact(load):
    arrays = buffer([0, 0, 0])
    arrays["obs"][0, :4] += 1.7e9
    assert (load(arrays).observations[:, 0, 0] - 1.7e9).tolist() == [1, 2, 3, 4]


def test_real_starcraft_logs(real_logs):
    data = Dataset.load(real_logs / "pymarl" / "smac-3m-medium.h5", task="smac/3m")
    assert (data.n_episodes, data.n_transitions) == (2000, 50_450)
    assert data.returns.mean() == pytest.approx(14.0, abs=0.01)
    assert (data.returns > 19.99).mean() == pytest.approx(0.542, abs=0.001)
    assert endings(data) == (data.lengths < 60).tolist()

    # The Layout names the game's columns: health agrees between views, and only an enemy with health can be attacked.
    health = {entity.name: data.states[:, entity.presence] for entity in state_entities(data.spec)}
    for index, agent in enumerate(data.spec.agents):
        for entity in observed_entities(data.spec, agent):
            seen = data.observations[:, index, entity.presence]
            assert (seen > 0).any() and np.allclose(seen[seen > 0], health[entity.name][seen > 0])
        for action, enemy in data.spec.layout.targets[agent].items():
            assert (health[enemy][data.masks[:, index, action]] > 0).all()


@pytest.mark.parametrize(
    ("name", "transitions", "wins"), [("2-expert", 3984, 2000), ("2-medium", 70_894, 877), ("4-expert", 65_392, 894)]
)
def test_real_grid_logs_end_exactly_when_they_win(real_logs, name, transitions, wins):
    data = Dataset.load(real_logs / "pymarl" / f"grid-cn-{name}.h5")
    assert (data.n_transitions, data.returns.sum()) == (transitions, wins)
    assert endings(data) == (data.returns == 1).tolist()
