import copy

import numpy as np
import pytest
from mpe2 import simple_spread_v4

from marl_wm_envs import evaluate, make, record, scripted_policy
from marl_wm_envs.core.entities import observed_entities, state_entities


@pytest.mark.parametrize("n", [2, 4])
def test_an_episode_is_mpe2s_with_the_mean_reward(n):
    env, raw, rewards_differed = make(f"cn/{n}"), simple_spread_v4.parallel_env(N=n), False
    ours, _ = env.reset(seed=1)
    raw.reset(seed=1)
    while raw.agents:
        # Everyone heads for the next agent, so that some collide and mpe2 pays them differently.
        gaps = {agent: seen[4 + 2 * n : 6 + 2 * n] for agent, seen in ours.items()}
        actions = {a: int(1 + 2 * abs(g).argmax() + (g[abs(g).argmax()] > 0)) for a, g in gaps.items()}
        ours, rewards, terminated, truncated, _ = env.step(actions)
        theirs, raw_rewards, *flags, _ = raw.step(actions)
        assert all(np.array_equal(ours[agent], theirs[agent]) for agent in theirs) and flags == [terminated, truncated]
        assert list(rewards.values()) == pytest.approx([np.mean(list(raw_rewards.values()))] * n)
        rewards_differed |= len(set(raw_rewards.values())) > 1
    assert not env.agents and rewards_differed == (n > 2)


@pytest.mark.parametrize("name", ["cn/2", "cn/5", "lbf/8x8-3p-2f"])
def test_the_layout_puts_each_entity_in_one_place_for_every_observer(name):
    data = record(make(name), episodes=1, max_steps=5)
    places = {entity.name: data.states[:, entity.position] for entity in state_entities(data.spec)}
    for index, agent in enumerate(data.spec.agents):
        seen, entities = data.observations[:, index], observed_entities(data.spec, agent)
        assert {entity.name for entity in entities} == set(places)
        for entity in entities:
            place = seen[:, entity.position] + (seen[:, entity.origin] if entity.origin else 0)
            assert place == pytest.approx(places[entity.name], abs=1e-5)


def test_an_action_array_is_not_overwritten():
    env = make("cn/2")
    env.reset(seed=0)
    env.step(actions := {agent: np.array(2) for agent in env.agents})
    assert list(actions.values()) == [2, 2] and env.state()[0] == pytest.approx(0.5)


def test_copying_keeps_the_episode_of_both():
    env = make("cn/2")
    env.reset(seed=0)
    env.step(dict.fromkeys(env.agents, 1))
    state = env.state().tolist()
    assert copy.copy(env).state().tolist() == copy.deepcopy(env).state().tolist() == env.state().tolist() == state


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_the_expert_parks_on_the_landmarks(n):
    data = record(make(f"cn/{n}"), scripted_policy(f"cn/{n}"), episodes=6)
    final = data.states[data.first_frames + 25]
    agents, landmarks = final[:, : 4 * n].reshape(-1, n, 1, 4)[..., 2:], final[:, 4 * n :].reshape(-1, 1, n, 2)
    assert np.median(np.linalg.norm(agents - landmarks, axis=-1).min(1)) < 0.07


def test_three_agents_return_about_minus_9_as_experts_and_minus_27_at_random():
    expert, random = (evaluate(make("cn/3"), scripted_policy("cn/3", noise), 30).mean for noise in (0, 1))
    assert expert > -9.5 and random == pytest.approx(-26.6, abs=4)
