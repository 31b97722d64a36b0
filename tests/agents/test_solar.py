from dataclasses import asdict, fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from fitted import always, barely_fitted, logs, model
from marl_wm_agents import CQL, SOLAR, CQLConfig, SOLARConfig, load_agent
from marl_wm_agents.shaping import certainties, shortfall
from marl_wm_envs import (
    ConfigError,
    CooperativePotential,
    Dataset,
    ExponentialThrottle,
    PlateauGate,
    Run,
    WeightSearch,
    evaluate,
    record,
    shape_dataset,
)
from marl_wm_envs.tasks.base import TeamTask
from toys import Corridor, walk_right

SMALL = {"width": 8, "batch_size": 16, "rollout_episodes": 8, "rollout_every": 10, "gate_every": 5, "gate_episodes": 4}
THE_PAPERS = {"features": ("coordination", "proximity", "novelty"), "throttle": "exponential"}
PROBING = SMALL | {"gate": "open", "search_after": 2, "probe_updates": 2, "probe_episodes": 4, "updates": 130}


def solar(**changes):
    return SOLAR(SOLARConfig(**SMALL | changes), device="cpu")


def weights(agent):
    return torch.cat([tensor.flatten().float() for tensor in agent._networks().state_dict().values()])


def midway(task, look, **changes):
    """Calls `look` with an agent after its first update, while it has its replay and its optimiser."""
    (agent := solar(**changes)).learn(logs(task, 30), 1, model=barely_fitted(task), after_update=lambda _: look(agent))


def test_it_solves_a_sparse_task_from_random_logs_with_no_layout():
    config = {"width": 16, "batch_size": 64, "learning_rate": 0.01, "rollout_episodes": 200, "rollout_every": 100}
    agent = solar(**config, gate_every=20, gate_episodes=32, probe_updates=5).learn(
        logs("corridor"), 500, model=model("corridor")
    )
    assert evaluate(Corridor(), agent, 60, seed=1).mean > 0.95
    last = agent.history[-1]
    assert list(last["weights"]) == ["steps"] and last["gate"] and last["imagined_return"] > 0.9


def test_it_learns_as_cql_bit_for_bit_until_the_gate_opens_and_never_plays_the_task(monkeypatch):
    data, fitted = logs("foraging", 30), barely_fitted("foraging")
    monkeypatch.setattr(TeamTask, "reset", None)
    monkeypatch.setattr(PlateauGate, "_is_starved", lambda *_: False)
    plain = CQLConfig(**{field.name: getattr(solar().config, field.name) for field in fields(CQLConfig)})
    expected = weights(CQL(plain, device="cpu").learn(data, 15, model=fitted))
    assert torch.equal(weights(solar().learn(data, 15, model=fitted)), expected)
    assert not torch.equal(weights(solar(gate="open").learn(data, 15, model=fitted)), expected)


@pytest.mark.parametrize("mode", ["invariant", "paper"])
def test_invariant_mode_shapes_the_logs_as_the_wrapper_would_and_paper_mode_leaves_them(mode, unfused):
    data, batches = logs("foraging", 30), []

    def look(agent):
        replay, expected = agent.replay, data
        if mode == "invariant":
            options = {"gamma": agent.gamma, "throttle": ExponentialThrottle(), "model": replay.model}
            potential = CooperativePotential(data, [0.25] * 3)
            expected = shape_dataset(data, potential, weight=replay.features.scale, central_critic=True, **options)
        replay.draw = lambda size, length: (torch.arange(size), torch.ones(size, dtype=torch.bool))
        batches.append(batch := replay.sample(2 * data.n_transitions))
        wanted, atol = replay.returns.rewards(expected, agent.gamma), 1e-5 / float(replay.returns.std)
        np.testing.assert_allclose(batch.rewards[batch.logged], wanted, atol=atol, rtol=1e-6)
        assert not torch.isin(batch.rewards[~batch.logged], replay.rollouts.rewards).all()

    midway("foraging", look, gate="open", mode=mode, weight=0.25, novelty_weight=0.25, **THE_PAPERS)
    assert batches


@pytest.mark.parametrize(("hold", "shaping"), [(True, [0, 1, 1, 1]), (False, [0, 1, 0, 1])])
def test_shaping_holds_once_the_gate_has_opened_unless_told_otherwise(
    hold, shaping, monkeypatch, unfused, brief_potentials
):
    levels = iter([0, 0, 5, 5])
    update = PlateauGate.update
    monkeypatch.setattr(PlateauGate, "update", lambda gate, _: update(gate, next(levels)))
    agent = solar(hold=hold, gate="threshold").learn(logs("corridor", 30), 20, model=barely_fitted("corridor"))
    assert [row["gate"] for row in agent.history] == shaping


