"""A gain that the logs only ever claim rightly is not paid from anywhere."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from fitted import always, tiny
from marl_wm_envs import Dataset, WorldModel, report

WALK, OPEN, DOOR = 0, 1, 7


def door_logs(tries):
    """An agent walks to a door and opens it. On the way, it tries in vain with the chance `tries`."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(100):
        place = rng.integers(3)
        while place <= DOOR:
            action = OPEN if place == DOOR or rng.random() < tries else WALK
            rows.append((episode, place, action, place := place + (action == WALK or place == DOOR)))
    ids, before, actions, after = np.transpose(rows)
    return Dataset.from_arrays(
        observations=before[:, None, None],
        next_observations=np.minimum(after, DOOR)[:, None, None],
        actions=actions[:, None],
        rewards=1.0 * (after > DOOR),
        terminated=after > DOOR,
        episode_ids=ids,
        action_space=spaces.Discrete(2),
    )


@pytest.mark.parametrize("tries", [0.0, 0.4])
def test_a_door_opens_only_at_the_door(tries, tmp_path):
    WorldModel.fit(door_logs(tries), tiny(updates=200, members=2), device="cpu").save(tmp_path / "model")
    model = WorldModel.load(tmp_path / "model", "cpu")
    far, near = (model.rollout([place], always(agent_0=OPEN), 1, 50).returns.mean() for place in (2, DOOR))
    assert near > 0.95 and far < 0.15  # the logs' mean reward is 0.14
    codes = [warning.code for warning in report(model, door_logs(tries)).warnings]
    assert ("untested-gain" in codes) == (tries == 0)  # failed tries teach the model itself


def test_a_gain_whose_action_is_legal_only_where_it_works_is_not_in_doubt():
    data = door_logs(0.0)
    masks = np.stack([np.ones_like(data.alive), data.observations[..., 0] == DOOR], 2)
    model = WorldModel.fit(replace(data, masks=masks), tiny(updates=2, members=2), device="cpu")
    assert not model._provenance.preconditions.in_doubt
