"""A toy with masks and deaths as a model, shaped, as a stream, and as all three."""

from functools import partial

from fitted import model
from marl_wm_envs import PlateauGate, PotentialShaping, SolarShaping, TaskStream, WorldModelEnv
from toys import Ledge

GAMMA = 0.9


def imagined():
    return WorldModelEnv(model("ledge"))


def shaped(**options):
    return PotentialShaping(Ledge(), sum, GAMMA, **options)


def stream(task=Ledge, steps_per_task=100):
    return TaskStream([task, task], steps_per_task)


def stacked(steps_per_task=100, **options):
    gate = PlateauGate(threshold=100.0, hold=True, training_episodes=4)  # opens after 8 episodes
    return SolarShaping(stream(partial(WorldModelEnv, model("ledge")), steps_per_task), GAMMA, gate=gate, **options)


STACKS = {"model": imagined, "shaped": shaped, "stream": stream, "all three": stacked}
