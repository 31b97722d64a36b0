"""A toy with masks and deaths as a model, shaped, as a stream, and as all three. And one whose agents end as told."""

from functools import partial

import numpy as np
from gymnasium import spaces

from fitted import model
from marl_wm_envs import PlateauGate, PotentialShaping, SolarShaping, TaskStream, WorldModelEnv
from toys import Ledge, Toy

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


class Shifts(Toy):
    """Each agent ends as its keyword says: "2 cut", "3 dead", "3 both", or "4 cut 2" for one that joins at step 2.

    After t steps, the agent with index i observes [origin + 10 * (i + 1) + t]. It earns i + 1 on each step.
    """

    def __init__(self, origin=0, space=None, **plans):
        self.names, self.origin = tuple(plans), origin
        self.plans = {agent: (*plan.split(), 0)[:3] for agent, plan in plans.items()}
        self.space = space or spaces.Box(-np.inf, np.inf, (1,))
        super().__init__([self.space] * len(plans), [spaces.Discrete(2)] * len(plans))

    def reset(self, seed=None, options=None):
        self.steps = 0
        self.agents = self.joining()
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        assert set(actions) >= set(self.agents)
        self.steps += 1
        shown = self.agents + self.joining()
        how = {a: self.plans[a][1] if self.steps == int(self.plans[a][0]) else None for a in shown}
        rewards = {a: (self.names.index(a) + 1.0) * (a in self.agents) for a in shown}
        self.agents = [a for a in shown if not how[a]]
        flags = ({a: how[a] in (kind, "both") for a in shown} for kind in ("dead", "cut"))
        return {a: self.observe(a) for a in shown}, rewards, *flags, {a: {} for a in shown}

    def joining(self):
        return [agent for agent, plan in self.plans.items() if int(plan[2]) == self.steps]

    def observe(self, agent):
        return np.array([self.origin + 10 * (self.names.index(agent) + 1) + self.steps], self.space.dtype)
