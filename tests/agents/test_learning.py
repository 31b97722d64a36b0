"""Real learning, on tasks whose answers are known."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_agents import BC, CQL, OMIGA, BCConfig, CQLConfig
from marl_wm_agents.networks.inputs import sharing_groups
from marl_wm_envs import ConfigError, DataError, Dataset, Layout, Slot, evaluate, make, record
from marl_wm_envs.core.policy import RandomPolicy
from toys import Corridor, Drift, Mixed, walk_right

QUICK = {"width": 16, "batch_size": 64, "updates": 250, "learning_rate": 0.01}


def cql(**changes):
    return CQL(CQLConfig(**QUICK | changes), device="cpu")


def bc():
    return BC(BCConfig(**QUICK), device="cpu")


def random_logs(env, episodes):
    spec = record(env, lambda seen, _: {a: 0 * env.action_space(a).sample() for a in seen}, 1, seed=0).spec
    return record(env, RandomPolicy(spec), episodes, seed=0)


def one_step_logs(actions, rewards, observations=None, **more):
    steps = len(actions)
    observations = np.zeros((steps, actions.shape[1], 1)) if observations is None else observations
    return Dataset.from_arrays(
        observations=observations, actions=actions, rewards=rewards, terminated=np.ones(steps), **more
    )


def actions_in(agent, data):
    return agent.act_batch(data.observations[data.step_frames], data.masks[data.step_frames])


def test_bc_clones_a_good_policy():
    agent = bc().learn(record(Corridor(), walk_right, 30, seed=0))
    assert evaluate(Corridor(), agent, 20, seed=1).mean == 1


def test_bc_matches_each_agents_own_frequencies():
    data = one_step_logs((np.random.default_rng(0).random((4000, 2)) < [0.2, 0.9]).astype(int), np.zeros(4000))
    assert actions_in(bc().learn(data), data).mean(0) == pytest.approx([0.2, 0.9], abs=0.04)


def test_bc_matches_the_mean_and_spread_of_a_box():
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (2000, 1, 1))
    data = one_step_logs(rng.normal(100 + 20 * seen, 3), np.zeros(2000), seen, action_space=spaces.Box(0, 200, (1,)))
    errors = actions_in(bc().learn(data), data) - (100 + 20 * seen)
    assert (errors.mean(), errors.std()) == pytest.approx((0, 3), abs=0.5)


@pytest.mark.parametrize(("toy", "good"), [(Corridor, 0.95), (Drift, -1.1), (Mixed, 6.0)])
def test_cql_plays_well_from_random_logs_and_bc_does_not(toy, good):
    data = random_logs(toy(), 300)
    assert evaluate(toy(), cql(updates=400).learn(data), 60, seed=1).mean > good
    assert evaluate(toy(), bc().learn(data, 50), 60, seed=1).mean < (data.returns.mean() + good) / 2


def test_cql_finds_a_reward_that_needs_both_agents():
    actions = np.random.default_rng(0).integers(3, size=(1000, 2))
    data = one_step_logs(actions, actions[:, 0] == (actions[:, 1] + 1) % 3)
    played = actions_in(cql().learn(data), data)
    assert (played[:, 0] == (played[:, 1] + 1) % 3).mean() > 0.95


def test_cql_aims_at_the_right_entity():
    rng = np.random.default_rng(0)
    slots = [Slot(name, "prize", "worth") for name in "xyz"]
    layout = Layout({"agent_0": slots}, targets={"agent_0": dict(enumerate("xyz"))})
    worth, actions = rng.random((2000, 1, 3)), rng.integers(3, size=(2000, 1))
    data = one_step_logs(actions, np.take_along_axis(worth[:, 0], actions, 1)[:, 0], worth, layout=layout)
    assert (actions_in(cql().learn(data), data) == worth.argmax(-1)).mean() > 0.85


def test_cql_shuns_an_action_that_the_logs_lack():
    actions = np.random.default_rng(0).integers(2, size=(500, 1))
    data = one_step_logs(actions, actions[:, 0] - 5.0, action_space=spaces.Discrete(8))
    assert (actions_in(cql().learn(data), data) == 1).mean() > 0.98


@pytest.mark.parametrize(("flag", "value"), [("terminated", 1.0), ("truncated", 2.0)])
def test_cql_bootstraps_past_a_time_limit_but_not_past_an_ending(flag, value):
    seen = np.zeros((400, 1, 1))
    data = Dataset.from_arrays(
        observations=seen,
        next_observations=seen,
        actions=np.zeros((400, 1)),
        rewards=np.tile([0.5, 1.5], 200),
        **{flag: np.ones(400)},
    )
    assert cql(gamma=0.5).learn(data).metrics[-1]["value"] == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("kind", [CQL, OMIGA])
def test_a_critic_bootstraps_where_one_agent_was_only_truncated_and_the_other_terminated(kind, unfused):
    seen, first = np.zeros((400, 2, 1)), np.tile([True, False], (400, 1))
    arrays = {"observations": seen, "next_observations": seen, "actions": seen[..., 0]}
    data = Dataset.from_arrays(**arrays, rewards=np.tile([0.5, 1.5], 200), truncated=first, terminated=~first)
    config = kind.config_type(**QUICK | {"gamma": 0.5, "layers": 0, "target_rate": 1})
    assert kind(config, device="cpu").learn(data, 20).metrics[-1]["value"] == pytest.approx(2, abs=0.3)


def test_cql_does_not_depend_on_the_rewards_units():
    data = random_logs(Drift(), 20)
    plain, scaled = (cql(updates=10).learn(replace(data, rewards=data.rewards * unit)) for unit in (1, 1024))
    np.testing.assert_allclose(actions_in(plain, data), actions_in(scaled, data), atol=1e-3)


class PerfectModel:
    """Branches with the simulator itself."""

    def __init__(self, spec):
        self.spec, self.calls = spec, []

    def branch(self, data, policy, *, episodes, horizon, seed, pessimism):
        self.calls.append((episodes, horizon, seed, pessimism))
        return record(Corridor(), policy, episodes, seed=seed)


def test_cql_learns_from_rollouts_what_the_logs_never_show():
    data = random_logs(Corridor(), 200)
    data = data.select(data.returns == 0)
    model = PerfectModel(data.spec)
    agent = cql(updates=800, rollout_every=200, rollout_episodes=500, pessimism=0.5).learn(data, model=model)
    assert evaluate(Corridor(), agent, 60, seed=1).mean > 0.95
    assert {(episodes, horizon, pessimism) for episodes, horizon, _, pessimism in model.calls} == {(500, 5, 0.5)}
    assert len({seed for _, _, seed, _ in model.calls}) == 4


def test_cql_refuses_a_model_of_another_task():
    data = random_logs(Corridor(), 2)
    with pytest.raises(DataError, match="does not fit the model"):
        cql().learn(data, model=PerfectModel(make("cn/2").task_spec))
    with pytest.raises(ConfigError, match="must be a WorldModel"):
        cql().learn(data, model="model.safetensors")


def test_cql_refuses_logs_without_outcomes():
    zeros = np.zeros((3, 1))
    data = Dataset.from_arrays(observations=zeros[..., None], actions=zeros, rewards=zeros, episode_ids=[0, 1, 2])
    with pytest.raises(DataError, match="no step has a known outcome"):
        cql().learn(data)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gamma", 1), ("alpha", -1), ("temperature", 0), ("imagined_share", 2), ("rollout_every", 0), ("pessimism", -1)],
)
def test_cql_config_names_a_bad_value(name, value):
    with pytest.raises(ConfigError, match=name):
        CQLConfig(**{name: value})


def test_only_agents_that_are_alike_share_weights():
    assert sharing_groups(make("cn/3").task_spec) == [[0, 1, 2]]
    assert sharing_groups(random_logs(Mixed(), 1).spec) == [[0], [1]]


def test_cql_stays_near_purposeful_box_actions_where_rewards_are_noise():
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(1000, 2, 1))
    data = one_step_logs((seen + 0.3 * rng.normal(size=seen.shape)).astype(np.float32), rng.normal(size=1000), seen)
    assert (actions_in(cql().learn(data), data) - seen).std() < 0.3
