from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fitted import barely_fitted
from marl_wm_agents import MAPPO, MAPPOConfig, load_agent
from marl_wm_agents.algorithms.mappo import clipped_surrogate, generalised_advantages
from marl_wm_agents.networks.running import Moments, RewardLimits
from marl_wm_agents.online.environments import open_batch
from marl_wm_envs import (
    ConfigError,
    DataError,
    PotentialShaping,
    TaskStream,
    VectorWorldModelEnv,
    WorldModel,
    WorldModelConfig,
    WorldModelEnv,
    evaluate,
    make,
    record,
    scripted_policy,
)
from odd_toys import Leaving
from toys import Corridor, Delayed, Drift, Mixed


def mappo(seed=0, **changes):
    config = {"episodes": 16, "rollout_steps": 10, "minibatches": 1, "learning_rate": 5e-3, "width": 32} | changes
    return MAPPO(MAPPOConfig(**config), seed=seed, device="cpu")


def test_advantages_worked_out_by_hand():
    rewards, values, next_values = torch.tensor([[1.0, 2, 4], [1, 1, 1], [1, 6, 0]])[:, None]
    over = torch.tensor([[False, True, True]])  # a time limit, and then an ending
    advantages = generalised_advantages(rewards, values, next_values, over, gamma=0.5, trace=0.5)
    assert advantages[0].tolist() == [0.5 + 0.25 * 4, 2 + 3 - 1, 4 - 1]


def test_the_surrogate_caps_gains_but_not_losses():
    ratios, advantages = torch.tensor([2, 2, 0.5, 0.5]), torch.tensor([1.0, -1, 1, -1])
    assert clipped_surrogate(ratios, advantages, 0.25).tolist() == [1.25, -2, 0.5, -0.75]


def test_running_moments_are_those_of_all_rows():
    rows, moments = torch.rand(50, 2).double() * 3 + 7, Moments(2)
    for part in rows.split([1, 19, 30]):
        moments.add(part)
    torch.testing.assert_close((moments.mean, moments.variance), (rows.mean(0), rows.var(0, correction=0)))


@pytest.mark.parametrize(("toy", "good"), [(Corridor, 0.95), (Drift, -1.3), (Mixed, 6.3)])
def test_it_learns_with_masks_boxes_and_deaths(toy, good):
    agent = mappo().learn(toy(), steps=8000)
    assert evaluate(toy(), agent, 60).mean > good > agent.metrics[0]["return"]


def test_what_it_learns_in_a_model_holds_in_the_task():
    model = WorldModel.fit(record(Corridor(), episodes=300), WorldModelConfig(updates=300, members=2, width=16))
    assert evaluate(Corridor(), mappo(episodes=64).learn(model, steps=12_000), 60).mean > 0.95


def test_a_teacher_gets_it_past_a_reward_that_it_would_not_find():
    task = "lbf/top-right"
    alone, guided = (mappo().learn(task, 6000, teacher=teacher) for teacher in (None, scripted_policy(task)))
    assert evaluate(make(task), alone, 20).mean < 0.2 < 0.8 < evaluate(make(task), guided, 20).mean


@pytest.mark.parametrize("imagined", [False, True])
def test_a_time_limit_leaves_agents_alive_to_bootstrap_from(imagined):
    env = VectorWorldModelEnv(
        barely_fitted("foraging"),
        2,
        autoreset_mode="same-step",
        tensors=True,
        termination_fn=lambda states, *_: np.zeros(len(states), bool),
    )
    envs = open_batch(env if imagined else "lbf/6x6-2p-1f-coop", 2, seed=0, gamma=0.9)
    steps = [envs.step(np.zeros((2, 2), int)) for _ in range(25)]
    assert [step.over.any() for step in steps] == [False] * 24 + [True] and steps[-1].after.alive.all()
    assert not np.array_equal(steps[-1].after.states, envs.now.states)
    assert not np.array_equal(*envs.now.states)


