"""What invariant mode promises, and paper mode does not."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from learning import AsLearner
from marl_wm_envs import ExponentialThrottle, PlateauGate, PotentialShaping, record, shape_dataset
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.uncertainty import state_uncertainty
from toys import Toy, box

STATES, ACTIONS, GAMMA, THROTTLE = 5, 2, 0.9, ExponentialThrottle(2.0)
JOINT = list(product(range(ACTIONS), repeat=2))


class Game(Toy):
    """Random tables. Each agent may die on reaching a state, and the game is its own model, with a random doubt."""

    horizon = 7

    def __init__(self, seed, mortal=True):
        super().__init__([box(0, STATES, 1)] * 2, [spaces.Discrete(ACTIONS)] * 2)
        rng, shape = np.random.default_rng(seed), (STATES, ACTIONS, ACTIONS)
        self.next, self.pay, self.doubt = rng.integers(STATES, size=shape), rng.normal(size=shape), rng.random(shape)
        self.deaths = rng.random((STATES, 2 if mortal else 1)) < np.full(2, 0.2)
        self.phi, self.state_space = 20 * rng.normal(size=STATES), box(0, STATES, 1)
        self.reset()
        self.spec = describe(self)[0]

    def start(self):
        self.cell = int(self.rng.integers(STATES))

    def advance(self, actions):
        place = self.cell, actions.get("a", 0), actions.get("b", 0)
        self.cell = self.next[place]
        return dict.fromkeys(self.names, self.pay[place]), np.array(self.names)[self.deaths[self.cell]]

    def state(self):
        return np.array([self.cell], np.float32)

    def observe(self, agent):
        return self.state()

    def potential(self, state):
        return self.phi[int(state[0])]

    def uncertainty(self, states, observations, masks, alive, actions):
        return self.doubt[states[:, 0].astype(int), *actions.T]

    def options(self):
        return {"gamma": GAMMA, "weight": 0.5, "throttle": THROTTLE, "model": self}

    def scaled_potential(self):
        moment = self.state()[None], np.zeros((1, 2, 1)), np.ones((1, 2, ACTIONS), bool), np.ones((1, 2), bool)
        return 0.5 * THROTTLE(state_uncertainty(self, *moment)[0]) * self.phi[self.cell]


def gaps(seed, bootstraps=True, central=False, mode="invariant"):
    """Discounted bonuses minus gamma^T P_T - P_0, while the gate and the weight change at any moment."""
    game, gate, rng = Game(seed), PlateauGate(threshold=0.0, window=1), np.random.default_rng(seed)
    options = game.options() | {"learner_bootstraps": bootstraps, "central_critic": central, "mode": mode}
    env, found = PotentialShaping(game, game.potential, gate=gate, **options), []
    for episode in range(8):
        env.weight = 0.5
        env.reset(seed=episode)
        is_open, first, sums, step = gate.is_open, game.scaled_potential(), dict.fromkeys([*game.names, "team"], 0.0), 0
        while env.agents:
            gate.update(rng.normal())
            env.weight = 0.5 if mode == "paper" else rng.random()
            _, rewards, _, truncated, infos = env.step({a: rng.integers(ACTIONS) for a in env.agents})
            bonuses = {agent: rewards[agent] - info["raw_reward"] for agent, info in infos.items()}
            for name, bonus in (bonuses | {"team": np.mean(list(bonuses.values()))}).items():
                sums[name] += GAMMA**step * bonus
            step += 1
            kept = {agent: bootstraps and truncated[agent] for agent in rewards if agent not in env.agents}
            kept = kept if not central else {} if env.agents else {"team": any(kept.values())}
            found += [sums[n] - is_open * (GAMMA**step * k * game.scaled_potential() - first) for n, k in kept.items()]
    return np.abs(found)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_an_episodes_discounted_bonus_telescopes(seed, bootstraps, central):
    assert gaps(seed, bootstraps, central).max() < 1e-9


def test_in_paper_mode_it_does_not():
    assert all(gaps(seed, mode="paper").max() > 0.1 for seed in range(10))


def best_actions(data):
    """Of a learner that replays every logged step until its table stands still, and bootstraps at a time limit."""
    now, later = (data.states[data.step_frames + k, 0].astype(int) for k in (0, 1))
    values, counts = np.zeros((2, STATES, len(JOINT)))
    np.add.at(counts, place := (now, data.actions @ [ACTIONS, 1]), 1)
    assert counts.all()
    for _ in range(200):
        targets, values = data.team_rewards + GAMMA * ~data.team_ended * values.max(1)[later], np.zeros_like(values)
        np.add.at(values, place, targets / counts[place])
    return values.argmax(1).tolist()


@cache
def unshaped_logs(seed):
    return record(Game(seed, mortal=False), None, 150, seed)


@pytest.mark.parametrize(("mode", "changed"), [("invariant", range(1)), ("paper", range(12, 21))])
def test_whether_a_replay_learner_finds_other_policies_in_random_games(mode, changed):
    count = 0
    for seed in range(20):
        game, plain = Game(seed, mortal=False), unshaped_logs(seed)
        played = record(AsLearner(PotentialShaping(game, game.potential, mode=mode, **game.options())), None, 150, seed)
        relabelled = shape_dataset(plain, game.potential, mode=mode, **game.options())
        np.testing.assert_allclose(relabelled.rewards, played.rewards, atol=1e-4)
        assert abs(played.rewards - plain.rewards).max() > 1
        count += best_actions(played) != best_actions(plain)
    assert count in changed


@pytest.mark.parametrize(("bootstraps", "central"), list(product([True, False], repeat=2)))
def test_logs_are_shaped_as_the_wrapper_shapes_them_through_deaths(bootstraps, central):
    for seed in range(5):
        game = Game(seed)
        options = game.options() | {"learner_bootstraps": bootstraps, "central_critic": central}
        played = record(AsLearner(PotentialShaping(game, game.potential, **options)), None, 30, seed)
        relabelled = shape_dataset(record(game, None, 30, seed), game.potential, **options)
        np.testing.assert_allclose(relabelled.rewards, played.rewards, atol=1e-4)
