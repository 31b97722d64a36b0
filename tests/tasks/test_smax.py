import jax
import numpy as np
import pytest

from marl_wm_envs import make, record, scripted_policy
from marl_wm_envs.tasks.smax_expert import TRAITS
from marl_wm_envs.tasks.smax_maps import STOP, Battle

WEST = 3


@pytest.fixture(scope="module")
def battles():
    return record(make("smax/3m"), scripted_policy("smax/3m", noise=0.2), episodes=40)


@pytest.fixture(scope="module")
def simulator():
    make("smax/3m")
    from marl_wm_envs.tasks.smax_engine import engine_of

    return engine_of("3m").simulator


def units(states, count=6):
    return states.reshape(len(states), count, 13)


def test_a_step_is_jaxmarls(simulator):
    env, policy = make("smax/3m"), scripted_policy("smax/3m")
    observations, infos = env.reset(seed=0)
    while env.agents:
        (key, state), actions = env._carry, policy({agent: observations[agent] for agent in env.agents}, infos)
        given = {f"ally_{index}": np.int32(actions.get(f"agent_{index}", STOP)) for index in range(3)}
        theirs, _, raw_rewards, done, _ = simulator.step_env(jax.random.split(key)[1], state, given)
        observations, rewards, terminated, _, infos = env.step(actions)
        for agent in actions:
            ally = agent.replace("agent", "ally")
            np.testing.assert_allclose(observations[agent], theirs[ally], atol=1e-5)
            assert rewards[agent] == pytest.approx(float(raw_rewards[ally]))
            assert terminated[agent] == bool(done[ally] | done["__all__"])


def test_the_layout_reads_an_observation_as_the_state_seen_from_the_unit(battles):
    world, seen = units(battles.states), units(battles.observations[:, 1, :-10], 5)
    others, shown = world[:, [0, 2, 3, 4, 5]].copy(), seen[..., 0] > 0
    others[..., 1:3] = (others[..., 1:3] - world[:, 1:2, 1:3]) * 32 / 9
    np.testing.assert_allclose(seen[shown], others[shown], atol=1e-5)
    assert 0.3 < shown.mean() < 0.9


def test_a_win_returns_two_and_the_sparse_task_pays_for_that_alone(battles):
    final = units(battles.states[battles.first_frames + battles.lengths])[..., 0]
    won = final[:, :3].any(1) & ~final[:, 3:].any(1)
    assert 0 < won.mean() < 1 and battles.returns[won] == pytest.approx(2, abs=1e-5)
    sparse = record(make("smax/3m-sparse"), scripted_policy("smax/3m", noise=0.2), episodes=40)
    assert np.array_equal(sparse.returns, won) and np.array_equal(sparse.states, battles.states)


def test_the_dead_leave_and_the_win_is_flagged():
    env, policy = make("smax/3m"), scripted_policy("smax/3m", noise=0.2)
    flags, sizes = set(), set()
    for seed in range(20):
        (observations, infos), total = env.reset(seed=seed), 0
        policy.reset(seed)
        while env.agents:
            observations, rewards, *_, infos = env.step(policy({a: observations[a] for a in env.agents}, infos))
            info, total = next(iter(infos.values())), total + max(rewards.values())
            assert len(env.agents) in (0, 3 - info["dead_allies"])
            sizes.add(len(env.agents))
        flags.add((info["battle_won"], total > 1.5))
    assert flags == {(0, False), (1, True)} and sizes == {0, 1, 2, 3}


def test_the_time_limit_is_a_truncation_after_100_steps():
    def hide(observations, infos):
        return {agent: 0 if seen[-8] < 0.9 else STOP for agent, seen in observations.items()}

    data = record(make("smax/3m"), hide, episodes=8)
    assert data.lengths.max() == 100 and data.truncated[data.first_steps + data.lengths - 1].any()


def test_walls_kill():
    data = record(make("smax/3m"), lambda observations, infos: dict.fromkeys(observations, WEST), episodes=1)
    assert data.lengths[0] < 8 and data.team_ended[-1] and data.returns[0] == 0


def test_a_race_fields_its_own_units_only_even_where_the_enemy_has_more():
    data = record(make("smax/zerg_2_vs_3"), episodes=20, max_steps=1)
    types = units(data.states[data.first_frames], 5)[..., 7:].argmax(-1)
    assert np.array_equal(types[:, :2], types[:, 2:4]) and set(types[:, 4]) == set(types[:, 0]) == {4, 5}


def test_armies_are_read_from_the_name():
    assert Battle("3s5z_vs_3s6z").armies == [[(3, 2), (5, 3)], [(3, 2), (6, 3)]]
    assert Battle("10m").sizes == (10, 10)


def test_the_experts_table_of_units_is_the_simulators(simulator):
    names = ("velocities", "attack_ranges", "sight_ranges", "health", "attacks", "weapon_cooldowns")
    np.testing.assert_allclose(TRAITS.T, [getattr(simulator, f"unit_type_{name}") for name in names])
