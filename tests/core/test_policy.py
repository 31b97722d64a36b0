import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_envs import ConfigError, TaskSpec
from marl_wm_envs.core.policy import BatchPolicy, NoisyPolicy, RandomPolicy, episode_seeds
from toys import box


def spec_with(*action_spaces):
    return TaskSpec(
        "ab", dict.fromkeys("ab", box(0, 1, 1)), dict(zip("ab", action_spaces, strict=True)), box(0, 1, 1), 5
    )


def sample(policy, masks, seed=0):
    policy.reset(seed)
    return policy.act_batch(np.zeros((20_000, 2, 1)), np.tile(np.array(masks, bool), (20_000, 1, 1)))


class Idle(BatchPolicy):
    def act_batch(self, observations, masks):
        return np.zeros(observations.shape[:2], np.int64)


def test_random_actions_are_uniform_over_the_legal_and_normal_where_unbounded():
    wide = spaces.Box(np.float32([2, -np.inf]), np.float32([4, np.inf]))
    actions = sample(RandomPolicy(spec_with(spaces.Discrete(3, start=5), wide)), [[1, 0, 1], [0, 0, 0]])
    assert set(actions[:, 0, 0]) == {5, 7} and not actions[:, 0, 1].any()
    assert actions.mean(0) == pytest.approx(np.array([[6, 0], [3, 0]]), abs=0.03)
    assert actions[:, 1].std(0) == pytest.approx([2 / 12**0.5, 1], abs=0.02)


def test_each_agent_turns_random_on_its_own():
    noisy = NoisyPolicy(Idle(spec_with(spaces.Discrete(4), spaces.Discrete(4))), noise=0.4)
    strays = sample(noisy, np.ones((2, 4))) != 0
    assert strays.mean(0) == pytest.approx([0.3, 0.3], abs=0.01)
    assert strays.all(1).mean() == pytest.approx(0.09, abs=0.01)


def test_reset_fixes_the_noise_and_the_base():
    noisy = NoisyPolicy(RandomPolicy(spec_with(spaces.Discrete(4), spaces.Discrete(4))), noise=0.5)
    first, again, other = (sample(noisy, np.ones((2, 4)), seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_a_batch_policy_answers_for_the_agents_shown_under_their_masks():
    policy = RandomPolicy(spec_with(spaces.Discrete(4), spaces.Discrete(4)))
    assert policy({"b": [0]}, {"b": {"action_mask": [0, 0, 1, 0]}}) == {"b": 2}


@pytest.mark.parametrize("noise", [-0.1, 1.5, float("nan"), "0.5"])
def test_noise_is_a_probability(noise):
    with pytest.raises(ConfigError, match="noise must be a finite number from 0 to 1"):
        NoisyPolicy(Idle(spec_with(spaces.Discrete(2), spaces.Discrete(2))), noise)


def test_a_longer_run_extends_a_shorter_and_neighbouring_seeds_share_nothing():
    assert episode_seeds(0, 100)[:3] == episode_seeds(0, 3)
    assert len(np.unique([episode_seeds(0, 100), episode_seeds(1, 100)])) == 400