def test_logs_with_no_goal_fall_back_on_the_papers_features(brief_potentials):
    for task, expected in (("foraging", ["coordination", "proximity"]), ("corridor", ["value"])):
        data = replace(data := logs(task, 30), rewards=0 * data.rewards)
        assert list(solar().learn(data, 1, model=barely_fitted(task)).history[0]["weights"]) == expected


def test_the_shortfall_is_the_share_of_episodes_that_get_no_further_than_the_logs():
    data, idle, won = logs("corridor"), record(Corridor(), always(a=0, b=0), 3), record(Corridor(), walk_right, 1)
    assert [shortfall(played, data) for played in (idle, won, Dataset.join([idle, won]))] == [1, 0, 0.75]
    assert shortfall(replace(idle, rewards=idle.rewards + 1), data) == 0  # no success, but more than any log
    assert shortfall(idle, logs("navigation", 30)) == 0  # dense rewards


@pytest.mark.parametrize(("mode", "kept"), [("invariant", 1 - 0.5 * 0.75), ("paper", 1)])
def test_reliance_shrinks_the_bootstrap_by_the_shortfall(mode, kept, unfused, brief_potentials):
    found = []

    def look(agent):
        batch = agent.replay.sample(64)
        for share in (0.0, 0.75):
            agent.replay.shortfall.fill_(share)
            torch.manual_seed(0)
            found.append(agent.targets(batch) - batch.rewards)

    midway("corridor", look, gate="open", mode=mode)
    assert found[0].abs().max() > 0.01
    torch.testing.assert_close(found[1], kept * found[0])


@pytest.mark.parametrize(
    ("changes", "relies"), [({}, True), ({"features": "value"}, False), ({"gate": "threshold"}, False)]
)
def test_it_relies_only_on_steps_to_go_and_only_while_they_shape(changes, relies, monkeypatch, brief_potentials):
    monkeypatch.setattr("marl_wm_agents.imagined_replay.shortfall", lambda *_: 1.0)
    found = []
    midway("corridor", lambda agent: found.append(float(agent.replay.shortfall)), **{"gate": "open"} | changes)
    assert found == [relies]


def test_shaping_fades_while_the_agent_beats_the_logs_and_returns_when_it_does_not(
    monkeypatch, unfused, brief_potentials
):
    data, shares, found = logs("corridor", 30), iter([0.8, 0.5, 0.5, 0.5, 0.9]), []
    monkeypatch.setattr("marl_wm_agents.imagined_replay.shortfall", lambda p, _: 0.8 if p is data else next(shares))

    def look(done):
        if done % 5 == 1:
            replay = agent.replay
            replay.draw = lambda size, length: (torch.arange(size), torch.ones(size, dtype=torch.bool))
            bonuses = replay.sample(16).rewards[:4] - replay.steps.rewards[:4]
            found.append((float(replay.shortfall), float(bonuses.abs().sum())))

    (agent := solar(gate="open", fade=0.5)).learn(data, 25, model=barely_fitted("corridor"), after_update=look)
    relied, paid = np.array(found).T
    assert [row["strength"] for row in agent.history] == [1, 0.5, 0, 0, 0.5]
    np.testing.assert_allclose(relied, [0.8, 0.25, 0, 0, 0.45], rtol=1e-6)
    np.testing.assert_allclose(paid / paid[0], [1, 0.5, 0, 0, 0.5], atol=1e-3)


def test_a_step_is_as_certain_as_the_least_certain_one_before_it():
    rollouts = record(Corridor(), always(a=0, b=0), 2, max_steps=3)
    doubter = SimpleNamespace(spec=rollouts.spec, uncertainty=lambda *_: np.array([0, 0.5, 0.25, 0.25, 0, 1]))
    np.testing.assert_allclose(certainties(rollouts, doubter, 4.0), np.exp([0, -2, -2, -1, -1, -4]))


