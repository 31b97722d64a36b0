"""How a stream moves, and that it keeps every environment's promises."""

import json
from functools import partial

import numpy as np
import pytest
from pettingzoo.utils import BaseParallelWrapper

from conformance import check_conformance, episode, same, shortened
from fitted import barely_fitted
from marl_wm_envs import ConfigError, DataError, ResetNeededError, TaskStream, WorldModelEnv, evaluate, make, record
from marl_wm_envs.core.evaluation import ask
from marl_wm_envs.core.policy import RandomPolicy
from toys import Corridor, Drift

CN = ["cn/2", "cn/3", "cn/2"]


def imagined(render_mode=None):
    return WorldModelEnv(barely_fitted("foraging"), horizon=3, render_mode=render_mode)


ALL_FAMILIES = [shortened(*task) for task in [("lbf/bottom", 4), ("cn/3", 5), ("smax/3m", 14), ("mamujoco/ant-4x2", 3)]]
STREAMS = {
    "discrete": [shortened("grid-cn/2", 6), shortened("cn/4", 4), shortened("smax/3m", 14)],
    "mixed": ALL_FAMILIES,
    "continuous": [shortened("mamujoco/hopper-3x1", 3), shortened("mamujoco/swimmer-2x1", 2)],
    "imagined": [imagined, shortened("cn/3", 3)],
}


def stream_at(makers, index, native=False, render_mode=None):
    stream = TaskStream([partial(maker, render_mode) for maker in makers], native=native, render_mode=render_mode)
    stream.load_state_dict(stream.state_dict() | {"task_index": index})
    return stream


@pytest.mark.parametrize(("name", "index"), [(name, i) for name, tasks in STREAMS.items() for i in range(len(tasks))])
def test_a_padded_stream_conforms_in_each_task(name, index):
    check_conformance(partial(stream_at, STREAMS[name], index))


@pytest.mark.parametrize("index", [1, 2, 3])
def test_a_native_stream_conforms_in_each_task(index):
    check_conformance(partial(stream_at, ALL_FAMILIES, index, True))


def visits(stream, episodes, seed=None):
    """The task of each episode, which must not change within it."""
    played = [
        {info["task_index"] for moment in episode(stream, seed) for info in moment.infos.values()}
        for _ in range(episodes)
    ]
    return [index for (index,) in played]


def test_it_moves_on_between_episodes_and_stays_on_the_last_task():
    stream = TaskStream(CN, steps_per_task=30)
    assert visits(stream, 5) == [0, 0, 1, 1, 2] and not stream.finished
    assert visits(stream, 2) == [2, 2] and stream.finished
    assert visits(TaskStream(CN, [25, 51, 1]), 5) == [0, 1, 1, 1, 2]


def test_resets_are_not_counted_and_no_budget_means_no_move():
    stream = TaskStream(CN, steps_per_task=1)
    assert [stream.reset()[1]["agent_0"]["task_index"] for _ in range(3)] == [0, 0, 0]
    assert visits(TaskStream(CN), 2) == [0, 0]


def test_set_task_waits_for_the_next_reset_and_the_stream_goes_on_from_there():
    stream = TaskStream(CN, steps_per_task=50)
    visits(stream, 3)
    stream.reset()
    stream.set_task(0)
    assert stream.step(dict.fromkeys(stream.agents, 0))[-1]["agent_0"]["task_index"] == stream.task_index == 1
    assert visits(stream, 4) == [0, 0, 1, 1]


def test_evaluating_other_tasks_costs_no_steps():
    stream = TaskStream(CN, steps_per_task=50)
    visits(stream, 1)
    stream.training = False
    stream.set_task(1)
    assert visits(stream, 3) == [1, 1, 1]
    stream.training = True
    assert visits(stream, 2) == [0, 1]


def test_a_visit_ends_when_training_is_switched_on():
    stream = TaskStream(CN)
    stream.training = False
    stream.set_task(1)
    stream.training = True
    stream.training = False
    assert visits(stream, 1) == [0]


def test_evaluating_leaves_the_training_episodes_and_the_training_task_alone():
    built = []

    def counted():
        built.append(make("cn/2"))
        built[-1].training = True
        return built[-1]

    stream, undisturbed = TaskStream([counted, "cn/3"]), TaskStream(["cn/2", "cn/3"])
    stream.reset(seed=1), undisturbed.reset(seed=1)
    for visited in (1, 0, 1):
        stream.training = False
        stream.set_task(visited)
        stream.reset(seed=0), stream.reset()
        assert built[-1].training == (visited != 0)
        stream.training = True
        assert same(stream.reset(), undisturbed.reset())
    assert len(built) == 2  # one to describe it, and one to play


def test_the_seeds_of_an_evaluation_do_not_replace_those_of_training():
    stream, undisturbed = TaskStream(["cn/2"]), TaskStream(["cn/2"])
    stream.reset(seed=1), undisturbed.reset(seed=1)
    evaluate(stream, lambda seen, _: dict.fromkeys(seen, 0), 1, max_steps=1)
    record(stream, episodes=1, max_steps=1)
    assert same(stream.reset(), undisturbed.reset())


