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
