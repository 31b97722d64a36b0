import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

from marl_wm_envs import ActionError, DataError, Layout, Slot, SpaceError, make, record
from toys import TOYS, Coin, Corridor, Delayed, Drift, Mixed, box, walk_right


def test_an_episode_is_kept_with_its_final_frame():
    class FromOneAndTwo(Corridor):
        def start(self):
            self.cells = np.array([1, 2])

    data = record(FromOneAndTwo(), walk_right, episodes=1)
    assert data.states.tolist() == [[1, 2], [2, 3], [3, 4], [4, 4]]
    assert data.observations[2].tolist() == [[3, 4], [4, 3]]
    assert data.masks[2].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert data.actions.tolist() == [[2, 2], [2, 2], [2, 0]]
    assert data.rewards.tolist() == data.terminated.tolist() == [[0, 0], [0, 0], [1, 1]]
    assert data.alive.tolist() == [[1, 1]] * 3 + [[0, 0]] and data.team_ended.tolist() == [0, 0, 1]
    assert not data.truncated.any() and data.has_final.all()
    assert (data.spec.name, data.spec.state_space, data.spec.state_is_observations) == (
        "fromoneandtwo",
        box(0, 4, 2),
        False,
    )


def test_a_time_limit_is_no_ending():
    data = record(Delayed(), episodes=2)
    assert np.flatnonzero(data.truncated.all(1)).tolist() == [9, 19]
    assert data.alive.all() and not data.terminated.any() and not data.team_ended.any()


def test_a_final_frame_that_the_environment_withholds_is_marked():
    class Curt(Delayed):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    assert record(Curt(), episodes=1).logged_frames.tolist() == [True] * 10 + [False]


def test_an_agent_that_dies_shows_once_more_and_then_holds_zeros():
    class FromOne(Mixed):
        def start(self):
            self.cell, self.level = 1, 0.0

    data = record(FromOne(), lambda seen, infos: {a: {"walker": 2, "pusher": [1.0]}[a] for a in seen}, episodes=1)
    assert data.states[:4].tolist() == [[1, 0, 0], [2, 0.25, 0.25], [3, 0.5, 0.5], [0, 0, 0.75]]
    assert data.alive[:4].tolist() == [[1, 1], [1, 1], [0, 1], [0, 1]]
    assert data.rewards[:3].tolist() == [[1, 0.25], [-1, 0.5], [0, 0.75]]
    assert data.actions[1:3].tolist() == [[[2], [1]], [[0], [1]]]
    assert np.argwhere(data.terminated).tolist() == [[1, 0]] and np.argwhere(data.truncated).tolist() == [[7, 1]]
    assert data.spec.state_is_observations and data.spec.observation_spaces == Mixed().observation_spaces


def test_the_mask_in_a_dict_observation_is_kept_and_obeyed():
    data = record(Mixed(), episodes=30)
    at_wall = data.alive[:, 0] & (data.observations[:, 0, 0] == 0)
    assert np.array_equal(~data.masks[:, 0, 1], at_wall)
    assert set(data.actions[at_wall[data.step_frames], 0, 0]) == {0, 2}


def test_the_logs_show_the_toys_rules():
    drift, coin, delayed = (record(toy(), episodes=n) for toy, n in [(Drift, 50), (Coin, 200), (Delayed, 1)])
    noise = drift.observations[drift.step_frames + 1] - drift.observations[drift.step_frames] - 0.2 * drift.actions
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.05), abs=0.003)
    jumps = (coin.states[coin.step_frames + 1, 0] - coin.states[coin.step_frames, 0]) % 3
    assert np.bincount(jumps.astype(int)) / 2000 == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert np.array_equal(delayed.states[2:], delayed.actions[:-1])