def test_a_native_stream_cannot_be_recorded_across_other_spaces():
    with pytest.raises(DataError, match="moved from cn/2 to cn/3"):
        record(TaskStream(CN, 25, native=True), episodes=2)


def test_evaluating_at_a_tasks_end_does_not_repeat_it():
    stream = TaskStream(CN, steps_per_task=25)
    visits(stream, 1)
    stream.training = False
    stream.set_task(2)
    visits(stream, 1)
    stream.training = True
    assert visits(stream, 2) == [1, 2]


@pytest.mark.parametrize("native", [False, True])
def test_a_saved_position_goes_on_with_the_same_episodes(native):
    stream, resumed = TaskStream(CN, 50, native=native), TaskStream(CN, 50, native=native)
    visits(stream, 3, seed=4)
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert resumed.task_index == 1 and resumed.task_spec == stream.task_spec
    for _ in range(2):
        assert same(stream.reset(), resumed.reset())
        (
            evaluate(stream, lambda seen, _: dict.fromkeys(seen, 1), 1),
            evaluate(resumed, lambda seen, _: dict.fromkeys(seen, 1), 1),
        )
    assert resumed.state_dict() == stream.state_dict() and resumed.task_index == 2


def test_native_mode_shows_each_tasks_own_spaces():
    stream = TaskStream(["cn/2", Drift, "lbf/bottom"], steps_per_task=1, native=True)
    for bare in (make("cn/2"), Drift(), make("lbf/bottom")):
        assert same(stream.reset(seed=5)[0], bare.reset(seed=5)[0]) and stream.possible_agents == bare.possible_agents
        assert all(stream.action_space(agent) == bare.action_space(agent) for agent in bare.agents)
        stream.step({agent: bare.action_space(agent).sample() for agent in bare.agents})


class Chatty(Corridor):
    def info(self, agent):
        return super().info(agent) | {"note": "text"} | ({"effort": np.ones(2)} if self.steps else {})


def test_infos_hold_the_numeric_keys_of_all_tasks_from_the_start():
    stream = TaskStream([Chatty, "mamujoco/ant-4x2", imagined])
    info = stream.reset(seed=0)[1]["agent_0"]
    assert set(info) == {"box_mask", "dummy", "task_index", "effort", "velocity", "uncertainty"}
    infos = stream.step({agent: np.zeros(6) for agent in stream.agents})[-1]
    assert (info["effort"].tolist(), infos["agent_0"]["effort"].tolist()) == ([0, 0], [1, 1])


def test_logs_of_foreign_tasks_get_their_real_horizon():
    assert record(TaskStream([Drift]), episodes=2).spec.horizon == 10


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: TaskStream([]), "a list of 1 to"),
        (lambda: TaskStream("lbf"), "TaskStream.named"),
        (lambda: TaskStream([make("cn/2")]), "functions that make an environment"),
        (lambda: TaskStream([dict]), "ParallelEnv"),
        (lambda: TaskStream(["cn3"]), "Did you mean 'cn/3'"),
        (lambda: TaskStream(CN, 0), "steps_per_task"),
        (lambda: TaskStream(CN, [5, 5]), "2 numbers.*3 tasks"),
        (lambda: TaskStream(CN).set_task(3), "no task 3"),
        (lambda: TaskStream(CN).set_task(-1), "at least 0"),
        (lambda: TaskStream(CN).load_state_dict({}), "not a position"),
        (lambda: TaskStream(CN).load_state_dict(TaskStream(CN[:2]).state_dict()), "in a stream of"),
        (lambda: TaskStream([Drift]).datasets("poor"), "made by a function"),
        (lambda: TaskStream(CN).datasets("good"), "quality must be"),
        (lambda: TaskStream.named("marines"), "'smax/marines' or 'smac/marines'"),
        (lambda: TaskStream.named("gridcn"), "Did you mean 'grid-cn'"),
        (lambda: TaskStream.named("lbf", version=2), r"versions \[1\]"),
    ],
)
def test_bad_input_is_explained(call, cause):
    with pytest.raises(ConfigError, match=cause):
        call()


def test_a_closed_stream_needs_a_reset():
    stream = TaskStream(CN)
    stream.reset()
    stream.close()
    with pytest.raises(ResetNeededError):
        stream.state()


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ["grid-cn/2", "cn/3", "lbf/5x5-2p-1f", "smax/3m"],
        ["mamujoco/ant-4x2", "smax/3m", "mamujoco/humanoid-9_8", "grid-cn/5"],
    ],
)
def test_built_in_tasks_show_the_same_as_wrapped_ones(names, native):
    direct = TaskStream(names, native=native)
    general = TaskStream([lambda name=name: BaseParallelWrapper(make(name)) for name in names], native=native)
    for index in range(len(names)):
        direct.set_task(index), general.set_task(index)
        (observations, infos), _ = direct.reset(seed=index), general.reset(seed=index)
        policy = RandomPolicy(direct.task_spec)
        policy.reset(0)
        for _ in range(100):
            actions = ask(policy, direct, observations, infos)
            observations, *_, infos = shown = direct.step(actions)
            np.testing.assert_equal(shown, general.step(actions))
            np.testing.assert_equal((direct.agents, direct.state()), (general.agents, general.state()))
            if not direct.agents:
                break
