"""An ending means in the model what it meant in the logs."""

import numpy as np
import pytest
from gymnasium import spaces

from fitted import tiny
from marl_wm_envs import VectorWorldModelEnv, WorldModel, WorldModelEnv, record
from toys import Toy, box

pytestmark = pytest.mark.usefixtures("unfused")


class Shifts(Toy):
    """All see the time. "a" is truncated after 2 steps, "b" terminates after 3, and "c" plays to the limit of 5."""

    names, horizon = ("a", "b", "c"), 5

    def __init__(self):
        super().__init__([box(0, 5, 1)] * 3, [spaces.Discrete(2)] * 3)

    def start(self):
        pass

    def advance(self, actions):
        return dict.fromkeys(self.names, 1), ["b"] * (self.steps == 2)

    def observe(self, agent):
        return np.float32([self.steps])

    def step(self, actions):
        results = super().step(actions)
        if self.steps == 2:
            results[3]["a"] = True
            self.agents.remove("a")
        return results


@pytest.fixture(scope="module")
def model():
    return WorldModel.fit(record(Shifts(), episodes=40), tiny(updates=40), device="cpu")


def endings(env):
    env.reset(seed=0)
    found = []
    while env.agents:
        flags = env.step(dict.fromkeys(env.agents, 0))[2:4]
        found.append(tuple("".join(agent for agent, flag in part.items() if flag) for part in flags))
    return found


def test_each_agent_ends_as_it_did(model, tmp_path):
    model.save(tmp_path / "model")
    expected = [("", ""), ("", "a"), ("b", ""), ("", ""), ("", "c")]
    assert endings(WorldModelEnv.from_checkpoint(tmp_path / "model")) == endings(Shifts()) == expected


def test_batches_and_rollouts_keep_the_flags(model):
    logged, imagined = record(Shifts(), episodes=3), model.rollout(None, None, None, 3).to_dataset()
    (envs := VectorWorldModelEnv(model, 3)).reset(seed=0)
    stepped = np.array([envs.step(np.zeros((3, 3)))[2:4] for _ in range(5)]).transpose(1, 2, 0, 3).reshape(2, 15, 3)
    for flags in (stepped, [imagined.terminated, imagined.truncated]):
        assert np.array_equal(flags, [logged.terminated, logged.truncated])
    assert np.array_equal(imagined.alive, logged.alive)


def test_a_termination_function_leaves_a_truncation_alone(model):
    env = WorldModelEnv(model, termination_fn=lambda state, actions, after: [False, after.max() == 2, after.max() == 2])
    assert endings(env) == [("", ""), ("bc", "a")]
