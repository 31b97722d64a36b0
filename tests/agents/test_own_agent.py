"""An agent that is written outside the library gets all that the bundled ones have."""

import sys
from collections import defaultdict, deque
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import own_agent
import pytest
import torch
from own_agent import RecurrentQMIX
from torch import nn

from fitted import barely_fitted, logs
from marl_wm_agents import CQL, Agent, AgentConfig, load_agent, register_method
from marl_wm_agents.networks import soft_update, target_copy
from marl_wm_agents.registry import METHODS
from marl_wm_envs import ActionError, ConfigError, Run, record
from marl_wm_envs.training import checkpoint
from toys import Corridor, Drift

pytestmark = pytest.mark.usefixtures("unfused")


@dataclass(frozen=True, kw_only=True)
class RegressionConfig(AgentConfig):
    updates: int = 3
    batch_size: int = 8
    sizes: tuple[int, ...] = (4,)


class Regression(Agent[RegressionConfig]):
    """Has state of every kind, and draws from torch as it learns and as it acts."""

    def build(self, scaling):
        width = self.config.sizes[0]
        layers = nn.Linear(2, width), nn.Dropout(0.5), nn.Linear(width, 2)
        self.networks = {"actor": nn.Sequential(scaling.observations(), *layers)}
        self.optimiser = torch.optim.Adam(self.networks["actor"].parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimiser, 0.99)
        self.counts, self.rewards, self.noise = np.zeros(1), [], np.random.default_rng(0)
        self.target, self.average = target_copy(self.networks["actor"]), torch.tensor(0)
        self.recent, self.tally, self.last = deque(maxlen=3), defaultdict(int), None

    def update(self, batch):
        loss = (self.networks["actor"](batch.now.observations) - batch.actions + self.noise.random()).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.schedule.step()
        self.counts += 1
        self.target = target_copy(self.networks["actor"]) if self.counts % 30 == 0 else self.target
        self.average = 0.9 * self.average.detach() + loss + self.target[1].bias.sum() + self.rng.random()
        self.recent.append(batch.rewards.numpy())
        self.tally[int(self.counts[0]) // 110] += 1
        self.last = self.recent[0]
        self.rewards = [*self.rewards[-2:], float(batch.rewards.mean())]
        return {"loss": loss, "imagined": (~batch.logged).float().mean()}

    def act(self, observations, masks, memory):
        return torch.distributions.Normal(self.networks["actor"](observations), 0.1), None


def play(policy, seed=0):
    policy.reset(seed)
    return policy.act_batch(logs("drift", 30).observations, logs("drift", 30).masks)


def test_the_example_learns_a_task_that_needs_memory_and_resumes_exactly(tmp_path, capsys):
    own_agent.main(tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        "return: 0.13 in the logs, 1.00 learned",
        "loaded: 1.00",
        "resumed exactly: True",
    ]


def test_all_its_attributes_resume_and_load(tmp_path):
    def interrupt(done):
        if done == 105:
            raise KeyboardInterrupt

    data, run = logs("drift", 30), Run(tmp_path, checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        Regression().learn(data, 120, run=run, after_update=interrupt)
    counts, whole = [], Regression().learn(data, 120)
    Regression().learn(data, 120, run=run, after_update=counts.append).save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent", method=Regression)
    assert (counts[0], loaded.counts, loaded.rewards, loaded.config) == (101, 120, whole.rewards, whole.config)
    assert (loaded.average, loaded.tally, loaded.recent.maxlen) == (whole.average, {0: 109, 1: 11}, 3)
    assert isinstance(loaded.last, np.ndarray) and np.array_equal(loaded.recent, whole.recent)
    np.testing.assert_array_equal(play(loaded.learn(data)), play(whole.learn(data)))


def test_it_acts_by_its_seed_with_dropout_off_and_within_the_spaces():
    agent, before = Regression().learn(logs("drift", 30)), torch.get_rng_state()
    greedy = agent.policy(greedy=True)
    assert np.array_equal(play(agent), play(agent)) and not np.array_equal(play(agent), play(agent, 1))
    assert np.array_equal(play(greedy), play(greedy, 1)) and torch.equal(before, torch.get_rng_state())
    assert record(Drift(), agent, 2).n_episodes == 2


def test_it_gets_rollouts_and_shaping_without_a_line_of_its_own(brief_potentials):
    def learned(**changes):
        config = RegressionConfig(imagined_share=0.25, rollout_episodes=4, **changes)
        return Regression(config).learn(logs("drift", 30), model=barely_fitted("drift"))

    plain, shaped = learned(), learned(shaping="open")
    assert plain.metrics[0]["imagined"] == 0.25 and plain.rewards != shaped.rewards


def test_a_file_never_imports_code(tmp_path, monkeypatch):
    monkeypatch.setattr(METHODS, "registered", {})
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "bystander.py").write_text("class Regression: ...")
    Regression().learn(logs("drift", 30)).save(path := tmp_path / "agent")
    with checkpoint.reading(path, "marl-wm-envs agent") as (header, tensors):
        checkpoint.write(path, "marl-wm-envs agent", header | {"class": "bystander:Regression"}, tensors)
    with pytest.raises(ConfigError, match="never imports code"):
        load_agent(path)
    with pytest.raises(ConfigError, match="holds a Regression"):
        load_agent(path, method="own_agent:RecurrentQMIX")
    register_method(Regression)
    assert type(load_agent(path)) is Regression and "bystander" not in sys.modules
    with pytest.raises(ConfigError, match="is a bundled method"):
        register_method(Regression, "cql")


@pytest.mark.parametrize(
    ("method", "faulty", "error", "cause"),
    [
        ("build", lambda self, scaling: setattr(self, "policy", nn.Linear(1, 1)), ConfigError, "choose another"),
        ("build", lambda self, _: setattr(self, "q", SimpleNamespace(q=nn.Linear(1, 1))), ConfigError, "not be saved"),
        ("build", lambda self, _: setattr(self, "rng", np.random.default_rng()), ConfigError, "choose another"),
        ("__init__", lambda self, width, config=None, **options: None, ConfigError, "must take"),
        (
            "config_type",
            make_dataclass("C", [("p", Path, Path())], bases=(AgentConfig,), frozen=True),
            ConfigError,
            "setting p",
        ),
        ("config_type", dict, ConfigError, "extends AgentConfig"),
        ("update", lambda self, batch: batch.rewards, ConfigError, "a dict of metrics"),
        ("update", lambda self, batch: {"loss": batch.rewards}, ConfigError, "take its mean"),
        ("act", lambda self, seen, masks, memory: seen[..., 0].long(), ActionError, "its choice and its memory"),
        ("act", lambda self, seen, masks, memory: (seen[..., 0].long() + 9, None), ActionError, "indices from 0 to 2"),
    ],
)
def test_a_mistake_in_it_is_named(method, faulty, error, cause):
    with pytest.raises(error, match=cause):
        record(Corridor(), type("Faulty", (RecurrentQMIX,), {method: faulty})().learn(logs("corridor", 30), 1), 1)


def test_a_subclass_does_not_inherit_the_promise_to_be_traceable():
    assert CQL.accelerated and not type("Mine", (CQL,), {}).accelerated


def test_a_target_follows_batch_normalisation():
    target = target_copy(online := nn.BatchNorm1d(1, momentum=1.0))
    online(torch.tensor([[1.0], [3.0]]))
    soft_update(target, online, 0.1)
    assert target.running_mean.item() == 2
