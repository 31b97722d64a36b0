"""The other wrappers and the batches, against the same arithmetic."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from fitted import barely_fitted, logs, model
from marl_wm_envs import (
    ConfigError,
    CooperativePotential,
    DataError,
    Dataset,
    ExponentialThrottle,
    GymShaping,
    PlateauGate,
    VectorShaping,
    VectorWorldModelEnv,
    WorldModel,
    WorldModelConfig,
    shape_dataset,
    transition_bonuses,
)
from marl_wm_envs.core.policy import RandomPolicy

OPTIONS = {"gamma": 0.5, "weight": 2.0}


class Counter(gymnasium.Env):
    """Counts up from 1 by the action. Reaching 4 ends it, and the third step is its last."""

    def __init__(self, as_dict=False):
        self.as_dict, number = as_dict, gymnasium.spaces.Box(0, 9, (1,))
        self.observation_space = gymnasium.spaces.Dict(count=number) if as_dict else number
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.steps = 1, 0
        return self.seen(), {}

    def step(self, action):
        self.count, self.steps = self.count + action, self.steps + 1
        return self.seen(), 10, bool(self.count >= 4), self.steps == 3, {"uncertainty": 0.5 * action}

    def seen(self):
        value = np.array([self.count], np.float32)
        return {"count": value} if self.as_dict else value


def count(state):
    return (state["count"] if isinstance(state, dict) else state)[0]


@pytest.mark.parametrize(
    ("actions", "options", "rewards"),
    [
        ([1, 2], {}, [10, 6]),
        ([0, 1, 1], {}, [9, 10, 9]),
        ([0, 1, 1], {"learner_bootstraps": False}, [9, 10, 6]),
        ([2, 2], {"mode": "paper", "throttle": lambda u: 1 - u / 2}, [10.5, 9.5]),
        ([2, 2], {"gate": PlateauGate()}, [10, 10]),
    ],
)
def test_one_gymnasium_environment_by_hand(actions, options, rewards):
    env = GymShaping(Counter(), count, **OPTIONS, **options)
    env.reset()
    assert [env.step(action)[1] for action in actions] == rewards


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_passes_gymnasiums_own_check():
    check_env(GymShaping(gymnasium.make("CartPole-v1"), sum), skip_render_check=True)


@pytest.mark.parametrize("mode", ["invariant", "paper"])
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("autoreset", list(AutoresetMode))
def test_a_vector_of_them_is_shaped_as_each_alone(autoreset, as_dict, mode):
    options = OPTIONS | {"mode": mode, "throttle": ExponentialThrottle() if mode == "paper" else None}
    gates = [PlateauGate(training_episodes=1000) for _ in range(2)]
    for gate in gates:
        gate.load_state_dict(gate.state_dict() | {"is_open": True})
    apart = SyncVectorEnv(
        [lambda: GymShaping(Counter(as_dict), count, gate=gates[0], **options)] * 4, autoreset_mode=autoreset
    )
    together = SyncVectorEnv([lambda: Counter(as_dict)] * 4, autoreset_mode=autoreset)
    together = VectorShaping(together, count, gate=gates[1], **options)
    apart.reset(), together.reset()
    for actions in np.random.default_rng(0).integers(3, size=(20, 4)):
        (_, expected, *flags, _), (_, rewards, _, _, info) = apart.step(actions), together.step(actions)
        np.testing.assert_allclose(rewards, expected)
        np.testing.assert_allclose(rewards, info["raw_reward"] + info["bonus"])
        if autoreset == AutoresetMode.DISABLED and (over := np.any(flags, 0)).any():
            apart.reset(options={"reset_mask": over}), together.reset(options={"reset_mask": over})
    assert gates[0].state_dict() == gates[1].state_dict() and len(gates[0].state_dict()["pending"]) > 10


def test_a_model_watches_one_agent():
    seen, actions = np.arange(40.0).reshape(40, 1, 1) % 4 + 1, np.arange(40).reshape(40, 1) % 3
    data = Dataset.from_arrays(
        observations=seen, actions=actions, rewards=seen[:, 0, 0], episode_ids=np.arange(40) // 5
    )
    watcher = WorldModel.fit(data, WorldModelConfig(updates=2))
    env = GymShaping(Counter(), count, throttle=ExponentialThrottle(), model=watcher)
    doubt = watcher.uncertainty(np.ones((1, 1)), np.ones((1, 1, 1)), np.ones((1, 1, 3)), np.ones((1, 1)))
    assert env.reset()[1]["throttle"] == np.exp(-doubt[0]) < 1
    with pytest.raises(DataError, match="the model has"):
        GymShaping(Counter(), count, throttle=ExponentialThrottle(), model=barely_fitted("corridor"))


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("autoreset", ["next-step", "same-step"])
def test_imagined_episodes_telescope_through_deaths_and_autoresets(autoreset, tensors):
    fitted, throttle = model("mixed"), ExponentialThrottle(3.0)
    inner = VectorWorldModelEnv(fitted, 16, autoreset_mode=autoreset, tensors=tensors)
    envs, policy = VectorShaping(inner, sum, throttle=throttle, **OPTIONS), RandomPolicy(fitted.spec)
    policy.reset(0)

    def potentials(observations, info):
        moment = [np.asarray(part) for part in (info["state"], observations, info["action_mask"], info["alive"])]
        return 2 * throttle(fitted.uncertainty(*moment))[:, None] * moment[0].sum(1, keepdims=True) * moment[3]

    observations, info = envs.reset(seed=0)
    deaths = 0
    for _ in range(20):
        before, resetting = (
            potentials(observations, info),
            np.asarray(info["episode_over"]) & (autoreset == "next-step"),
        )
        actions = policy.act_batch(np.asarray(observations), np.asarray(info["action_mask"]) > 0)
        observations, rewards, terminated, _, info = envs.step(actions)
        after = potentials(info.get("final_obs", observations), info.get("final_info", info))
        np.testing.assert_allclose(info["bonus"], (0.5 * after - before) * ~resetting[:, None], atol=1e-4)
        np.testing.assert_allclose(rewards, np.asarray(info["raw_reward"]) + np.asarray(info["bonus"]), atol=1e-5)
        assert isinstance(rewards, torch.Tensor) == isinstance(info["gate"], torch.Tensor) == tensors
        deaths += int(terminated.sum())
    assert deaths


def test_a_new_potential_reaches_each_episode_at_its_reset():
    envs = VectorShaping(SyncVectorEnv([Counter] * 2, autoreset_mode=AutoresetMode.SAME_STEP), lambda _: 1.0, **OPTIONS)
    envs.reset()
    envs.step(np.array([2, 0]))
    envs.potential = lambda _: 3.0
    assert [envs.step(np.array(actions))[4]["bonus"].tolist() for actions in ([2, 0], [0, 0])] == [[-2, -1], [-3, -1]]


def test_a_closed_gate_leaves_a_vectors_rewards_as_they_were():
    bare, inner = (VectorWorldModelEnv(barely_fitted("navigation"), 5) for _ in range(2))
    envs = VectorShaping(inner, CooperativePotential(logs("navigation", 30)), gate=PlateauGate())
    bare.reset(seed=0), envs.reset(seed=0)
    assert envs.step(actions := np.ones((5, 2), int))[1].tobytes() == bare.step(actions)[1].tobytes()


def test_a_batch_of_transitions_by_hand():
    batch, doubts = ([[1], [2]], [[4], [4]]), {"uncertainty": [0.5, 0], "next_uncertainty": [0, 0.75]}
    options = OPTIONS | doubts | {"throttle": lambda u: 1 - u}
    assert transition_bonuses(*batch, [[0, 1], [0, 0]], sum, **options).tolist() == [[3, -1], [-3, -3]]
    assert transition_bonuses(*batch, [0, 1], sum, mode="paper", **options).tolist() == [1, 0]
    assert not transition_bonuses(*batch, [0, 1], sum, gate=PlateauGate()).any()
    with pytest.raises(ConfigError, match="source of uncertainty"):
        transition_bonuses(*batch, [0, 1], sum, throttle=ExponentialThrottle())
    with pytest.raises(DataError, match="differ in their rows"):
        transition_bonuses(*batch, [0], sum)


def test_logs_that_lack_a_final_frame_never_show_the_potential_its_zeros():
    seen = np.array([2.0, 4, 8]).reshape(3, 1, 1)
    data = Dataset.from_arrays(observations=seen, actions=np.zeros((3, 1)), rewards=np.zeros(3), episode_ids=[0, 0, 0])
    assert shape_dataset(data, lambda state: 8 / state[0], **OPTIONS).rewards[:, 0].tolist() == [-6, -3, -1]
    with pytest.raises(ConfigError, match="source of uncertainty"):
        shape_dataset(data, sum, throttle=ExponentialThrottle())
