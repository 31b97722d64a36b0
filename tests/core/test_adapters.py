from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo.sisl.multiwalker import multiwalker
from pettingzoo.sisl.pursuit import pursuit
from pettingzoo.test.example_envs import generated_agents_env_v0
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

from fitted import always, tiny
from marl_wm_agents import MAPPO, MAPPOConfig
from marl_wm_envs import (
    ActionError,
    ConfigError,
    GymShaping,
    LearnedPotential,
    PotentialShaping,
    SolarShaping,
    SpaceError,
    StateWarning,
    TaskStream,
    WorldModel,
    as_parallel,
    evaluate,
    record,
)
from marl_wm_envs.core.policy import RandomPolicy
from marl_wm_envs.interop import GymView
from panels import ACTIONS, Counter, OnePanel
from toys import Corridor, walk_right

pytestmark = pytest.mark.filterwarnings("ignore:.*The reward returned by")


def vmas_team():
    vmas = pytest.importorskip("vmas")
    return vmas.make_env("navigation", num_envs=1, max_steps=5, wrapper="gymnasium", terminated_truncated=True)


THEIRS = {
    "aec": (partial(simple_spread_v4.env, max_cycles=5), 3),
    "grid": (partial(pursuit.env, max_cycles=5, n_pursuers=2), 2),
    "single": (partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5), 1),
    "tuple observation": (partial(gymnasium.make, "Blackjack-v1"), 1),
    "warehouse": (partial(gymnasium.make, "rware:rware-tiny-2ag-v2", max_steps=5), 2),
    "foraging": (partial(gymnasium.make, "lbforaging:Foraging-5x5-2p-1f-v3", max_episode_steps=5), 2),
    "vmas": (vmas_team, 4),
}


@pytest.mark.parametrize(("make_env", "agents"), THEIRS.values(), ids=THEIRS)
def test_other_peoples_environments_go_everywhere_as_they_come(make_env, agents, tmp_path):
    data = record(make_env(), episodes=4)
    assert data.spec.n_agents == agents and data.has_final.all()
    assert data.lengths.max() < 5 or data.truncated.any()
    policy = RandomPolicy(data.spec)
    bare = evaluate(make_env(), policy, 3).returns
    for env in (SolarShaping(make_env(), data=data, progress=False), TaskStream([make_env], native=True)):
        assert evaluate(env, policy, 3).returns == pytest.approx(bare)
    config = MAPPOConfig(episodes=2)
    for source, run in ((make_env(), None), (make_env, tmp_path)):
        assert MAPPO(config, device="cpu").learn(source, 8, run=run).spec.agents == data.spec.agents


def test_an_aec_environment_gives_the_logs_of_its_parallel_form():
    ours, theirs = (record(env, episodes=2) for env in (simple_spread_v4.env(), simple_spread_v4.parallel_env()))
    assert all(np.array_equal(array, theirs.arrays()[name]) for name, array in ours.arrays().items())
    assert evaluate(parallel_to_aec(Corridor()), walk_right).mean == 1


@pytest.mark.parametrize(
    "use",
    [record, partial(evaluate, policy=always()), SolarShaping, lambda env: TaskStream([lambda: env]), MAPPO().learn],
)
def test_a_turn_based_game_is_refused(use):
    with pytest.raises(ConfigError, match=r"turn-based.*at the same time"):
        use(generated_agents_env_v0.env())


def test_camera_images_are_refused():
    env = gymnasium.make("CartPole-v1")
    env.observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    with pytest.raises(SpaceError, match="images are unsupported"):
        record(env)


def test_one_agent_is_recorded_as_gymnasium_shows_it():
    data, env = record(gymnasium.make("CartPole-v1"), always(agent_0=1), 1), gymnasium.make("CartPole-v1")
    env.reset()
    env.unwrapped.state = data.states[0].astype(float)
    assert env.step(1)[0] == pytest.approx(data.observations[1, 0], abs=1e-6)
    assert data.team_ended[-1] and data.returns.tolist() == data.lengths.tolist()
    assert (data.spec.name, data.spec.horizon) == ("CartPole-v1", 500)  # which no logged episode comes near


@pytest.mark.parametrize("names", [None, ("left", "right")])
def test_a_team_has_its_own_rewards_and_endings_and_its_limit_is_a_truncation(names):
    agents = names or ("agent_0", "agent_1")
    data = record(Counter(names), always(**dict(zip(agents, (1, 0), strict=True))), 1)
    assert data.spec.agents == agents and data.rewards.tolist() == [[1, 0], [1, 0], [0, 0]]
    assert data.terminated.tolist() == [[0, 0], [1, 0], [0, 0]] and data.truncated.tolist() == [[0, 0], [0, 0], [0, 1]]


class Sparing(gymnasium.Wrapper):
    """A Counter in RLlib's manner. It forgets an agent that has left, and flags its fourth step for all."""

    def reset(self, **options):
        self.gone = set()
        return self.env.reset(**options)

    def step(self, action):
        assert not self.gone & set(action)
        *parts, _, _ = self.env.step(dict.fromkeys("ab", 0) | action)
        seen, paid, ended = ({a: part[a] for a in part if a not in self.gone} for part in parts)
        self.gone |= {agent for agent in ended if ended[agent]}
        cut = dict.fromkeys(ended, False) | {"__all__": self.unwrapped.steps == 4}
        return {a: seen[a] for a in seen if a not in self.gone}, paid, ended, cut, [{"own": 1}, {"own": 2}]


