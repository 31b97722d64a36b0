"""A few wild continuous actions are kept as logged, stretch no Box, and are not learned."""

import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_envs import DataError, Dataset
from marl_wm_envs.data.wild import tame_steps
from units import cart_arrays

BOX = spaces.Box(-1, 1, (1,))


def with_actions(rows, value):
    logs = cart_arrays()
    logs["actions"][rows, 1] = value
    return logs


@pytest.mark.parametrize("space", [None, BOX], ids=["inferred", "declared"])
@pytest.mark.parametrize(("rows", "value"), [([77], -999), ([5, 900, 1503], 1e9), (list(range(40, 60)), -999)])
def test_wild_actions_are_kept_outside_the_box_and_their_steps_are_skipped(rows, value, space, tmp_path):
    Dataset.from_arrays(**with_actions(rows, value), action_space=space).save(tmp_path / "logs.h5")
    data = Dataset.load(tmp_path / "logs.h5")
    assert np.allclose(data.spec.action_bounds[:, :, 0].T, [-1, 1], atol=0.01)
    assert (data.actions[rows, 1] == value).all() and np.flatnonzero(~tame_steps(data)).tolist() == rows
    assert value in Dataset.join([data.select([rows[0] // 20]), data.select([99])]).actions


def test_a_wild_setting_among_whole_ones_is_no_index():
    logs = cart_arrays()
    logs["actions"] = 50 * np.round(logs["actions"] + 1)
    logs["actions"][77, 1] = -9999
    assert Dataset.from_arrays(**logs).spec.action_spaces["agent_1"] == spaces.Box(0, 100, (1,))


def test_a_rare_large_action_that_has_a_cause_stays_in_the_box():
    furthest = np.argsort(cart_arrays()["observations"][:, 1, 0])[-6:]
    assert Dataset.from_arrays(**with_actions(furthest, -50)).spec.action_spaces["agent_1"].low == -50


@pytest.mark.parametrize(("rows", "value"), [([77], 1.5), (slice(77, 200), -999)], ids=["near", "many"])
def test_other_actions_outside_a_declared_box_are_refused(rows, value, tmp_path):
    with pytest.raises(DataError, match=r"row 77, episode 3, step 17: .* of agent_1 is out of range"):
        Dataset.from_arrays(**with_actions(rows, value), action_space=BOX)
    logs = with_actions(rows, value)
    Dataset.from_arrays(**logs, action_space=spaces.Box(-999, 999, (1,))).save(tmp_path / "logs.h5")
    with pytest.raises(DataError, match=r"episode 3, step 17: .* of agent_1 is out of range"):
        Dataset.load(tmp_path / "logs.h5", task=Dataset.from_arrays(**cart_arrays(), action_space=BOX).spec)
