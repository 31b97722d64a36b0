"""The plain network that `compare` uses as a rival, on two carts whose speeds are not logged."""

from functools import cache

import numpy as np
import pytest

from marl_wm_envs import Dataset, WorldModel
from marl_wm_envs.world_model.dynamics.autoregressive import Autoregressive, AutoregressiveConfig

STEPS, ENDING = 12, 0.1


@cache
def fitted():
    """A push adds to the speed, which is the reward. Both carts stop together, by chance."""
    rng = np.random.default_rng(0)
    pushes = rng.uniform(-1, 1, (600, STEPS, 2, 1))
    speeds = pushes.cumsum(1)
    places, ended = speeds.cumsum(1), rng.random((600, STEPS)) < ENDING
    taken = ended.cumsum(1) - ended == 0
    arrays = {"observations": places - speeds, "next_observations": places, "actions": pushes}
    arrays |= {"rewards": speeds[..., 0], "terminated": ended}
    data = Dataset.from_arrays(**{name: part[taken] for name, part in arrays.items()}, episode_ids=taken.nonzero()[0])
    return WorldModel.fit(data, AutoregressiveConfig(), dynamics=Autoregressive, device="cpu"), data


def pushing(force):
    return lambda observations, infos: {agent: np.float32([force]) for agent in observations}


def test_it_remembers_a_speed_that_only_earlier_steps_show():
    played = fitted()[0].rollout(None, pushing(0.4), 4, 200)
    whole = played.taken.all(1)
    np.testing.assert_allclose(played.observations[whole, 1:, :, 0].mean((0, 2)), [0.4, 1.2, 2.4, 4.0], atol=0.3)


def test_a_logged_start_brings_its_speed_along():
    model, data = fitted()
    rows = np.flatnonzero(data.step_ages == 5)
    episode, speeds = max(zip(data.step_episodes[rows], data.rewards[rows - 1], strict=True), key=lambda p: p[1][0])
    moves = np.diff(model.rollout(data.at(episode, 5), pushing(0), 1, 200).observations[..., 0], axis=1)
    assert speeds[0] > 2 and moves.mean((0, 1)) == pytest.approx(speeds, abs=0.3)


def test_the_team_ends_as_one_at_the_logged_rate():
    alive = fitted()[0].rollout(None, None, 3, 2000).alive[:, -1]
    assert alive.mean() == pytest.approx((1 - ENDING) ** 3, abs=0.06) and (alive[:, 0] == alive[:, 1]).mean() > 0.95


def test_a_kept_one_plays_as_before(tmp_path):
    (model := fitted()[0]).save(path := tmp_path / "rival.safetensors")
    loaded = WorldModel.load(path, "cpu", dynamics=Autoregressive)
    np.testing.assert_array_equal(*(each.rollout(None, None, 5, 8).observations for each in (model, loaded)))