@pytest.mark.parametrize(
    "env",
    [
        "smax/3m",
        "mamujoco/hopper-3x1",
        lambda: WorldModelEnv(barely_fitted("foraging")),
        lambda: TaskStream(["grid-cn/2", "cn/3", Drift], steps_per_task=5),
    ],
)
def test_it_plays_legally_in_every_kind_of_environment(env):
    agent = mappo(episodes=2, rollout_steps=30).learn(env, steps=120)
    data = record(make(env) if isinstance(env, str) else env(), agent, episodes=2, max_steps=20)
    assert data.metadata == {"behaviour": "MAPPO", "training_steps": 120}
    assert np.isfinite([row["critic_loss"] for row in agent.metrics]).all()


def test_a_seed_fixes_it_and_a_checkpoint_goes_on_alike(tmp_path):
    agent, twin, other = (mappo(seed).learn(Drift, steps=320) for seed in (0, 0, 1))
    agent.save(tmp_path / "agent.safetensors")
    snapshot, before = agent.policy(), evaluate(Drift(), agent, 2).mean
    loaded = load_agent(tmp_path / "agent.safetensors", "cpu")
    assert evaluate(Drift(), loaded, 2).mean == before != evaluate(Drift(), other, 2).mean
    assert loaded.learn(Drift, 160).metrics == agent.learn(Drift, 160).metrics == twin.learn(Drift, 160).metrics
    assert evaluate(Drift(), snapshot, 2).mean == before != evaluate(Drift(), agent, 2).mean


def test_a_callback_can_stop_it():
    assert mappo().learn(Drift, 10**6, after_round=lambda agent: np.int64(agent.steps_done) > 200).steps_done == 320


def test_bad_input_is_explained():
    env = Drift()
    with pytest.raises(ConfigError, match="has not learned"):
        mappo().policy()
    with pytest.raises(ConfigError, match=r"ParallelEnv.*not Dataset"):
        mappo().learn(record(env, episodes=1))
    with pytest.raises(ConfigError, match="same environment twice"):
        mappo().learn(lambda: env)
    with pytest.raises(ConfigError, match="same-step"):
        mappo().learn(VectorWorldModelEnv(barely_fitted("foraging"), 2))
    with pytest.raises(DataError, match="does not fit this agent"):
        mappo().learn(env, 1).learn(Corridor, 1)
    with pytest.raises(DataError, match="the teacher"):
        mappo().learn("cn/2", teacher=scripted_policy("cn/3"))


class Restated(Drift):
    """Drift with other units and origins, each a (unit, origin). One step in 400 has a `wild` reading."""

    def __init__(self, seen=(1, 0), paid=(1, 0), pushed=(1, 0), wild=None):
        super().__init__()
        self.seen, self.paid, self.pushed, self.wild = seen, paid, pushed, wild
        self.observation_spaces = dict.fromkeys("ab", spaces.Box(-np.inf, np.inf, (3,), float))
        self.action_spaces = dict.fromkeys("ab", spaces.Box(pushed[1] - pushed[0], pushed[1] + pushed[0], (2,), float))

    def start(self):
        super().start()
        self.faulty = self.rng.random() < 0.025

    def advance(self, actions):
        rewards, ended = super().advance({a: (push - self.pushed[1]) / self.pushed[0] for a, push in actions.items()})
        return {a: self.read("paid", reward) for a, reward in rewards.items()}, ended

    def observe(self, agent):
        return self.read("seen", np.append(self.points[self.names.index(agent)], 1))

    def read(self, name, value):
        unit, origin = getattr(self, name)
        return value * unit + origin - 1e9 * (self.wild == name and self.faulty and self.steps == 3)


@pytest.mark.parametrize("what", ["seen", "paid", "pushed"])
def test_units_and_origins_change_nothing(what):
    def choices(**change):
        agent = mappo(episodes=8).learn(env := Restated(**change), steps=320)
        seen = np.array([[[0.5, -0.5, 1], [-1, 0.2, 1]]]) * env.seen[0] + env.seen[1]
        return (agent.policy(greedy=True).act_batch(seen, np.ones((1, 2, 0))) - env.pushed[1]) / env.pushed[0]

    plain = choices()
    assert abs(plain).max() > 0.05
    for change in [(1e-6, 0), (1e6, 0), (1, 5.4e6), (10, 1.7e9)]:
        np.testing.assert_allclose(choices(**{what: change}), plain, atol=2e-3)