def test_a_team_may_leave_out_those_who_have_left_and_flag_all_at_once():
    data = record(Sparing(Counter("ab", max_steps=9)), always(a=1, b=0), 1)
    assert data.terminated[:, 0].tolist() == [0, 1, 0, 0] and data.truncated[:, 1].tolist() == [0, 0, 0, 1]


def test_one_agent_whose_spaces_are_tuples_is_no_team():
    assert as_parallel(OnePanel(ACTIONS["tuple"])).possible_agents == ["agent_0"]
    (env := GymShaping(Counter(), lambda state: 0.0)).reset()
    with pytest.raises(ConfigError, match="a team's"):
        env.step((0, 0))


def test_a_fitted_potential_shapes_a_gymnasium_environment_in_either_form():
    potential = LearnedPotential.fit(record(make_env := OnePanel(ACTIONS["dict"]), episodes=20), updates=5)
    action, options = make_env.action_space.sample(), {"potential": potential, "weight": 1.0}
    (single := GymShaping(OnePanel(ACTIONS["dict"]), **options)).reset(seed=0)
    (team := PotentialShaping(OnePanel(ACTIONS["dict"]), **options)).reset(seed=0)
    assert 0 != single.step(action)[4]["bonus"] == pytest.approx(team.step({"agent_0": action})[4]["agent_0"]["bonus"])


def test_mappo_refuses_a_factory_of_one_gymnasium_environment():
    env = gymnasium.make("CartPole-v1")
    with pytest.raises(ConfigError, match="same environment twice"):
        MAPPO().learn(lambda: env)


class Brittle(BaseParallelWrapper):
    """A Corridor whose state fails at the last cell."""

    def __init__(self):
        super().__init__(Corridor())

    def state(self):
        if (state := self.env.state()).max() == 4:
            raise RuntimeError("fell off")
        return state


class Pictured(Brittle):
    state_space = spaces.Box(0, 255, (32, 32), np.uint8)

    def state(self):
        return np.zeros((32, 32), np.uint8)


def test_a_state_that_fails_is_left_out_of_the_whole_recording():
    with pytest.warns(StateWarning, match="fell off.*observations joined"):
        data = record(Brittle(), episodes=20)
    whole = record(Corridor(), episodes=20)
    assert data.spec.state_is_observations and np.array_equal(data.states, whole.observations.reshape(-1, 4))
    assert np.array_equal(data.actions, whole.actions)
    with pytest.warns(StateWarning, match="images are unsupported"):
        assert record(Pictured(), episodes=20).spec.state_space == data.spec.state_space


@pytest.mark.parametrize("state", [{"place": np.ones(3), "goal": 2}, (np.ones(3), 2)])
def test_a_state_of_several_parts_needs_no_declared_space(state):
    env = as_parallel(gymnasium.make("CartPole-v1"))
    env.state = lambda: state
    assert record(env, episodes=1).states[0].tolist() == [1, 1, 1, 2]


def test_a_potential_keeps_its_input_when_the_state_fails_at_a_reset():
    env, given = Brittle(), []
    (shaped := PotentialShaping(env, lambda state: given.append(state) or 0.0)).reset(seed=0)
    env.state = lambda: 1 / 0
    with pytest.warns(StateWarning, match="the last state"):
        shaped.reset(seed=1)
    assert np.array_equal(*given)


@pytest.mark.filterwarnings("ignore::marl_wm_envs.StateWarning")
@pytest.mark.parametrize("kind", [Brittle, Pictured])
def test_logs_without_the_state_shape_the_environment_that_has_one(kind):
    data = record(kind(), episodes=60)
    model = WorldModel.fit(data, tiny(updates=3), device="cpu")
    env = SolarShaping(kind(), 1.0, model, data, gate=None, throttle=None, progress=False)
    observations, infos = env.reset(seed=0)
    first, bonuses = env.weight * env.potential(np.concatenate([*observations.values()])), 0
    while env.agents:
        observations, _, _, _, infos = env.step(walk_right(observations, infos))
        bonuses += infos["a"]["bonus"]
    assert 0 != bonuses == pytest.approx(-first)
    assert MAPPO(device="cpu").learn(SolarShaping(kind(), model=model), 256).spec.n_agents == 2


def test_a_running_environment_holds_its_last_state():
    (view := GymView(Brittle(), "state")).reset(seed=0)
    states, over = [], False
    with pytest.warns(StateWarning, match="the last state"):
        while not over:
            state, _, over, _, _ = view.step(np.where(view.action_masks()[[2, 5]], 2, 0))
            states.append(state)
    assert states[-1].max() == 3
    with pytest.warns(StateWarning):
        assert record(TaskStream([Brittle]), episodes=20).states.max() == 3


def test_walkers_that_fall_are_recorded():
    with pytest.warns(StateWarning):
        data = record(multiwalker.env(), episodes=2)
    assert data.team_ended.sum() == 2 and data.spec.horizon == 500


def test_a_shaped_gymnasium_environment_that_is_stepped_as_one_names_the_view():
    env = SolarShaping(gymnasium.make("CartPole-v1"))
    env.reset(seed=0)
    with pytest.raises(ActionError, match="SingleAgentView"):
        env.step(0)
