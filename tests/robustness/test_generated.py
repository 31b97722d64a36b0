"""Generated tasks go through record, save, load, fit, step and shape."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conformance import check_infos, check_seeding, check_spaces, episode
from fitted import tiny
from marl_wm_envs import Dataset, SolarShaping, WorldModel, WorldModelEnv, record
from toys import Toy

sizes, starts = st.integers(1, 3), st.sampled_from([0, -1, 2])
bounds = st.sampled_from([(-1, 1), (0, 1e6), (-np.inf, np.inf), (0, np.inf), (3, 3), (2, 5)])
boxes = st.builds(lambda ends, size: spaces.Box(*ends, (size,), np.float32), bounds, sizes)
discretes = st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), starts)
plain = st.one_of(
    boxes,
    discretes,
    st.builds(spaces.MultiBinary, sizes),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 40), min_size=1, max_size=3)),
    st.builds(lambda dtype: spaces.Box(-3, 3, (2, 2), dtype), st.sampled_from([np.int32, np.float64])),
)
observations = plain | st.builds(spaces.Dict, st.dictionaries(st.sampled_from("uvw"), plain, min_size=1, max_size=2))


class Generated(Toy):
    """All that it shows is drawn at random from its spaces."""

    def __init__(self, agents, state_space, horizon, mortality, masked, pay):
        self.names, self.horizon = tuple(f"unit {index}" for index in range(len(agents))), horizon
        super().__init__(*zip(*agents, strict=True))
        self.mortality, self.masked, self.pay = mortality, masked, pay
        if state_space is not None:
            self.state_space, self.state = state_space, lambda: self.world

    def start(self):
        self.world = self.draw(self.state_space) if hasattr(self, "state_space") else None

    def draw(self, space):
        space.seed(int(self.rng.integers(2**31)))
        return space.sample()

    def advance(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        self.start()
        rewards = {agent: self.pay * self.rng.normal() for agent in self.names}
        return rewards, [agent for agent in self.agents if self.rng.random() < self.mortality]

    def observe(self, agent):
        return self.draw(self.observation_space(agent))

    def info(self, agent):
        if not (self.masked and isinstance(space := self.action_space(agent), spaces.Discrete)):
            return {}
        mask = self.rng.integers(2, size=space.n, dtype=np.int8)
        mask[self.rng.integers(space.n)] = 1
        return {"action_mask": mask}


tasks = st.builds(
    Generated,
    agents=st.lists(st.tuples(observations, discretes | boxes), min_size=1, max_size=4),
    state_space=st.none() | boxes,
    horizon=st.sampled_from([1, 2, 5]),
    mortality=st.sampled_from([0, 0.3, 1]),
    masked=st.booleans(),
    pay=st.sampled_from([0, 1, 1e4]),
)


@pytest.mark.parametrize(
    ("kind", "fused", "examples"),
    [("ensemble", False, 25), ("ensemble", True, 5), ("latent", False, 15), ("latent", True, 4)],
)
def test_any_task_goes_all_the_way(kind, fused, examples):
    seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    settings(seeded, max_examples=examples)(
        given(st.just(kind), st.just(fused), st.integers(1, 2), tasks)(go_all_the_way)
    )()


def go_all_the_way(kind, fused, history, task):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MARL_WM_FUSION", str(int(fused)))
        patch.setattr("marl_wm_envs.shaping.solar.REFIT_UPDATES", 4)
        (recorded := record(task, episodes=12)).save(Path(folder, "data.h5"))
        data = Dataset.load(Path(folder, "data.h5"))
        assert data.spec == recorded.spec
        assert all(np.array_equal(array, recorded.arrays()[name]) for name, array in data.arrays().items())

        config = tiny(updates=3 if kind == "ensemble" else 50, members=2, history=history)
        WorldModel.fit(data, config, dynamics=kind, device="cpu").save(Path(folder, "model"))
        model = WorldModel.load(Path(folder, "model"), "cpu")
        assert model.spec == data.spec
        for check in (check_spaces, check_infos, check_seeding):
            check(lambda: WorldModelEnv(model))

        # With no discount and no bootstrapping, each agent's bonuses add up to minus the first potential.
        env = SolarShaping(WorldModelEnv(model), 1.0, data=data, gate=None, learner_bootstraps=False)
        first, *steps = episode(env, 0)
        start = first.infos["unit 0"]["throttle"] * env.weight * env.potential(first.state)
        for agent in data.spec.agents:
            bonuses = [step.infos[agent]["bonus"] for step in steps if agent in step.infos]
            assert sum(bonuses) == pytest.approx(-start, abs=1e-6 * (1 + task.pay))
