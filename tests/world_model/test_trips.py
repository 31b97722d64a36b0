"""An ending that the logs show only twice is still learned, if it is a limit on a feature."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fitted import always, tiny
from marl_wm_envs import Dataset, WorldModel
from marl_wm_envs.world_model.frames import FrameFormat
from marl_wm_envs.world_model.support import Support
from marl_wm_envs.world_model.trips import Trips

STEPS, PENALTY = 10, -20.0


def boiler_logs(last=(12.0, 13.0), hottest=10.0, episodes=100, sign=1):
    """The temperature follows the action. Steps cost 1, and the first episodes end at the temperatures `last`."""
    rng = np.random.default_rng(0)
    wanted = rng.uniform(0, 10, (episodes, STEPS))
    wanted[-1, 0], wanted[: len(last), -1] = hottest, last
    ended = np.zeros(wanted.shape, bool)
    ended[: len(last), -1] = True
    heat = sign * np.column_stack([np.full(episodes, 5.0), wanted]).astype("f")
    return Dataset.from_arrays(
        observations=heat[:, :-1].reshape(-1, 1, 1),
        next_observations=heat[:, 1:].reshape(-1, 1, 1),
        actions=wanted.astype("f").reshape(-1, 1, 1),
        rewards=np.where(ended, PENALTY, -1.0).ravel(),
        terminated=ended.ravel(),
        episode_ids=np.repeat(np.arange(episodes), STEPS),
        action_space=spaces.Box(0, 15, (1,)),
    )


def fitted(data):
    format, rows = FrameFormat(data.spec), np.arange(data.n_transitions)
    return Trips.fit(format, data, rows), Support.fit(format, data, rows)


@pytest.mark.parametrize(("sign", "limits"), [(1, [11, np.inf]), (-1, [np.inf, 11])])
def test_the_limit_lies_halfway_to_the_nearest_ending(sign, limits):
    trips, _ = fitted(boiler_logs(sign=sign))
    assert trips.limits[:, 0].tolist() == limits and trips.rewards.tolist() == [PENALTY]


@pytest.mark.parametrize(
    "changes",
    [
        {"last": (12.0,)},
        {"last": (12.0, 5.0)},  # only one is extreme
        {"hottest": 12.5},  # an episode went on beyond the first
        {"episodes": 4},  # two sides, and one pair in 780
        {"last": np.linspace(12, 13, 8)},
    ],
)
def test_weak_evidence_sets_no_limit_and_many_endings_need_none(changes):
    assert not fitted(boiler_logs(**changes))[0].exist


@pytest.mark.parametrize(
    ("changes", "limit"),
    [({"last": ()}, 11), ({"last": (), "hottest": 14.0}, np.inf), ({"last": (14.0, 15.0)}, 12)],
)
def test_a_limit_stands_unless_other_logs_went_on_beyond_it(changes, limit):
    both = fitted(boiler_logs()), fitted(boiler_logs(**changes))
    for (trips, support), others in (both, both[::-1]):
        assert trips.joined(support, *others).limits[:, 0].tolist() == [limit, np.inf]


@pytest.mark.parametrize("dynamics", ["ensemble", "latent"])
def test_an_episode_ends_beyond_the_limit_and_pays_for_it(dynamics, tmp_path):
    WorldModel.fit(boiler_logs(), tiny(updates=20), dynamics=dynamics, device="cpu").save(tmp_path / "model")
    model = WorldModel.load(tmp_path / "model", "cpu")
    hot, mild = (model.rollout(None, always(agent_0=np.float32([heat])), 3, 200) for heat in (11.5, 5))
    assert (hot.lengths == 1).all() and hot.terminated[:, 0].all() and not hot.truncated.any()
    assert hot.returns.mean() < 0.9 * PENALTY
    assert (mild.lengths == 3).mean() > 0.9


def test_an_update_keeps_the_limit():
    model = WorldModel.fit(boiler_logs(), tiny(updates=20), dynamics="latent", device="cpu")
    limits = model.update(boiler_logs(last=()))._provenance.trips.limits
    assert torch.equal(limits, model._provenance.trips.limits) and limits[0, 0] == 11
