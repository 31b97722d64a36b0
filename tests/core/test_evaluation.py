import numpy as np
import pytest
from pettingzoo.utils.conversions import parallel_to_aec

from marl_wm_envs import ConfigError, DataError, evaluate, record
from marl_wm_envs.core import evaluation
from toys import Corridor, Delayed, Mixed, walk_right


def press(observations, infos):
    return dict.fromkeys(observations, 1)


class Level(Mixed):
    def start(self):
        self.cell, self.level = 0, 0.0


def march(observations, infos):
    return {agent: {"walker": 2, "pusher": np.ones(1, np.float32)}[agent] for agent in observations}


def test_the_team_gets_the_mean_over_those_who_acted():
    # The walker earns 1, 1, -1 and is gone. The pusher earns 0.25, 0.5, 0.75 and then 1 five times.
    result = evaluate(Level(), march, episodes=2)
    assert result.returns.tolist() == [(1 + 1.5) / 2 + 5] * 2 and result.lengths.tolist() == [8, 8]


def test_max_steps_cuts_episodes():
    result = evaluate(Delayed(), press, episodes=1, max_steps=4)
    assert (result.mean, result.standard_error, result.lengths.tolist()) == (3, 0, [4])


def test_mean_and_standard_error():
    result = evaluation.Evaluation(np.array([1.0, 3.0]), np.array([1, 1]))
    assert (result.mean, result.standard_error) == (2, pytest.approx(1))


def test_a_seed_gives_the_episodes_that_record_plays():
    first, other = (evaluate(Corridor(), walk_right, 20, seed).lengths.tolist() for seed in (3, 4))
    assert first == record(Corridor(), walk_right, 20, seed=3).lengths.tolist() != other


def test_a_policy_is_reset_before_each_episode_and_sees_only_the_live():
    class Watcher:
        def __init__(self):
            self.seen = {}

        def reset(self, seed):
            self.episode = self.seen[seed] = []

        def __call__(self, observations, infos):
            self.episode.append((list(observations), list(infos)))
            return march(observations, infos)

    evaluate(Level(), watcher := Watcher(), episodes=3)
    both, alone = ["walker", "pusher"], ["pusher"]
    assert list(watcher.seen.values()) == [[(both, both)] * 3 + [(alone, alone)] * 5] * 3


def test_ending_flags_count_where_an_environment_never_shortens_its_agents():
    class Untidy(Level):
        def step(self, actions):
            result = super().step({"walker": actions["walker"] * (self.cell != self.pit), "pusher": actions["pusher"]})
            self.agents = list(self.possible_agents)
            return result

    assert evaluate(Untidy(), march, episodes=1).returns.tolist() == [6.25]
    assert record(Untidy(), march, episodes=1).returns.tolist() == [6.25]


def test_an_episode_that_never_ends_is_reported(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 5)
    for call in (evaluate, record):
        with pytest.raises(DataError, match="episode 0 has not ended after 5 steps: pass max_steps"):
            call(Delayed(), press)
    assert evaluate(Delayed(), press, episodes=1, max_steps=7).lengths.tolist() == [7]


def test_a_nan_reward_is_named_with_its_place():
    class Faulty(Delayed):
        def advance(self, actions):
            return dict.fromkeys("ab", np.nan if self.steps == 2 else 0), ()

    for call in (evaluate, record):
        with pytest.raises(DataError, match="episode 0, step 2: rewards hold NaN"):
            call(Faulty(), press, episodes=1)


@pytest.mark.parametrize("call", [evaluate, record])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"env": "cn/3"}, "expected a PettingZoo ParallelEnv"),
        ({"env": parallel_to_aec(Corridor())}, "expected a PettingZoo ParallelEnv"),
        ({"policy": "expert"}, "a policy is a callable"),
        ({"episodes": 0}, "episodes must be"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 0.5}, "seed must be"),
    ],
)
def test_wrong_arguments_are_named(call, change, cause):
    with pytest.raises(ConfigError, match=cause):
        call(**{"env": Corridor(), "policy": walk_right} | change)


def test_progress_goes_to_standard_error(capsys):
    evaluate(Corridor(), walk_right, episodes=2, progress=True)
    shown = capsys.readouterr()
    assert shown.out == "" and "Evaluating" in shown.err
