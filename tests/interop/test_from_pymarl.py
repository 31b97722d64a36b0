"""FromPyMARL around stand-ins for PyMARL's and EPyMARL's environments, which keep the traps of the real ones."""

import gymnasium
import numpy as np
import pytest
from lbforaging.foraging import ForagingEnv

from fitted import always
from marl_wm_envs import PotentialShaping, record
from marl_wm_envs.interop import FromPyMARL
from starcraft_stand_in import StarCraft2Env, StarCraftCapabilityEnvWrapper


class Countdown:
    """Lasts two steps, and then gives the results `last` after its reward."""

    def __init__(self, *last, origin=0):
        self.last, self.origin = last, origin

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 2, "obs_shape": 1, "state_shape": 1, "episode_limit": 2}

    def reset(self):
        self.left = 2

    def step(self, actions):
        self.left -= 1
        result = (1.0, *([False] * (len(self.last) - 1) + [{}] if self.left else self.last))
        return result if len(result) == 3 else (self.get_obs(), *result)

    def get_obs(self):
        return [self.get_state()] * 2

    def get_state(self):
        return [self.origin + self.left]

    def get_avail_actions(self):
        return [[1, 1]] * 2

    def seed(self, seed=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("last", "timed_out"),
    [
        ((True, {}), True),
        ((False, {}), True),
        ((True, {"battle_won": True}), False),
        ((True, {"battle_won": False, "dead_allies": 1}), True),
        ((True, {"battle_won": False, "dead_allies": 2}), False),
        ((True, {"episode_limit": False}), False),
        ((True, {"episode_limit": True}), True),
        ((True, False, {"battle_won": False}), True),
        ((False, True, {"battle_won": False}), True),  # SMAClite's time limit
        ((True, True, {"battle_won": True}), False),  # its win on the last step
        ((True, True, {"battle_won": False}), False),  # and its defeat
    ],
)
def test_the_last_step_is_a_time_limit_unless_it_decides_the_episode(last, timed_out):
    data = record(FromPyMARL(Countdown(*last)), episodes=1)
    assert data.truncated.tolist() == [[False] * 2, [timed_out] * 2]
    assert data.terminated.tolist() == [[False] * 2, [not timed_out] * 2]


def test_it_can_be_shaped_and_passes_on_the_chosen_infos():
    inner = FromPyMARL(Countdown(True, {"battle_won": True}), info_keys="battle_won")
    (env := PotentialShaping(inner, sum, gamma=1, weight=1)).reset()
    infos = [env.step({"agent_0": 0, "agent_1": 0})[4]["agent_1"] for _ in range(2)]
    assert [(info["battle_won"], info["bonus"]) for info in infos] == [(0, -1), (1, -1)]


def test_timestamps_stay_apart_and_small_numbers_stay_float32():
    data = record(FromPyMARL(Countdown(True, {}, origin=1.7e9)), episodes=2)
    assert (data.observations[:3, 0, 0] - 1.7e9).tolist() == (data.states[:3, 0] - 1.7e9).tolist() == [2, 1, 0]
    assert FromPyMARL(Countdown(True, {}, origin=0.1)).reset()[0]["agent_0"].dtype == np.float32


class BattleWrapper:
    """As EPyMARL's for SMAC and SMACv2: it hands a seed to the game, and never says `truncated`."""

    def __init__(self, game):
        self.env = game

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.env.seed(seed)
        self.env.reset()
        return self.get_obs(), {}

    def step(self, actions):
        reward, over, info = self.env.step(actions)
        return self.get_obs(), reward, over, False, info


def attack(observations, infos):
    masks = {agent: info["action_mask"] for agent, info in infos.items()}
    return {agent: 6 + mask[6:].argmax() if mask[6:].any() else mask.argmax() for agent, mask in masks.items()}


def test_a_seeded_recording_launches_one_game_in_which_a_win_returns_20():
    game = StarCraft2Env("3m")
    data = record(FromPyMARL(BattleWrapper(game)), attack, episodes=2, seed=0)
    assert data.returns == pytest.approx([20, 20]) and not data.truncated.any()
    assert game.launched.count(game) == 1


def test_so_does_one_of_smacv2_whose_first_episode_is_cut():
    game = StarCraftCapabilityEnvWrapper(map_name="10gen_protoss", capability_config={"team_gen": {}})
    record(FromPyMARL(BattleWrapper(game)), attack, episodes=2, seed=0, max_steps=2)
    assert game.launched.count(game.env) == 1


def test_a_battles_time_limit_and_a_crash_are_truncations():
    env, stop = FromPyMARL(BattleWrapper(game := StarCraft2Env("3m"))), always(agent_0=1, agent_1=1, agent_2=1)
    data = record(env, stop, episodes=1)
    assert data.lengths[0] == 60 and data.truncated[-1].all() and not data.terminated.any()
    game.crash_next = True
    assert record(env, stop, episodes=1).truncated.tolist() == [[True] * 3]


def test_another_type_error_is_not_hidden():
    class Faulty(BattleWrapper):
        def reset(self, seed=None, options=None):
            return super().reset() if seed is None else len(seed)

    with pytest.raises(TypeError, match="has no len"):
        FromPyMARL(Faulty(StarCraft2Env("3m"))).reset(seed=1)


class GymWrapper:
    """As EPyMARL's gymma, around the real lbforaging, which reports its own limit of 3 steps as an ending."""

    def __init__(self, time_limit):
        sizes = {"players": 2, "field_size": (5, 5), "max_num_food": 1, "sight": 5, "max_episode_steps": 3}
        levels = {"min_player_level": 1, "max_player_level": 1, "min_food_level": 1, "max_food_level": 1}
        self.simulator, self.limit = ForagingEnv(force_coop=False, **sizes, **levels), time_limit
        self._env = gymnasium.wrappers.TimeLimit(self.simulator, time_limit)

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 6, "obs_shape": 9, "state_shape": 18, "episode_limit": self.limit}

    def reset(self, seed=None, options=None):
        self.seen, self.seeded = self._env.reset(seed=seed)[0], seed

    def step(self, actions):
        self.seen, rewards, *rest = self._env.step(actions.tolist())
        return self.seen, sum(rewards), *rest

    def get_obs(self):
        return self.seen

    def get_state(self):
        return np.concatenate(self.seen)

    def get_avail_actions(self):
        return np.ones((2, 6))


@pytest.mark.parametrize("time_limit", [3, 100])
@pytest.mark.parametrize("cleared", [False, True])
def test_foraging_ends_only_when_the_board_is_cleared(time_limit, cleared):
    (env := FromPyMARL(theirs := GymWrapper(time_limit))).reset(seed=7)
    for step in range(3):
        theirs.simulator.field *= not (cleared and step == 2)
        _, _, terminated, truncated, _ = env.step({"agent_0": 0, "agent_1": 0})
    assert (terminated["agent_0"], truncated["agent_0"], theirs.seeded) == (cleared, not cleared, 7)
