"""Robots whose limbs are agents, on gymnasium-robotics' MAMuJoCo."""

from typing import Any

import numpy as np

from marl_wm_envs.core.rendering import PALETTE, SIZE
from marl_wm_envs.tasks.base import Outcome, TeamTask
from marl_wm_envs.tasks.robot_models import Robot, build_simulator, robot_spec

CAMERA = np.array([(1, 0.3, 0), (0, -0.6, -0.8)])  # from the world's axes to a picture's columns and rows
SPHERE, CAPSULE = 2, 3  # MuJoCo's geom types


class Limbs(TeamTask):
    """For the Ant, info's `velocity` is that of the torso in the rewarded direction."""

    def __init__(self, robot: Robot, render_mode: str | None = None) -> None:
        self._robot, self._simulator = robot, build_simulator(robot)
        spec = robot_spec(robot, self._simulator)
        self._simulator.single_agent_env.np_random = np.random.default_rng()  # describing it took a seed
        view = np.zeros((2, spec.state_size + sum(spec.observation_sizes)))
        super().__init__(spec, view, render_mode, *["velocity"] * robot.is_ant)

    def _restart(self, seed: int | None) -> None:
        self._seen = self._simulator.reset(seed=seed)[0]

    def _advance(self, actions: np.ndarray) -> Outcome:
        self._seen, rewards, terminated, _, infos = self._simulator.step(dict(zip(self.agents, actions, strict=True)))
        reward, info = float(rewards["agent_0"]), infos["agent_0"]
        if self._robot.is_ant:
            x, y = self._robot.direction
            self.facts["velocity"] = float(x * info["x_velocity"] + y * info["y_velocity"])
            reward += self.facts["velocity"] - float(info["reward_forward"])
        return Outcome(reward, bool(terminated["agent_0"]))

    def _observations(self) -> list[np.ndarray]:
        return list(self._seen.values())

    def _state(self) -> np.ndarray:
        return self._simulator.state().astype(np.float32)

    def _draw(self) -> np.ndarray:
        """A stick figure, which needs no OpenGL."""
        model, data = self._simulator.single_agent_env.model, self._simulator.single_agent_env.data
        shown = np.flatnonzero((model.geom_bodyid > 0) & np.isin(model.geom_type, (SPHERE, CAPSULE)))
        radii, lengths = model.geom_size[shown, 0], model.geom_size[shown, 1] * (model.geom_type[shown] == CAPSULE)
        centres = (data.geom_xpos[shown] - data.geom_xpos[shown].mean(0)) @ CAMERA.T
        axes = data.geom_xmat[shown].reshape(-1, 3, 3)[:, :, 2] @ CAMERA.T * lengths[:, None]
        span = 1.2 * (abs(centres).max(1) + lengths + radii).max()
        pixels = np.stack(np.meshgrid(*[np.linspace(-span, span, SIZE)] * 2), -1)
        picture = np.full((SIZE, SIZE, 3), 245, np.uint8)
        for centre, axis, radius, part in zip(centres, axes, radii, model.geom_bodyid[shown], strict=True):
            along = np.clip((pixels - centre) @ axis / (axis @ axis + 1e-12), -1, 1)
            inside = np.square(pixels - centre - along[..., None] * axis).sum(-1) <= radius**2
            picture[inside] = PALETTE[part % len(PALETTE)]
        return picture

    # The simulator pickles its constructor's arguments alone, which would lose the changed dynamics and the episode.
    def __getstate__(self) -> tuple[dict[str, Any], Any, np.random.Generator]:
        body = self._simulator.single_agent_env
        return self.__dict__ | {"_simulator": None}, body.data, body.np_random

    def __setstate__(self, state: tuple[dict[str, Any], Any, np.random.Generator]) -> None:
        from mujoco import mj_copyData

        self.__dict__.update(state[0])
        self._simulator = build_simulator(self._robot)
        body = self._simulator.single_agent_env
        mj_copyData(body.data, body.model, state[1])
        body.np_random = state[2]
