"""COMAD's advice, the moves of old tasks, and play without the index."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fitted import always
from marl_wm_agents import COMAD, OWL, COMADConfig, FineTuning, OMIGAConfig, load_agent, run_stream
from marl_wm_agents.continual.kept import OPENING, PIECE, excerpt
from marl_wm_agents.continual.recognition import Neighbours, Outcomes
from marl_wm_envs import Dataset, Layout, Run, Slot, evaluate, record
from signals import SMALL, Signal, along
from toys import Toy, box

FAST = SMALL | {"updates": 250, "learning_rate": 0.01}


def new(**changes):
    return COMAD(COMADConfig(**FAST | changes), device="cpu")


def battle(enemies, steps, pick=np.argmin, seed=0):
    """Action j aims at enemy j, and the logged one is the `pick` of their healths."""
    rng, names = np.random.default_rng([enemies, seed]), [f"enemy_{j}" for j in range(enemies)]
    health = rng.random((steps, 1, enemies))
    slots = [Slot("agent_0", "self", "mood"), *(Slot(name, "enemy", "health") for name in names)]
    return Dataset.from_arrays(
        observations=np.concatenate([rng.random((steps, 1, 1)), health], 2),
        actions=1 + pick(health, 2),
        rewards=np.ones(steps),
        terminated=np.ones(steps, bool),
        action_space=spaces.Discrete(1 + enemies),
        layout=Layout({"agent_0": slots}, targets={"agent_0": dict(enumerate(names, 1))}),
    )


def accuracy(policy, data):
    return (policy.act_batch(data.observations, data.masks)[data.step_frames] == data.actions).mean()


def test_a_head_of_a_smaller_battle_advises_a_larger_one_only_if_they_agree():
    first = new(width=16, history=0).learn(battle(2, 500))
    agrees, opposes = (first.policy().learn(battle(4, 300, pick)) for pick in (np.argmin, np.argmax))
    assert agrees.reusabilities[1][0] > 0.6 > 0.1 > opposes.reusabilities[1][0]
    assert (agrees.heads, opposes.heads, len(agrees.networks.heads)) == ([0, 0], [0, 1], 1)
    for agent, pick in ((agrees, np.argmin), (opposes, np.argmax)):
        assert accuracy(agent.policy(0, greedy=True), battle(2, 200, seed=1)) > 0.9
        assert accuracy(agent.policy(1, greedy=True), battle(4, 200, pick, seed=1)) > 0.8


def cued(cues, steps):
    """One step, in which the right action is the cue that is shown."""
    shown = np.resize(cues, steps)
    arrays = {"observations": np.eye(3)[shown][:, None], "actions": shown[:, None], "rewards": np.ones(steps)}
    return Dataset.from_arrays(**arrays, terminated=np.ones(steps, bool), action_space=spaces.Discrete(3))


def test_advice_keeps_what_a_later_tasks_logs_do_not_show():
    def last_task(guidance):
        agent = new(guidance=guidance, history=0).learn(cued([0, 1], 200)).learn(cued([1, 2], 200))
        return accuracy(agent.learn(cued([2], 200)).policy(), cued([0, 1, 2], 300))

    assert last_task(1.0) > 0.9 > 0.7 > last_task(0.0)


def test_tasks_that_look_alike_and_conflict_keep_apart_and_one_that_returns_joins_its_own(tmp_path):
    result = run_stream(agent := new(), **along(0, 1, 0), evaluations=1, out=tmp_path)
    assert agent.reusabilities[1] == [0] and agent.reusabilities[2][0] > 0.9 and agent.reusabilities[2][1] == 0
    assert result.heads == [0, 1, 0] and min(result.scores[-1]) > 85 and min(result.unlabelled_scores) > 85
    assert result.scores[1][1] == result.scores[2][1]  # a head that nothing moved to is untouched
    assert run_stream(new(), **along(0, 1, 0), evaluations=1, out=tmp_path).summary() == result.summary()


def test_scarce_logs_get_advice_but_take_over_no_task():
    agent = new(history=0).learn(cued([0, 1], 200)).learn(cued([1, 2], 20))
    assert agent.heads == [0, 1] and accuracy(agent.policy(), cued([0, 1, 2], 300)) > 0.9


class Rollouts:
    """Stands for a world model in which the later of two agents is better by `gain`."""

    def __init__(self, gain):
        self.gain = gain

    def rollout(self, start, policy, horizon, episodes, seed):
        return SimpleNamespace(returns=np.full(episodes, self.gain * policy.heads[0]))


@pytest.mark.parametrize(("gain", "heads"), [(1.0, [0, 0]), (-1.0, [0, 1])])
def test_a_tasks_model_decides_whether_it_moves(gain, heads, monkeypatch):
    monkeypatch.setattr("marl_wm_agents.algorithms.omiga.check_model", lambda *_: None)
    agent = new(history=0).learn(cued([0, 1], 200))
    assert agent.learn(cued([1, 2], 200), old_models=[Rollouts(gain)]).heads == heads


def test_a_runs_last_agent_has_made_its_moves(tmp_path):
    agent = new().learn(cued([0, 1], 200)).learn(cued([1, 2], 200), run=Run(tmp_path))
    assert load_agent(tmp_path / "checkpoints" / "agent.safetensors").heads == agent.heads == [0, 0]


class Lever(Toy):
    """Nothing that is seen tells which of the two levers pays."""

    def __init__(self, paying):
        super().__init__([box(0, 1, 1) for _ in self.names], [spaces.Discrete(2) for _ in self.names])
        self.paying = paying

    def start(self):
        pass

    def advance(self, actions):
        paid = np.mean([actions[agent] == self.paying for agent in self.names]) + 0.05 * self.rng.normal()
        return dict.fromkeys(self.names, paid), self.names if self.steps == 3 else ()

    def observe(self, agent):
        return self.rng.random(1, np.float32)


@cache
def lever_agent():
    agent = new(gamma=0.0)
    for paying in (0, 1):
        agent.learn(record(Lever(paying), None, 150, seed=0))
    return agent


def test_rewards_alone_find_the_task_across_episodes_and_again_after_it_changes():
    agent = lever_agent()
    finder = agent.policy_without_index(agent.spec)
    for task in (1, 0, 1):
        told = evaluate(Lever(task), agent.policy(task), 10).mean
        assert evaluate(Lever(task), agent.policy(1 - task), 10).mean < told / 4
        evaluate(Lever(task), finder, 5)
        assert finder.task == task and evaluate(Lever(task), finder, 10).mean == told
    finder.forget()
    assert finder.task == 0
    record(Lever(1), finder, 2, seed=0)
    assert finder.task == 1


class Safe(Lever):
    """Three turns of the right dial open it. If it is `guarded`, an episode ends after three steps in any case."""

    horizon = 20

    def __init__(self, paying, guarded=False):
        Toy.__init__(self, [box(0, 1, 1) for _ in self.names], [spaces.Discrete(3) for _ in self.names])
        self.paying, self.guarded = paying, guarded

    def start(self):
        self.turns = 0

    def advance(self, actions):
        self.turns += set(actions.values()) == {self.paying}
        over = self.turns == 3 or (self.guarded and self.steps == 2)
        return dict.fromkeys(self.names, self.turns == 3), self.names if over else ()


def test_with_rare_pay_it_tries_the_next_head_when_pay_is_overdue_or_an_episode_has_none():
    agent = new()
    for dial in range(3):
        agent.learn(record(Safe(dial), always(a=dial, b=dial), 30, seed=0))
    finder = agent.policy_without_index(agent.spec)
    assert evaluate(Safe(2), finder, 2).lengths.tolist() == [5 + 5 + 3, 3]
    finder.forget()
    assert evaluate(Safe(2, guarded=True), finder, 4).returns.tolist() == [0, 0, 1, 1]


def test_the_first_state_outweighs_what_earlier_episodes_suggested():
    run_stream(agent := new(), **along(0, 1), evaluations=1)
    playing = [Signal(False)]
    finder = agent.policy_without_index(agent.spec, lambda: playing[0].state())
    evaluate(playing[0], finder, 30)
    playing[0] = Signal(True)
    assert evaluate(playing[0], finder, 1).mean == evaluate(playing[0], agent.policy(1), 1).mean > 0.9
    seen = {name: np.ones(1) for name in Signal.names}
    assert [agent.identify(agent.spec, state, seen) for state in (np.array([1, 0]), np.array([1, 1]), None)] == [
        0,
        1,
        0,
    ]


def test_strangeness_is_a_distance_in_usual_gaps_and_a_changed_constant_adds_two():
    known = np.array([[0.0, 7], [2, 7]])  # a standard deviation of 1, and a gap of 2
    found = Neighbours(known, np.arange(2)).strangeness(np.array([[2.0, 7], [5, 7], [8, 7], [2, 7.1]]))
    assert found.tolist() == pytest.approx([0, 1, 2, 2])


def test_a_reward_that_few_inputs_explain_is_known_far_from_the_kept_steps():
    rng = np.random.default_rng(0)
    situations = [rng.normal(size=(200, 60)) + shift for shift in (3, -3)]
    outcomes = Outcomes([(rows, rows[:, [task]]) for task, rows in enumerate(situations)])
    elsewhere = situations[1][:20]
    fits = outcomes.log_likelihoods(elsewhere, elsewhere[:, :1])[..., 0]
    assert (fits[0] > fits[1]).mean() > 0.9


def test_an_excerpt_of_long_episodes_is_short_and_holds_their_openings():
    ages = np.tile(np.arange(320.0), 20)
    data = Dataset.from_arrays(
        observations=ages[:, None, None], actions=np.zeros((6400, 1), int), rewards=ages, terminated=ages == 319
    )
    kept = excerpt(data, 10 * PIECE, 0)
    firsts = kept.observations[kept.first_frames, 0, 0]
    assert kept.n_transitions == 10 * PIECE and ((firsts == 0) == (kept.blocks == OPENING)).all()
    assert 5 <= (firsts == 0).sum() < 10


def test_passes_shorten_and_slow_a_later_task_only():
    agent, moves = FineTuning(OMIGAConfig(**SMALL, passes=1.0), device="cpu"), []
    for _ in range(2):
        agent.learn(cued([0, 1], 200), 100, after_update=lambda _: moves.append(agent.optimiser.done))
    # 200 steps are 1/16 of 100 batches of 32, so it takes a quarter of the updates.
    assert (moves[99], moves[-1]) == (100, 25)


def test_owls_new_head_starts_from_the_last():
    agent = OWL(OMIGAConfig(**SMALL, learning_rate=0.0), device="cpu").learn(cued([0], 9)).learn(cued([1], 9))
    assert all(map(torch.equal, *(head.parameters() for head in agent.networks.heads)))
