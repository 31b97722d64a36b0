import numpy as np
import pytest

from marl_wm_envs import Dataset, evaluate, make, record, scripted_policy


def placed(cells):
    env = make(f"grid-cn/{len(cells) // 2}")
    env.reset(seed=0)
    env.place(np.array(cells))
    return env


@pytest.mark.parametrize("file", ["grid-cn-2-expert", "grid-cn-2-medium", "grid-cn-4-expert"])
def test_every_logged_transition_is_reproduced(file, real_logs):
    task = f"grid-cn/{file.split('-')[2]}"
    logs, env = Dataset.load(real_logs / f"pymarl/{file}.h5", task), make(task)
    seen = {name: [] for name in ("observations", "states", "masks", "rewards", "terminated", "truncated")}
    for frame, step, length in zip(logs.first_frames, logs.first_steps, logs.lengths, strict=True):
        env.reset()
        env.place(logs.states[frame].reshape(-1, 2).astype(int))
        for actions in logs.actions[step : step + length].tolist():
            observations, *outcomes, infos = env.step(dict(zip(env.agents, actions, strict=True)))
            rows = [*observations.values()], env.state(), [info["action_mask"] for info in infos.values()]
            for kept, row in zip(seen.values(), [*rows, *([*part.values()] for part in outcomes)], strict=True):
                kept.append(row)
        assert not env.agents
    for name, rows in seen.items():
        logged = getattr(logs, name)
        np.testing.assert_array_equal(rows, logged if len(logged) == len(rows) else logged[logs.step_frames + 1], name)


@pytest.mark.parametrize("agents", [2, 5])
def test_no_landmark_starts_within_reach(agents):
    data = record(make(f"grid-cn/{agents}"), episodes=200, max_steps=1)
    team, landmarks = np.split(data.states[data.first_frames].reshape(200, -1, 2), 2, axis=1)
    assert abs(team[:, :, None] - landmarks[:, None]).max(-1).min() == 3
    assert all(len({*map(tuple, cells)}) == 2 * agents for cells in np.concatenate([team, landmarks], 1))
    assert (data.states.min(), data.states.max()) == (1, 2 * agents + 2)


def test_agents_who_want_one_cell_both_stay():
    env = placed([(1, 1), (1, 3), (6, 5), (6, 6)])
    observations, *_, infos = env.step({"agent_0": 4, "agent_1": 3})
    assert observations["agent_1"].tolist() == [1, 3, 1, 1, 6, 5, 6, 6]
    assert infos["agent_0"]["action_mask"].tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(("second", "reward"), [((1, 1), 0), ((3, 3), 1)])
def test_each_landmark_needs_an_agent_of_its_own(second, reward):
    _, rewards, terminated, *_ = placed([(4, 4), second, (6, 6), (5, 5)]).step({"agent_0": 0, "agent_1": 0})
    assert (rewards["agent_0"], terminated["agent_1"]) == (reward, reward == 1)


@pytest.mark.parametrize("agents", [2, 3, 4, 5])
def test_the_expert_succeeds(agents):
    assert evaluate(make(f"grid-cn/{agents}"), scripted_policy(f"grid-cn/{agents}"), episodes=100).mean == 1
