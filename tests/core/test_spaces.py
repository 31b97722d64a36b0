import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from marl_wm_envs import SpaceError
from marl_wm_envs.core import spaces as flat
from marl_wm_envs.core.action_codes import check_action_space

NESTED = spaces.Dict(
    [
        ("z", spaces.Discrete(3, start=-1)),
        ("action_mask", spaces.MultiBinary(4)),
        ("a", spaces.Dict({"grid": spaces.Box(0, 9, (2, 2), np.int64)})),
    ]
)
SUPPORTED = [
    spaces.Box(-np.inf, np.inf, (3,)),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 255, (5,), np.uint8),
    spaces.Discrete(4, start=2),
    spaces.MultiDiscrete([2, 5], start=[1, -2]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
    NESTED,
]


@pytest.mark.parametrize("space", SUPPORTED, ids=str)
def test_members_survive_flattening_and_lie_within_the_flat_bounds(space):
    flat.check_observation_space(space, "it")
    space.seed(0)
    low, high = flat.flat_bounds(space)
    for _ in range(10):
        member = space.sample()
        vector = flat.flatten(space, member)
        assert vector.dtype == np.float32 and (low <= vector).all() and (vector <= high).all()
        mask = member["action_mask"] if space is NESTED else None
        assert data_equivalence(flat.unflatten(space, vector, mask), member, exact=True)


@pytest.mark.parametrize("space", SUPPORTED, ids=str)
def test_a_space_survives_json(space):
    restored = flat.from_plain(json.loads(json.dumps(flat.to_plain(space))))
    assert restored == space and repr(restored) == repr(space)


def test_a_dict_flattens_in_its_own_order_without_its_mask():
    member = {"a": {"grid": [[1, 2], [3, 4]]}, "action_mask": [1, 0, 0, 1], "z": -1}
    assert flat.flatten(NESTED, member).tolist() == [-1, 1, 2, 3, 4]
    assert flat.flat_bounds(NESTED).tolist() == [[-1, 0, 0, 0, 0], [1, 9, 9, 9, 9]]


def test_float32_rounding_does_not_leave_a_float64_box():
    space = spaces.Box(0, 0.1, (1,), np.float64)
    assert flat.unflatten(space, flat.flatten(space, [0.1])).tolist() == [0.1]


def test_each_bound_is_widened_by_its_own_size():
    lowest, highest = flat.widened(np.array([[0, -200], [np.inf, 0.5]], np.float32), 0.01)
    assert lowest.tolist() == [-0.01, -202] and highest.tolist() == [np.finfo(np.float32).max, 0.51]


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), "images"),
        (spaces.Box(0, 255, (16, 16), np.uint8), "images"),
        (spaces.Dict({"camera": spaces.Box(0, 1, (3, 16, 16))}), "images"),
        (spaces.Box(0, 1, (4097,)), "4097 features"),
        (spaces.Text(5), "unsupported space"),
        (spaces.Tuple([spaces.Text(5)]), "unsupported space"),
        (spaces.Dict({"action_mask": spaces.MultiBinary(2)}), "no features"),
    ],
)
def test_an_unsupported_observation_space_is_named(space, cause):
    with pytest.raises(SpaceError, match=f"the sensor .*{cause}"):
        flat.check_observation_space(space, "the sensor")


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (spaces.Box(0, 3, (2,), np.int64), "a Box of floats"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Text(5)]), "a Box of floats"),
        (spaces.MultiDiscrete([10**12, 2]), "more than the limit"),
    ],
)
def test_an_unsupported_action_space_is_named(space, cause):
    with pytest.raises(SpaceError, match=f"the motor .*{cause}"):
        check_action_space(space, "the motor")
