"""Sequences from the replay, and agents that remember."""

from functools import cache

import numpy as np
import pytest
import torch
from own_agent import Recall

from fitted import barely_fitted, logs
from marl_wm_agents import BC, CQL, MAPPO, SOLAR, BCConfig, CQLConfig, MAPPOConfig, SOLARConfig, load_agent
from marl_wm_agents.networks import Recurrence
from marl_wm_envs import Dataset, evaluate, record
from marl_wm_envs.training.sequences import SequenceSampler

pytestmark = pytest.mark.usefixtures("unfused")
QUICK = {"width": 16, "layers": 0, "learning_rate": 0.01, "recurrent": True}
ROUNDS = MAPPOConfig(recurrent=True, episodes=64, rollout_steps=10, minibatches=1, learning_rate=0.005, width=32)


class Remembering:
    def __call__(self, observations, infos):
        if observations["left"][0] == 0:
            self.cues = {agent: int(seen[1]) - 1 for agent, seen in observations.items()}
        return self.cues if observations["left"][0] == 4 else dict.fromkeys(observations, 0)


@cache
def recalls(expert):
    return record(Recall(), Remembering() if expert else None, 60 if expert else 600, seed=0)


def test_every_step_is_drawn_equally_often_and_no_sequence_leaves_its_episode():
    torch.manual_seed(0)
    ages = torch.tensor([0, 1, 0, 1, 2, 3, 4, 5, 6, 0])
    steps, valid = SequenceSampler(ages, 3).draw(30_000)
    counts = steps[valid].bincount().float()
    assert (counts / counts.mean()).tolist() == pytest.approx([1] * 10, abs=0.05)
    assert (ages[steps].diff() == 1)[valid[:, 1:]].all() and valid[:, 0].all() and not valid.all()


def test_a_sequence_at_once_is_the_same_as_its_steps_and_memory_is_cleared_between_episodes():
    layer, features = Recurrence(3), torch.randn(2, 4, 5, 3)
    whole, (first, memory) = layer(features)[0], layer(features[:, :2])
    torch.testing.assert_close(torch.cat([first, layer(features[:, 2:], memory)[0]], 1), whole)
    cleared = layer(features, None, torch.tensor([[False, True, False, False], [False] * 4]))[0]
    torch.testing.assert_close((cleared[0, 2:], cleared[1]), (layer(features[:1, 2:])[0][0], whole[1]))


@pytest.mark.parametrize(
    "learn",
    [
        pytest.param(lambda: BC(BCConfig(**QUICK, sequences=32)).learn(recalls(True), 120), id="BC"),
        pytest.param(
            lambda: CQL(CQLConfig(**QUICK, sequences=32, action_samples=4)).learn(recalls(False), 300), id="CQL"
        ),
        pytest.param(lambda: MAPPO(ROUNDS).learn(Recall, 16_000), id="MAPPO"),
    ],
)
def test_it_learns_what_no_policy_without_memory_can(learn, tmp_path):
    learn().save(tmp_path / "agent")
    assert evaluate(Recall(), load_agent(tmp_path / "agent").policy(greedy=True), 50).mean > 0.9  # against 1 in 9


def test_cql_with_memory_credits_an_action_that_pays_later_and_shows_in_no_observation():
    actions = np.random.default_rng(0).integers(2, size=(200, 5, 1))
    clock = np.broadcast_to(np.arange(5.0)[:, None, None], (200, 5, 1, 1))
    rewards = np.pad(actions[:, :-1], ((0, 0), (1, 0), (0, 0))).astype(float)
    data = Dataset.from_arrays(observations=clock, actions=actions, rewards=rewards, terminated=clock[..., 0] == 4)
    policy = CQL(CQLConfig(**QUICK, action_samples=2, target_rate=0.1)).learn(data, 150).policy()
    assert policy.act_batch(clock[:, 0], np.ones((200, 1, 2), bool)).mean() > 0.9


def test_a_rollout_in_a_sequence_follows_on_from_the_logged_steps_that_warm_up_the_memory(brief_potentials):
    config, batches = SOLARConfig(**QUICK, rollout_episodes=20, rollout_horizon=2, gate="open", gate_episodes=2), []
    agent = SOLAR(config)
    agent.learn(
        logs("drift", 30), 1, model=barely_fitted("drift"), after_update=lambda _: batches.append(agent.sample(1))
    )
    (batch,) = batches
    imagined, follows = ~batch.logged.all(1), batch.valid[:, 1:]
    assert imagined.sum() > 8 and (batch.valid[imagined].sum(1) == 2).all() and batch.logged[imagined].any()
    assert (batch.valid & ~batch.logged).sum() / batch.valid.sum() == pytest.approx(0.5, abs=0.15)
    assert not (batch.valid & batch.logged)[imagined].any()
    assert torch.equal(batch.now.observations[:, 1:][follows], batch.next.observations[:, :-1][follows])


def test_each_episode_of_a_rollout_has_its_own_memory():
    agent, model = BC(BCConfig(**QUICK)).learn(logs("drift", 30), 20), barely_fitted("drift")
    policy = agent.policy(greedy=True)
    rollout = model.rollout(None, policy, 4, 3)
    for seen, taken in zip(rollout.observations, rollout.actions, strict=True):
        policy.reset(0)
        alone = [list(policy(dict(zip(agent.spec.agents, frame, strict=True))).values()) for frame in seen[:-1]]
        np.testing.assert_allclose(alone, taken, atol=1e-5)
    forgetful = policy.act_batch(rollout.observations[:, 3], rollout.masks[:, 3])
    assert abs(forgetful - rollout.actions[:, 3]).max() > 1e-3
