import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from pettingzoo.utils import ClipOutOfBoundsWrapper
from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec

from marl_wm_envs import ActionError, ConfigError, DataError, PotentialShaping, TaskStream, evaluate, make, record
from marl_wm_envs.core import evaluation
from marl_wm_envs.interop import UniformTeam
from toys import Coin, Corridor, Delayed, Ledge, Mixed, walk_right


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
    assert repr(result) == "Evaluation(2 episodes: mean 2, standard error 1)"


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


class Trusting(Delayed):
    """Takes any action."""

    def __init__(self, space, mask=None):
        super().__init__()
        self.action_spaces, self.mask = dict.fromkeys(self.names, space), mask

    def advance(self, actions):
        return dict.fromkeys(self.names, 1), ()

    def info(self, agent):
        return {"action_mask": self.mask}


PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)])


@pytest.mark.parametrize(
    ("space", "mask", "harmless", "bad"),
    [
        (spaces.Discrete(3, start=1), None, [1, np.array(3), [2], 2.0], {0: "range", 1.5: "whole", "1": "not fit"}),
        (spaces.Discrete(3), [1, 0, 1], [2], {1: "illegal under the mask", None: "missing", np.nan: "NaN"}),
        (spaces.Discrete(2), [0, 0], [0, 1], {2: "range"}),
        (spaces.Box(-0.7, 0.7, (2,)), None, [[0.7, -0.7], np.zeros((1, 2))], {(0, 0.71): "range", (0,): "not fit"}),
        (spaces.Box(0, 1e-6), None, [1e-6, [-1e-15]], {1.5e-6: "range"}),
        (spaces.Box(-np.inf, np.inf), None, [1e30], {np.inf: "infinite"}),
        (spaces.Box(0, 4, (1,), np.int8), None, [4.0], {0.5: "whole", 260: "range"}),
        (spaces.MultiDiscrete([3, 2]), ([1, 1, 1], [1, 0]), [[2, 0]], {(0, 1): "illegal", (3, 0): "range"}),
        (spaces.MultiBinary(2), None, [[True, False]], {(0, 2): "range"}),
        (PAIR, None, [[1, 0.5]], {(1, 2): "range", (1,): "not fit", 1: "not fit"}),
        (spaces.Dict(both=PAIR), None, [{"both": (0, [1.0])}], {(0, 0): "not fit"}),
        (spaces.Text(3), None, ["go"], {"too long": "not fit"}),
        (spaces.Space(), None, [object()], {None: "missing"}),
    ],
)
def test_actions_are_checked_by_their_values_in_any_space(space, mask, harmless, bad):
    env = Trusting(space, mask)
    for action in harmless:
        assert evaluate(env, lambda seen, _, action=action: dict.fromkeys(seen, action), 1).mean == 10
    for action, cause in bad.items():
        given = iter([harmless[0]] * 13 + [action])
        with pytest.raises(ActionError, match=f"episode 1, step 3: the action .*of b .*{cause}"):
            evaluate(env, lambda *_, given=given: {"a": harmless[0], "b": next(given)})


def test_actions_that_our_views_ignore_or_replace_are_not_refused():
    class Trio(Coin):
        names = ("a", "b", "c")

        def __init__(self):
            super(Coin, self).__init__([spaces.Box(0, 2)] * 3, [spaces.Discrete(3)] * 3)

    padded = PotentialShaping(TaskStream([Delayed, Trio]), sum)
    assert evaluate(padded, lambda seen, infos: {a: 1 for a in seen if not infos[a]["dummy"]}, 1).mean == 9
    lenient = PotentialShaping(UniformTeam(Trusting(spaces.Discrete(2), [1, 0]), replace_illegal=True), sum)
    assert evaluate(lenient, press, 1).mean == 10


@pytest.mark.parametrize(
    "clipped", [supersuit.clip_actions_v0, lambda env: aec_to_parallel(ClipOutOfBoundsWrapper(parallel_to_aec(env)))]
)
def test_a_wrapper_that_clips_takes_actions_from_beyond_the_bounds(clipped):
    env = clipped(Trusting(spaces.Box(-1, 1, (1,))))
    assert evaluate(env, lambda seen, _: dict.fromkeys(seen, np.float32([1.5])), 1).mean == 10
    with pytest.raises(ActionError, match="NaN"):
        evaluate(env, lambda seen, _: dict.fromkeys(seen, np.float32([np.nan])), 1)


def test_agents_that_a_view_keeps_after_they_have_left_do_not_lower_the_return():
    def part(observations, infos):
        return {agent: 1 if agent == "agent_0" else 2 * int(seen[0] < 3) for agent, seen in observations.items()}

    bare = evaluate(Ledge(), part, 4).returns
    for env in (UniformTeam(Ledge()), PotentialShaping(UniformTeam(Ledge(), flag_time_limits=True), sum)):
        assert evaluate(env, part, 4).returns.tolist() == bare.tolist() and bare.min() >= 4.5


@pytest.mark.parametrize(
    "wrap", [lambda env: env, UniformTeam, lambda env: PotentialShaping(UniformTeam(TaskStream([lambda: env])), sum)]
)
def test_training_does_not_replay_the_same_episodes_after_each_evaluation(wrap):
    def starts():
        (env := wrap(make("cn/2"))).reset(seed=5)
        return [(evaluate(env, press, 1, max_steps=1), env.reset()[0]["agent_0"].tobytes())[1] for _ in range(3)]

    assert len(set(first := starts())) == 3 and starts() == first
