"""A kind of model that is written outside the library gets all that the ensemble has."""

from functools import cache

import numpy as np
import pytest
import torch
from own_dynamics import Carts, GRUDynamics, GRUDynamicsConfig, push_towards_zero

from conformance import check_conformance
from fitted import logs
from marl_wm_agents import CQL, MAPPO, CQLConfig, MAPPOConfig
from marl_wm_envs import (
    ConfigError,
    ExponentialThrottle,
    PotentialShaping,
    Run,
    WorldModel,
    WorldModelConfig,
    WorldModelEnv,
    evaluate,
    record,
    register_dynamics,
    report,
)
from marl_wm_envs.world_model.dynamics.registry import DYNAMICS
from marl_wm_envs.world_model.dynamics.sequences import LoggedSequences


def brief(name, kind=GRUDynamics, updates=2, **options):
    config = GRUDynamicsConfig(updates=updates, members=2, width=4, batch_size=4, history=4)
    return WorldModel.fit(logs(name, 30), config, dynamics=kind, device="cpu", **options)


@cache
def carts():
    data = record(Carts(), episodes=200, seed=0)
    return WorldModel.fit(data, GRUDynamicsConfig(updates=250, members=2), dynamics=GRUDynamics, device="cpu"), data


def test_the_example_learns_the_hidden_speed_and_gets_a_report():
    model, data = carts()
    trust = report(model, data, push_towards_zero, episodes=32)
    first = trust.measures["error_by_horizon"][0]  # without memory, nothing does better than no change
    assert first["model"] < 0.4 * first["no_change"] and trust.measures["reward"]["r2"] > 0.95
    assert trust.measures["deaths"]["predicted"] == 0 and "Reward R²" in str(trust)
    real = evaluate(Carts(), push_towards_zero, 50).mean
    assert trust.measures["policy"]["imagined_return"] == pytest.approx(real, abs=5) and real > data.returns.mean() + 10


@pytest.mark.parametrize("name", ["corridor", "mixed", "foraging"])
def test_it_conforms_however_little_it_has_learned(name):
    model = brief(name)
    check_conformance(lambda **options: WorldModelEnv(model, horizon=2, **options))


def test_the_example_conforms():
    check_conformance(lambda **options: WorldModelEnv(carts()[0], **options))


def test_a_poor_one_gets_warnings_although_it_cannot_be_shown_the_next_state():
    trust = report(brief("drift"), logs("drift", 30))
    assert "reward" in [warning.code for warning in trust.warnings]
    assert trust.measures["reward"]["r2_given_next_state"] is None


def test_a_seed_fixes_it_and_its_file_opens_only_with_its_class(tmp_path, monkeypatch):
    monkeypatch.setattr(DYNAMICS, "registered", {})
    model, before = brief("drift"), torch.get_rng_state()
    model.save(path := tmp_path / "model")
    with pytest.raises(ConfigError, match="never imports code"):
        WorldModel.load(path)
    copies = WorldModel.load(path, dynamics="own_dynamics:GRUDynamics"), brief("drift", register_dynamics(GRUDynamics))
    played = [m.rollout(None, None, 3, 4).states for m in (model, *copies, WorldModel.load(path))]
    assert all(np.array_equal(played[0], other) for other in played) and torch.equal(before, torch.get_rng_state())
    assert not np.array_equal(played[0], model.rollout(None, None, 3, 4, seed=1).states)


def test_a_fit_resumes_exactly(tmp_path, monkeypatch):
    calls, loss = [], GRUDynamics.loss

    def interrupted(self, batch):
        calls.append(self.training)
        if sum(calls) == 105 and self.training:
            raise KeyboardInterrupt
        return loss(self, batch)

    monkeypatch.setattr(GRUDynamics, "loss", interrupted)
    monkeypatch.setattr("marl_wm_envs.world_model.model.is_users_code", lambda kind: False)  # `calls` is no input
    with pytest.raises(KeyboardInterrupt):
        brief("drift", updates=110, run=Run(tmp_path, checkpoint_seconds=0))
    resumed = brief("drift", updates=110, run=tmp_path)
    assert sum(calls) == 115
    torch.testing.assert_close(
        resumed.dynamics.state_dict(), brief("drift", updates=110).dynamics.state_dict(), atol=0, rtol=0
    )


def test_agents_and_shaping_take_it(unfused):
    model, data = brief("drift"), logs("drift", 30)
    assert CQL(CQLConfig(rollout_episodes=4, pessimism=1.0)).learn(data, 1, model=model).updates_done == 1
    assert MAPPO(MAPPOConfig(episodes=2, rollout_steps=12)).learn(model, 24).metrics[0]["return"] is not None
    _, infos = PotentialShaping(WorldModelEnv(model), np.sum, throttle=ExponentialThrottle()).reset(seed=0)
    assert 0 < infos["a"]["throttle"] < 1


def test_its_sequences_and_its_memory_at_a_logged_step_are_those_of_the_logs():
    dynamics, data = brief("drift").dynamics, logs("drift", 30)
    batch = LoggedSequences(data, np.array([1, 2, 3]), dynamics.format, 4).sample(1)
    assert np.array_equal(batch.frames[0], data.states[1:5]) and np.array_equal(batch.rewards[0], data.rewards[1:4])
    expected = dynamics(batch.frames[:, :-1], batch.actions, dynamics.initial(batch.frames[:, 0]))[2]
    states = dynamics.logged_states(data, np.array([4, 0]))  # the last four frames, and an episode's start
    torch.testing.assert_close(states.memory, torch.cat([expected, 0 * expected]))
    assert states.steps.tolist() == [4, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda found: found._replace(member_rewards=found.rewards), "the member_rewards that Faulty.step gives"),
        (lambda found: tuple(found), "must give a Prediction"),
        (lambda found: found._replace(rewards=found.rewards[:, 0]), "the rewards that Faulty.step gives must be"),
        (lambda found: found._replace(frame=found.frame * torch.nan), "the frame that Faulty.step gave holds NaN"),
    ],
)
def test_a_mistake_in_its_step_is_named(change, cause):
    kind = type("Faulty", (GRUDynamics,), {"step": lambda *given: change(GRUDynamics.step(*given))})
    with pytest.raises(ConfigError, match=cause):
        brief("drift", kind)


@pytest.mark.parametrize(
    ("method", "faulty", "cause"),
    [
        ("build", lambda self: setattr(self, "members", [torch.nn.Linear(1, 1)]), "neither trained nor saved"),
        ("initial", lambda self, frame: (frame, frame), "must give one tensor"),
    ],
)
def test_a_mistake_in_its_networks_is_named_before_it_is_fitted(method, faulty, cause):
    with pytest.raises(ConfigError, match=cause):
        brief("drift", type("Faulty", (GRUDynamics,), {method: faulty}), updates=10**6)


def test_bad_arguments_are_named():
    with pytest.raises(ConfigError, match="must be a GRUDynamicsConfig"):
        WorldModel.fit(logs("drift", 30), WorldModelConfig(), dynamics=GRUDynamics)
    with pytest.raises(ConfigError, match="subclass of Dynamics"):
        WorldModel.fit(logs("drift", 30), dynamics=Carts)
    with pytest.raises(ConfigError, match="cannot tell the observations from a state"):
        brief("foraging").rollout(logs("foraging", 30).states[0], None)