def test_it_learns_despite_a_few_wild_readings():
    clean, *wild = (
        evaluate(Restated(), mappo().learn(Restated(wild=wild), steps=6000), 60).mean for wild in (None, "seen", "paid")
    )
    gain = clean - record(Restated(), episodes=60).returns.mean()
    assert gain > 3 and min(wild) > clean - 0.1 * gain


def test_moments_leave_out_wild_cells_but_follow_a_column_to_new_ground():
    moments, rows = Moments(3), torch.rand(3, 200, 3, generator=torch.Generator().manual_seed(0)).double()
    rows[0, :, 1], rows[2, :, 2] = 0, rows[2, :, 2] + 50
    wild = rows.clone()
    wild[:, 7, 0], wild[0, 9, 1] = -999, 1e9
    for batch in wild:
        moments.absorb(batch)
    expected = [rows[..., 0].mean(), rows[1:, :, 1].mean(), rows[..., 2].mean()]
    assert moments.mean.tolist() == pytest.approx(torch.stack(expected).tolist(), abs=0.01)


def test_a_rare_reward_is_held_at_a_limit_only_while_it_may_be_a_fault():
    limits, rewards = RewardLimits(), torch.cat([torch.arange(100) % 2, torch.tensor([500] * 8)]).double()
    assert [limits(rewards)[0].max().item() for _ in range(3)] == [1, 1, 500]
    sparse, zeros = RewardLimits(), torch.zeros(50).double()
    found = [sparse(torch.cat([zeros, torch.tensor([reward])])) for reward in (1e9, 1.0, 1.0)]
    assert [(paid.max().item(), were_wild) for paid, were_wild in found] == [(1e9, False), (1, True), (1, False)]


def test_a_box_with_one_bound_starts_at_it():
    (env := Restated()).action_spaces = dict.fromkeys("ab", spaces.Box(5.4e6, np.inf, (2,), float))
    assert 0.1 < (record(env, mappo().learn(env, 1), 5).actions - 5.4e6).mean() < 1


def test_the_reported_return_is_raw():
    class Generous(Delayed):
        def advance(self, actions):
            return dict.fromkeys("ab", 1), ()

    assert mappo().learn(PotentialShaping(Generous(), lambda _: 50.0), 1).metrics[0]["return"] == 10


def test_the_team_keeps_its_potential_when_one_agent_leaves():
    env = PotentialShaping(Leaving(), lambda _: 8.0, gamma=0.5, weight=1.0, learner_bootstraps=False)
    envs = open_batch(env, 1, seed=0, gamma=0.5)
    steps = [envs.step(np.zeros((1, 2), int)) for _ in range(4)]
    assert [step.rewards.item() for step in steps] == [-3, -3, -3, -7]
    assert [step.after.alive.any() for step in steps] == [True, True, True, False]


@pytest.mark.parametrize("in_stream", [False, True])
def test_shaping_takes_the_learners_discount(in_stream):
    env = PotentialShaping(Delayed(), lambda _: 8.0, weight=1.0)
    envs = open_batch(TaskStream([lambda: deepcopy(env)]) if in_stream else env, 1, seed=0, gamma=0.5)
    assert envs.step(np.zeros((1, 2), int)).rewards.item() == -4 and env.gamma == 0.99


def test_an_agent_that_is_truncated_as_the_rest_terminate_bootstraps():
    envs = open_batch(Leaving(b_dies_at=2), 1, seed=0, gamma=0.9)
    last = [envs.step(np.zeros((1, 2), int)) for _ in range(2)][-1]
    assert last.over.all() and last.after.alive.tolist() == [[True, False]]
