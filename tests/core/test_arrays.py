import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_envs import ActionError, DataError, TaskSpec
from marl_wm_envs.core.arrays import pack_actions, pack_observations, unpack_actions, unpack_observations
from toys import box

SPEC = TaskSpec(
    ["lift", "pump"],
    {"lift": spaces.Dict({"floor": spaces.Discrete(9), "action_mask": spaces.MultiBinary(3)}), "pump": box(0, 1, 2)},
    {"lift": spaces.Discrete(3, start=-1), "pump": spaces.Box(np.float32([0, -0.1]), np.float32([np.inf, 0.1]))},
    box(0, 1, 1),
    horizon=5,
)
MASKS = np.array([[1, 1, 0], [0, 0, 0]], bool)
GOOD = {"lift": -1, "pump": [2.0, 0.0]}


def pack(actions, alive=(True, True)):
    return pack_actions(SPEC, actions, np.array(alive), MASKS, "episode 3, step 4")


def test_observations_are_padded_and_come_back():
    packed, masks = pack_observations(SPEC, {"lift": {"floor": 7, "action_mask": [1, 1, 0]}, "pump": [0.5, 1]}, {})
    assert packed.tolist() == [[7, 0], [0.5, 1]] and masks.tolist() == MASKS.tolist()
    observations, infos = unpack_observations(SPEC, packed, masks, [True, True])
    assert observations["lift"]["floor"] == 7 and observations["pump"].tolist() == [0.5, 1]
    assert observations["lift"]["action_mask"].tolist() == infos["lift"]["action_mask"].tolist() == [1, 1, 0]
    assert infos["pump"] == {}


def test_an_absent_agent_has_zeros_and_a_full_mask():
    packed, masks = pack_observations(SPEC, {"pump": [0.5, 1]}, {})
    assert packed[0].tolist() == [0, 0] and masks[0].all()
    assert list(unpack_observations(SPEC, packed, masks, [False, True])[0]) == ["pump"]


@pytest.mark.parametrize("seen", [{"pump": [1, 2, 3]}, {"lift": {"floor": 1, "action_mask": [1]}}, {"lift": {}}])
def test_an_observation_that_does_not_fit_names_its_agent(seen):
    with pytest.raises(DataError, match=f"of {next(iter(seen))} does not fit"):
        pack_observations(SPEC, seen, {})


@pytest.mark.parametrize("lift", [-1, -1.0, np.int8(-1), np.array(-1), np.array([-1.0]), [-1]], ids=repr)
def test_a_whole_number_is_an_action_in_any_form(lift):
    packed = pack(GOOD | {"lift": lift})
    assert packed.tolist() == [[-1, 0], [2, 0]]
    actions = unpack_actions(SPEC, packed, [True, True])
    assert all(SPEC.action_spaces[agent].contains(action) for agent, action in actions.items())


def test_a_float64_action_on_a_float32_bound_is_in_range():
    assert pack(GOOD | {"pump": np.array([0, 0.1 + 1e-8])})[1].tolist() == pytest.approx([0, 0.1])


def test_the_action_of_an_agent_that_has_left_is_ignored():
    assert pack(GOOD | {"lift": 99}, alive=(False, True)).tolist() == [[0, 0], [2, 0]]


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        ({"pump": [0, 0]}, "the action of lift is missing"),
        (GOOD | {"lift": None}, "the action of lift is missing"),
        (GOOD | {"crane": 0}, r"unknown agents \['crane'\]"),
        ([0, 0], "must be a dict by agent, not list"),
        (GOOD | {"lift": 1}, r"the action 1 of lift is illegal under the mask \[1 1 0\]"),
        (GOOD | {"lift": 2}, "the action 2 of lift is out of range"),
        (GOOD | {"lift": -2}, "the action -2 of lift is out of range"),
        (GOOD | {"lift": 0.5}, "not a whole number"),
        (GOOD | {"lift": "up"}, "'up' of lift does not fit"),
        (GOOD | {"pump": [0.0]}, "of pump does not fit"),
        (GOOD | {"pump": [0, np.nan]}, "of pump is NaN"),
        (GOOD | {"pump": [0, 0.11]}, "of pump is out of range"),
        (GOOD | {"pump": [-5, 0]}, "of pump is out of range"),
        (GOOD | {"pump": [1e39, 0]}, "of pump is out of range"),
    ],
)
def test_a_bad_action_is_named_with_its_place(actions, cause):
    with pytest.raises(ActionError, match=f"^episode 3, step 4: .*{cause}"):
        pack(actions)
