import numpy as np
import pytest
from lbforaging.foraging import ForagingEnv

from marl_wm_envs import evaluate, make, record, scripted_policy

COOP = "lbf/6x6-2p-1f-coop"


def foods(observation):
    return sorted(observation[:9].reshape(3, 3).tolist())


@pytest.mark.parametrize("seed", range(4))
def test_an_episode_is_lbforagings_but_food_keeps_its_slot(seed):
    env, policy = make("lbf/8x8-3p-3f"), scripted_policy("lbf/8x8-3p-3f", noise=0.2)
    raw = ForagingEnv(3, 1, 2, 1, None, (8, 8), 3, sight=8, max_episode_steps=50, force_coop=False)
    (ours, infos), (theirs, _) = env.reset(seed=seed), raw.reset(seed=seed)
    policy.reset(seed)
    first = theirs[0][:9].reshape(3, 3).tolist()
    while env.agents:
        actions = policy(ours, infos)
        ours, rewards, _, _, infos = env.step(actions)
        theirs, raw_rewards, over, _, _ = raw.step(list(actions.values()))
        assert set(rewards.values()) == {sum(raw_rewards)} and over == (not env.agents)
        for mine, other in zip(ours.values(), theirs, strict=True):
            assert mine[9:].tolist() == other[9:].tolist() and foods(mine) == foods(other)
        slots = env.state()[:9].reshape(3, 3).tolist()
        assert all(slot in (was, [-1, -1, 0]) for slot, was in zip(slots, first, strict=True))
    assert slots == [[-1, -1, 0]] * 3


def test_the_time_limit_is_a_truncation_after_25_steps():
    data = record(make(COOP), lambda observations, infos: dict.fromkeys(observations, 0), episodes=1)
    assert data.lengths.tolist() == [25] and data.truncated[-1].all() and not data.terminated.any()


def test_a_board_cleared_on_the_last_step_terminates():
    expert, needed = scripted_policy(COOP), evaluate(make(COOP), scripted_policy(COOP), episodes=1).lengths[0]
    waits = iter(range(25 - needed))

    def late(observations, infos):
        return expert(observations, infos) if next(waits, None) is None else dict.fromkeys(observations, 0)

    data = record(make(COOP), late, episodes=1)
    assert (data.lengths[0], data.returns[0]) == (25, 1) and data.terminated[-1].all() and not data.truncated.any()


def test_cooperative_food_needs_both_players():
    states = record(make(COOP), episodes=20, max_steps=1).states
    assert np.array_equal(states[::2, 2], states[::2, 5] + states[::2, 8])


@pytest.mark.parametrize(
    "name", [COOP, "lbf/5x5-2p-1f-coop", "lbf/8x8-2p-2f-coop", "lbf/10x10-3p-3f", "lbf/8x8-4p-2f-coop"]
)
def test_the_expert_clears_every_board(name):
    assert evaluate(make(name), scripted_policy(name), episodes=40).returns == pytest.approx(np.ones(40))


def test_mostly_random_play_seldom_succeeds():
    assert 0.03 < evaluate(make(COOP), scripted_policy(COOP, noise=0.85), episodes=100).mean < 0.17


@pytest.mark.parametrize(
    ("place", "cell"),
    {"bottom-left": [4, 0], "bottom": [4, 2], "bottom-right": [4, 4], "right": [2, 4], "top-right": [0, 4]}.items(),
)
def test_fixed_food_lies_in_its_place_and_can_be_loaded_from_every_side(place, cell):
    data = record(make(f"lbf/{place}"), scripted_policy(f"lbf/{place}"), episodes=30)
    food, *players = data.states[data.first_frames].reshape(-1, 3, 3).swapaxes(0, 1)
    assert (food[:, :2] == cell).all() and np.array_equal(food[:, 2], players[0][:, 2] + players[1][:, 2])
    assert {tuple(row) for row in np.concatenate(players).tolist()} == {
        (row, column, level) for row in (0, 1) for column in (0, 1) for level in (1, 2)
    }
    assert (players[0][:, :2] != players[1][:, :2]).any(1).all()
    assert data.returns == pytest.approx(np.ones(30)) and data.spec.horizon == 25


@pytest.mark.parametrize("sight", [1, 2])
def test_limited_sight_shows_lbforagings_window(sight):
    env = make("lbf/8x8-3p-3f", sight=sight)
    policy, hidden = scripted_policy(env.task_spec.name, noise=0.3), 0
    for seed in range(3):
        raw = ForagingEnv(3, 1, 2, 1, None, (8, 8), 3, sight=sight, max_episode_steps=50, force_coop=False)
        ours, infos = env.reset(seed=seed)
        raw.reset(seed=seed), policy.reset(seed)
        while env.agents:
            actions = policy(ours, infos)
            ours, *_, infos = env.step(actions)
            for mine, other in zip(ours.values(), raw.step(list(actions.values()))[0], strict=True):
                assert foods(mine) == foods(other) and foods(mine[9:]) == foods(other[9:])
                assert mine[9:12].tolist() == other[9:12].tolist()
                hidden += mine[-1] == 0
    assert hidden