@pytest.mark.parametrize("toy", TOYS)
def test_a_seed_fixes_the_logs(toy):
    env = toy()
    first, again, other = (record(env, episodes=3, seed=seed).fingerprints().tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_an_environment_that_reuses_its_array_is_copied():
    class Reusing(Drift):
        def observe(self, agent):
            buffer = vars(self).setdefault(agent, np.zeros(2, np.float32))
            buffer[:] = super().observe(agent)
            return buffer

    assert np.array_equal(record(Reusing(), episodes=2).observations, record(Drift(), episodes=2).observations)


def test_raw_mpe2_keeps_the_actions_that_it_overwrites():
    data = record(simple_spread_v4.parallel_env(N=2), lambda seen, infos: {a: np.array(2) for a in seen}, episodes=1)
    assert data.actions.tolist() == [[2, 2]] * 25 and data.spec.state_is_observations


@pytest.mark.parametrize(
    ("env", "policy", "max_steps", "horizon"),
    [
        (Coin(), None, None, 10),
        (Coin(), None, 4, 4),
        (Coin(), None, 50, 10),
        (Corridor(), walk_right, None, 4),
        (Corridor(), walk_right, 10, 10),
        (make("cn/2"), None, 3, 3),
    ],
)
def test_the_horizon_is_the_limit_that_is_known_or_else_the_longest_episode(env, policy, max_steps, horizon):
    data = record(env, policy, episodes=10, max_steps=max_steps)
    assert data.spec.horizon == horizon and (data.terminated | data.truncated).all(1).sum() == 10


def test_a_wrapped_task_keeps_its_spec_only_while_it_fits():
    class Narrowed(BaseParallelWrapper):
        def observation_space(self, agent):
            return box(-np.inf, np.inf, 4)

        def reset(self, seed=None, options=None):
            observations, infos = self.env.reset(seed)
            return {agent: seen[:4] for agent, seen in observations.items()}, infos

        def step(self, actions):
            observations, *rest = self.env.step(actions)
            return {agent: seen[:4] for agent, seen in observations.items()}, *rest

    env = make("cn/2")
    assert record(BaseParallelWrapper(env), episodes=1).spec == env.task_spec
    narrowed = record(Narrowed(env), episodes=1).spec
    assert narrowed.observation_sizes == (4, 4) and narrowed.layout is None


def test_a_declared_layout_travels_with_the_logs():
    layout = Layout({agent: [Slot(agent, "point", "x y")] for agent in "ab"})
    assert record(Drift(), episodes=1, layout=layout).spec.layout == layout


def test_images_are_refused_before_any_play():
    env = Drift()
    env.observation_spaces["b"] = spaces.Box(0, 255, (84, 84, 3), np.uint8)
    with pytest.raises(SpaceError, match=r"the observation of b .*images"):
        record(env)


@pytest.mark.parametrize(
    ("actions", "cause"),
    [({"a": 0}, "b is missing"), ({"a": 0, "b": 3}, "b is out of range"), ({"a": 0, "b": 1}, "b is illegal")],
)
def test_a_bad_action_is_refused_though_the_environment_would_take_it(actions, cause):
    with pytest.raises(ActionError, match=rf"episode 0, step \d: .*{cause}"):
        record(Corridor(), lambda observations, infos: actions)


class Faulty(Corridor):
    """The given methods give the given values once two steps have been taken."""

    def __init__(self, **faults):
        super().__init__()
        self.faults = faults

    def observe(self, agent):
        return self.faults["observe"] if self.steps == 2 and "observe" in self.faults else np.zeros(2, np.float32)

    def state(self):
        return self.faults["state"] if self.steps == 2 and "state" in self.faults else super().state()

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        if self.steps == 2 and "hide" in self.faults:
            del observations[self.faults["hide"]]
        return observations, rewards | (self.faults.get("rewards", {}) if self.steps == 3 else {}), *rest


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"observe": [0, np.nan]}, "observations hold NaN"),
        ({"observe": [0, 5]}, r"observations\[0, 1\] is 5, outside its space's bounds of 0 to 4"),
        ({"observe": [0, 0, 0]}, "the observation or mask of a does not fit"),
        ({"state": [0]}, "the state does not fit"),
        ({"state": {"cells": [0, 0]}}, "the state does not fit"),
        ({"hide": "b"}, r"the live agents \['b'\] have no observation"),
        ({"rewards": {"b": [1, 2]}}, "the reward of b is not one number"),
    ],
)
def test_a_faulty_environment_is_named_with_the_place(faults, cause):
    with pytest.raises(DataError, match=f"episode 0, step 2: {cause}"):
        record(Faulty(**faults), lambda seen, infos: dict.fromkeys(seen, 0), episodes=1)
