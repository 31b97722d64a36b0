"""A scripted gait for the four-legged Ant, in any direction. tools/search_gait.py found its weights."""

import numpy as np

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.robot_models import Robot, robot_spec

WEIGHTS = "gait_weights.json"
ANGLES = np.radians([45, 135, 225, 315])
RADIAL, TANGENT = np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), np.stack([-np.sin(ANGLES), np.cos(ANGLES)], 1)
DOWN = np.array([1, -1, -1, 1])  # the sign of each ankle that lowers its foot
LEGS = np.arange(4)
# The columns in which each leg sees the next hip anticlockwise, the opposite one, and the previous one.
HIPS = np.array([(4, 5, 6), (5, 6, 4), (6, 4, 5), (4, 5, 6)])
EVEN, ODD = 9, 8


def stride(weights: np.ndarray, observations: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """`weights` [..., 3, cues], `observations` [..., 4, 18] and `direction` [2] to torques [..., 4, 2].

    All legs follow one linear law in their own frame. Cues are even or odd under a mirror along the leg, and so are
    the ankle and the hip, which halves the number of weights.
    """
    ankle, ankle_speed, hip, hip_speed = np.moveaxis(observations[..., :4], -1, 0)
    after, opposite, before = np.moveaxis(observations[..., LEGS[:, None], HIPS], -1, 0)
    height, w, x, y, z = np.moveaxis(observations[..., 7:12], -1, 0)
    velocity, spin = observations[..., 12:15], observations[..., 15:18]
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)) + ANGLES
    outward, sideways = np.stack([np.cos(yaw), np.sin(yaw)], -1), np.stack([-np.sin(yaw), np.cos(yaw)], -1)
    tilt = np.stack([2 * (x * z - w * y), 2 * (y * z + w * x)], -1)

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a[..., :2] * b).sum(-1)

    even = [np.ones_like(hip), 3 * (DOWN * ankle - 0.87), DOWN * ankle_speed / 3, 5 * (height - 0.55), after - before]
    even += [3 * dot(tilt, RADIAL), dot(velocity, outward) / 2, velocity[..., 2], dot(spin, TANGENT) / 2]
    odd = [2 * hip, hip_speed / 3, 2 * opposite, after + before]
    odd += [3 * dot(tilt, TANGENT), dot(velocity, sideways) / 2, dot(spin, RADIAL) / 2, spin[..., 2] / 2]
    ahead, aside = (outward @ direction)[..., None], (sideways @ direction)[..., None]
    always, forward, lateral = (weights[..., None, row, :] * np.stack(even + odd, -1) for row in range(3))
    straight, crossed = always + ahead * forward, aside * lateral
    hips = straight[..., EVEN:].sum(-1) + crossed[..., :EVEN].sum(-1)
    ankles = straight[..., :EVEN].sum(-1) + crossed[..., EVEN:].sum(-1)
    return np.clip(np.stack([hips, DOWN * ankles], -1), -1, 1).astype(np.float32)


class AntGait(BatchPolicy):
    def __init__(self, robot: Robot) -> None:
        if robot.partition != "ant-4x2" or robot.contacts:
            raise ConfigError(f"{robot.name} has no scripted policy: only mamujoco/ant-4x2 without contacts has one")
        super().__init__(robot_spec(robot))
        self.weights, self.direction = np.array(read_json(WEIGHTS)[robot.partition]), np.array(robot.direction)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return stride(self.weights, observations, self.direction)