@pytest.mark.parametrize("recurrent", [False, True])
def test_imagined_steps_count_as_often_as_they_are_certain(recurrent, unfused, brief_potentials):
    counts = []

    def look(agent):
        for certainty in (1.0, 0.25):
            agent.replay.certainties.fill_(certainty)
            batch = agent.replay.sample(4000, agent.config.batch_shape()[1])
            counts.append([(batch.valid & (batch.logged == logged)).sum() for logged in (True, False)])

    midway("corridor", look, doubt=1.0, recurrent=recurrent)
    np.testing.assert_allclose(np.divide(counts[1], counts[0]), [1, 0.25], atol=0.06)


def test_a_probe_depends_on_its_weights_and_leaves_no_trace():
    scores = []

    def look(agent):
        before, stream, count = weights(agent), torch.get_rng_state(), len(agent.search.weights)
        scores.extend(agent._probe(1, np.full(count, weight)) for weight in (0.0, 1.0, 0.0))
        assert torch.equal(weights(agent), before) and torch.equal(torch.get_rng_state(), stream)

    midway("navigation", look, gate="open", probe_updates=20, probe_episodes=8, learning_rate=1.0)
    assert np.array_equal(scores[0], scores[2]) and not np.array_equal(scores[0], scores[1])


def test_probes_count_among_the_updates_and_take_at_most_a_quarter(monkeypatch, brief_potentials):
    monkeypatch.setattr(PlateauGate, "on_plateau", True)
    taken, update = [], SOLAR.update
    monkeypatch.setattr(SOLAR, "update", lambda *given: taken.append(1) or update(*given))
    agent = solar(**PROBING).learn(logs("corridor", 30), model=barely_fitted("corridor"))
    assert len(taken) == agent.updates_done == 130 and agent.history[-1]["probe_updates"] == 32


def test_a_run_resumes_bit_for_bit_amid_its_probes_and_draws_figure_5(tmp_path, monkeypatch):
    monkeypatch.setattr(PlateauGate, "on_plateau", True)
    monkeypatch.setattr(WeightSearch, "_beyond_noise", lambda *_: True)
    # Whether probes this short differ at all is a matter of rounding, so the first weight is given a worth.
    probe = SOLAR._probe
    monkeypatch.setattr(SOLAR, "_probe", lambda self, seed, mix: probe(self, seed, mix) + mix[0])
    options = PROBING | {"search_after": 20, "learning_rate": 0.1, "weight": 0.5, "updates": 210}
    data, fitted = logs("navigation", 30), barely_fitted("navigation")
    unbroken = solar(**options).learn(data, model=fitted)

    def interrupt(done):
        if done == 101:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        solar(**options).learn(data, model=fitted, run=Run(tmp_path, checkpoint_seconds=0), after_update=interrupt)
    resumed = solar(**options).learn(data, model=fitted, run=tmp_path)
    assert torch.equal(weights(resumed), weights(unbroken)) and resumed.history == unbroken.history
    assert resumed.history[0]["weights"] != resumed.history[-1]["weights"]
    assert imread(tmp_path / "shaping.png").std() > 0


def test_a_saved_agent_keeps_its_history_and_goes_on_from_its_weights(tmp_path):
    data, fitted = logs("navigation", 30), barely_fitted("navigation")
    agent = solar(features="proximity").learn(data, 6, model=fitted)
    agent.history[-1]["weights"]["proximity"] = 0.75
    agent.save(tmp_path / "agent.safetensors")
    loaded = load_agent(tmp_path / "agent.safetensors")
    assert (
        isinstance(loaded, SOLAR) and loaded.history == agent.history and asdict(loaded.config) == asdict(agent.config)
    )
    last = loaded.learn(data, 1, model=fitted).history[-1]
    assert (last["update"], last["weights"]) == (6, {"proximity": 0.75})


def test_without_a_model_it_fits_one(tmp_path, brief_potentials):
    solar().learn(logs("corridor", 30), 2, run=tmp_path)
    assert {"rewards", "SOLAR"} <= {row["stage"] for row in Run(tmp_path).metrics}


def test_it_does_not_depend_on_the_rewards_units():
    data, found = logs("navigation", 30), []
    for unit in (1, 1024):
        scaled = replace(data, rewards=data.rewards * unit)
        agent = solar(gate="open", imagined_share=0).learn(scaled, 10, model=barely_fitted("navigation"))
        found.append(torch.cat([parameter.flatten() for parameter in agent._networks().parameters()]))
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [{"mode": "x"}, {"features": ()}, {"features": "speed"}, {"probe_share": 0.5}, {"doubt": -1}, {"reliance": 2}],
)
def test_bad_settings_are_named(changes):
    with pytest.raises(ConfigError, match=next(iter(changes))):
        SOLARConfig(**changes)
