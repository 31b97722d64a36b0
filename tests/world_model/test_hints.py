"""Logs of a controller that sees more than they show."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from latent_logs import Holding, fit, logged
from marl_wm_envs import TaskSpec
from marl_wm_envs.world_model.dynamics.latent.hints import exploration_limit
from marl_wm_envs.world_model.dynamics.latent.proposals import bent_axes
from marl_wm_envs.world_model.frames import FrameFormat


def chases(exploration, seed, episodes=300, steps=20):
    """A target drifts on its own. The chaser's two ways towards it differ by a drift that no sensor shows yet."""
    rng = np.random.default_rng(seed)
    drifts, side = rng.normal(size=(episodes, steps)), rng.integers(2, size=(episodes, 1))
    planned = 2 * side + (drifts > 0)
    actions = np.where(rng.random(planned.shape) < exploration, rng.integers(4, size=planned.shape), planned)
    moves = np.stack([0.1 * drifts, 0.1 * (2 * (actions % 2) - 1)], 2)
    places = np.pad(moves, ((0, 0), (1, 0), (0, 0))).cumsum(1) + rng.normal(size=(episodes, 1, 2))
    seen = np.dstack([places + rng.normal(0, 0.05, places.shape), np.repeat(side, steps + 1, 1)])
    return logged(seen[:, :, None], actions[..., None], places[:, 1:, :1], spaces.Discrete(4))


@pytest.mark.parametrize("seed", [0, 1])
def test_an_action_is_not_credited_with_what_the_logger_saw_coming(seed):
    """Plain regression has the actions move the target by 0.1 * 2 * 0.8 * 0.7 a step, or 1.1 in all."""
    model = fit(chases(0.3, seed), updates=800)
    left, right = (model.rollout(None, Holding(model.spec, action), 10, 500).states[:, -1] for action in (0, 1))
    assert (right - left).mean(0)[:2] == pytest.approx([0, 2], abs=0.4)
    assert "exploratory" in model.dynamics.description


def test_exploration_is_a_floor_under_the_unlikeliest_actions():
    chances, generator = torch.linspace(0, 1, 100_000), torch.Generator().manual_seed(0)

    def limit(rates):
        return exploration_limit(chances, torch.bernoulli(rates, generator=generator))

    assert limit(torch.where(chances > 0.5, chances, 0.1)) == pytest.approx(0.5, abs=0.001)
    assert limit(chances) is limit(chances * (chances > 0.5)) is limit(0 * chances + 0.3) is None


def test_a_wall_is_found_on_the_sum_of_a_place_and_an_offset():
    frames, box = np.random.default_rng(0).normal(size=(1000, 5)), spaces.Box(-np.inf, np.inf, (5,))
    spec = TaskSpec(("a",), {"a": box}, {"a": spaces.Box(-1, 1, (1,))}, box, 5, state_is_observations=True)
    place = torch.from_numpy(frames[:, [1]] + frames[:, [3]]).float()
    (((axis,),), *_) = bent_axes(FrameFormat(spec), frames, place - place.clamp(-1.5, 1.5))
    assert axis.terms == ((1, 1.0), (3, 1.0))
