import signal

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

from marl_wm_envs import ActionError, DataError, Dataset, Layout, Slot, SpaceError, make, record
from odd_toys import Clock, Leaving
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
        ({"observe": [0, np.nan]}, "observations hold NaN .*: column 1 of a is nan"),
        ({"state": [np.inf, 0]}, "states hold NaN .*: column 0 is inf"),
        ({"rewards": {"b": np.nan}}, "rewards hold NaN .*: that of b is nan"),
        ({"observe": [0, 0, 0]}, "the observation or mask of a does not fit"),
        ({"state": [0]}, "the state does not fit"),
        ({"state": {"cells": [0, 0]}}, "the state does not fit"),
        ({"hide": "b"}, r"the live agents \['b'\] have no observation"),
        ({"rewards": {"b": [1, 2]}}, "the reward of b is not one number"),
    ],
)
def test_a_faulty_environment_is_named_with_the_place(faults, cause):
    with pytest.raises(DataError, match=f"episode 0, step 2: {cause}") as caught:
        record(env := Faulty(**faults), lambda seen, infos: dict.fromkeys(seen, 0))
    assert caught.value.dataset is None and env.steps <= 3


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda result: result[:4], DataError),
        (lambda result: (result[0], [0, 0], *result[2:]), DataError),
        (lambda result: (dict.fromkeys("ab", np.nan), *result[1:]), DataError),
        (lambda result: 1 / 0, ZeroDivisionError),
        (lambda result: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
    ],
)
def test_whatever_stops_a_recording_carries_its_finished_episodes(fault, kind):
    class Breaking(Coin):
        taken = 0

        def step(self, actions):
            self.taken += 1
            return fault(super().step(actions)) if self.taken == 35 else super().step(actions)

    with pytest.raises(kind, match=r"episode 3, step [45]") as caught:
        record(Breaking(), episodes=50)
    kept, whole = caught.value.dataset.arrays(), record(Coin(), episodes=3).arrays()
    assert all(np.array_equal(kept[name], whole[name]) for name in whole)


@pytest.mark.parametrize(
    ("declared", "value", "stored"),
    [
        (box(0, 1, 2), [0.5, 1.5], spaces.Box(np.float32([0, 0]), np.float32([1, 1.5]))),
        (spaces.Box(0, 9, (1,), np.uint8), [-1], spaces.Box(-1, 9, (1,), np.int64)),
        (spaces.Discrete(3), 4, spaces.Discrete(5)),
        (spaces.MultiDiscrete([2, 2]), [-1, 1], spaces.MultiDiscrete([3, 2], start=[-1, 0])),
        (spaces.MultiBinary(1), [2], spaces.Box(0, 2, (1,), np.int8)),
        (
            spaces.Dict(action_mask=spaces.MultiBinary(2), x=box(0, 1, 1), y=box(0, 1, 1)),
            {"action_mask": [1, 1], "x": [1], "y": [-2]},
            spaces.Dict(action_mask=spaces.MultiBinary(2), x=box(0, 1, 1), y=box(-2, 1, 1)),
        ),
    ],
)
def test_an_observation_outside_its_bounds_widens_the_stored_space(declared, value, stored, tmp_path):
    class Straying(Delayed):
        def observe(self, agent):
            return value if agent == "b" else super().observe(agent)

    (env := Straying()).observation_spaces["b"] = declared
    record(env, episodes=2).save(tmp_path / "data.h5")
    spec = Dataset.load(tmp_path / "data.h5").spec
    assert spec.observation_spaces == {"a": box(0, 1, 1), "b": stored} and env.observation_space("b") is declared


def test_a_state_outside_its_bounds_widens_the_stored_space():
    data = record(Faulty(state=[0, 7]), lambda seen, infos: dict.fromkeys(seen, 0), episodes=1)
    assert data.states[2].tolist() == [0, 7] and data.spec.state_space.high.tolist() == [4, 7]


@pytest.mark.parametrize("declared", [np.float32, np.float64])
@pytest.mark.parametrize(("origin", "stored"), [(0.1, np.float32), (1.7e9, np.float64)])
def test_double_precision_is_kept_only_where_float32_would_blur(declared, origin, stored):
    data = record(Clock(origin, declared), episodes=2)
    assert np.array_equal(data.observations[:7, 0, 0], (origin + np.arange(7)).astype(stored))
    assert data.states.dtype == data.spec.state_space.dtype == stored and data.spec.state_is_observations
    assert data.spec.observation_spaces["a"].dtype == np.promote_types(declared, stored)


def test_rewards_or_actions_alone_can_call_for_double_precision():
    class Paying(Drift):
        def advance(self, actions):
            return dict.fromkeys("ab", 1e9 + self.steps), ()

    class Booking(Drift):
        def advance(self, actions):
            return dict.fromkeys("ab", 0), ()

    assert (record(Paying(), episodes=1).rewards[:, 0] - 1e9).tolist() == list(range(10))
    (env := Booking()).action_spaces = dict.fromkeys("ab", spaces.Box(0, np.inf, (1,), np.float64))
    data = record(env, lambda seen, _: {agent: [1.7e9 + env.steps] for agent in seen}, episodes=1)
    assert (data.actions[:, 0, 0] - 1.7e9).tolist() == list(range(10))


def test_an_agent_that_is_truncated_before_its_team():
    data = record(Leaving(), episodes=1)
    assert np.argwhere(data.truncated).tolist() == [[1, 0]] and np.argwhere(data.terminated).tolist() == [[3, 1]]
    assert data.alive.tolist() == [[1, 1], [1, 1], [0, 1], [0, 1], [0, 0]] and data.observations[2, 0] == 1
    together = record(Leaving(b_dies_at=2), episodes=1)
    assert together.truncated[-1].tolist() == together.alive[-1].tolist() == [1, 0] and not together.team_ended.any()
