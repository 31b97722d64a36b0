"""MAMuJoCo's robots: their settings, their simulators and their specs."""

import logging
import math
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from typing import Any

import numpy as np

from marl_wm_envs.core.errors import ConfigError, check_range
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.tasks.options import Settings, option

PARTITIONS = {
    "ant-4x2": ("Ant", "4x2"),
    "ant-2x4": ("Ant", "2x4"),
    "ant-2x4d": ("Ant", "2x4d"),
    "halfcheetah-2x3": ("HalfCheetah", "2x3"),
    "halfcheetah-6x1": ("HalfCheetah", "6x1"),
    "hopper-3x1": ("Hopper", "3x1"),
    "walker2d-2x3": ("Walker2d", "2x3"),
    "swimmer-2x1": ("Swimmer", "2x1"),
    "reacher-2x1": ("Reacher", "2x1"),
    "pusher-3p": ("Pusher", "3p"),
    "humanoid-9_8": ("Humanoid", "9|8"),
    "humanoidstandup-9_8": ("HumanoidStandup", "9|8"),
    "manysegmentswimmer-10x2": ("ManySegmentSwimmer", "10x2"),
    "manysegmentant-2x3": ("ManySegmentAnt", "2x3"),
}
TORSO = "torso"


@dataclass(frozen=True)
class Robot(Settings):
    """`heading` is the rewarded direction, in degrees anticlockwise from +x. The next three scale the stock values."""

    partition: str
    heading: float = option(0, float)
    mass: float = option(1, float)
    friction: float = option(1, float)
    gravity: float = option(1, float)
    contacts: bool = option(False, bool)

    def __post_init__(self) -> None:
        check_range(-360, 360, heading=self.heading)
        check_range(0.1, 10, mass=self.mass, friction=self.friction, gravity=self.gravity)
        object.__setattr__(self, "heading", self.heading % 360)
        if (self.heading or self.contacts) and not self.is_ant:
            raise ConfigError(f"heading and contacts are options of the Ant, not of {self.stem}")

    @property
    def stem(self) -> str:
        return f"mamujoco/{self.partition}"

    @property
    def is_ant(self) -> bool:
        return PARTITIONS[self.partition][0] == "Ant"

    @property
    def direction(self) -> tuple[float, float]:
        return math.cos(math.radians(self.heading)), math.sin(math.radians(self.heading))


def build_simulator(robot: Robot) -> Any:
    """gymnasium-robotics' ParallelEnv, with the robot's dynamics."""
    mujoco, mamujoco = require("mujoco", "mujoco"), require("gymnasium_robotics", "mujoco").mamujoco_v1
    if mujoco.get_mju_user_warning() is None:  # or it would write MUJOCO_LOG.TXT into the working folder
        mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)
    options: dict[str, Any] = {}
    if robot.is_ant and not robot.contacts:
        options = {"include_cfrc_ext_in_observation": False, "local_categories": [["qpos", "qvel"], ["qpos"]]}
    simulator = mamujoco.parallel_env(*PARTITIONS[robot.partition], **options)
    for joints in (joints for by_distance in simulator.k_dicts for joints in by_distance.values()):
        joints.sort(key=lambda joint: (joint.label, joint.act_ids))  # two of Pusher's share a label, and swap at random
    _map_actions_by_index(simulator)
    simulator.horizon = simulator.single_agent_env.spec.max_episode_steps
    body = simulator.single_agent_env = simulator.single_agent_env.unwrapped  # the adapter keeps the time
    body.model.geom_friction[:, 0] *= robot.friction  # of every geom, since a contact takes the larger of two
    body.model.opt.gravity[:] *= robot.gravity
    if robot.mass != 1:
        body.model.body_mass[:] *= robot.mass
        body.model.body_inertia[:] *= robot.mass
        mujoco.mj_setConst(body.model, body.data)
    return simulator


def _map_actions_by_index(simulator: Any) -> None:
    """Its own mapping checks every joint at every step, which costs as much as the whole adapter. Rows are padded."""
    agents = simulator.possible_agents
    places = np.arange(len(agents) * max(simulator.action_space(agent).shape[0] for agent in agents))
    rows = dict(zip(agents, places.reshape(len(agents), -1), strict=True))
    motors = simulator.map_local_actions_to_global_action(rows).astype(int)
    simulator.map_local_actions_to_global_action = lambda rows: np.concatenate(list(rows.values()), dtype=float)[motors]


def robot_spec(robot: Robot, simulator: Any = None) -> TaskSpec:
    simulator = simulator or build_simulator(robot)
    observations, _ = simulator.reset(seed=0)
    agents = simulator.possible_agents
    return TaskSpec(
        agents,
        {agent: unbounded(len(observations[agent])) for agent in agents},
        {agent: simulator.action_space(agent) for agent in agents},
        unbounded(len(simulator.state())),
        horizon=simulator.horizon,
        layout=_layout(simulator, observations),
        name=robot.name,
        simulator="gymnasium-robotics",
        simulator_version=f"{version('gymnasium-robotics')} with mujoco {version('mujoco')}",
    )


def _layout(simulator: Any, observations: dict[str, np.ndarray]) -> Layout:
    """An agent is its joints, and the torso is the rest. Limbs are mounted differently, so each is a kind."""
    columns, state = simulator.observation_factorization, simulator.state()
    if columns is None or not all(np.array_equal(state[columns[a]], seen) for a, seen in observations.items()):
        return Layout(
            {a: [Slot(a, f"limb of {a}", [f"value_{i}" for i in range(len(seen))])] for a, seen in observations.items()}
        )
    names = _column_names(simulator)

    def view(agent: str) -> list[Slot]:
        others = [other for other in observations if other != agent]
        kinds = {agent: "self", TORSO: TORSO} | {other: f"neighbour_{index}" for index, other in enumerate(others)}
        return _slots([names[column] for column in columns[agent]], kinds)

    kinds = {TORSO: TORSO} | {agent: f"limb of {agent}" for agent in observations}
    return Layout({agent: view(agent) for agent in observations}, _slots(names, kinds))


def _column_names(simulator: Any) -> list[tuple[str, str]]:
    """The entity and feature of each column of the state."""
    body = simulator.single_agent_env
    model, sizes = body.model, body.observation_structure
    parts = [(part, size) for part, size in sizes.items() if not part.startswith("skipped")]
    names = [(TORSO, f"{part}_{index}") for part, size in parts for index in range(size)]
    for agent, motors in zip(simulator.possible_agents, simulator.agent_action_partitions, strict=True):
        for number, motor in enumerate(motors):
            joint = model.actuator_trnid[motor.act_ids, 0]
            names[model.jnt_qposadr[joint] - sizes["skipped_qpos"]] = agent, f"angle_{number}"
            names[sizes["qpos"] + model.jnt_dofadr[joint]] = agent, f"speed_{number}"
    return names


def _slots(names: list[tuple[str, str]], kinds: dict[str, str]) -> list[Slot]:
    # A few observations show a column twice.
    names = [(entity, feature + "'" * names[:i].count((entity, feature))) for i, (entity, feature) in enumerate(names)]
    runs = groupby(names, key=lambda name: name[0])
    return [Slot(entity, kinds[entity], [feature for _, feature in run]) for entity, run in runs]
