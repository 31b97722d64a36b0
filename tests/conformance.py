"""What every ParallelEnv of ours promises. PettingZoo's own test passes much that breaks trainers."""

import inspect
import warnings
from copy import deepcopy
from dataclasses import replace
from itertools import combinations, count
from typing import NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test, parallel_test

from marl_wm_envs import ActionError, ResetNeededError, TaskStream, make
from marl_wm_envs.core.action_codes import ActionCode
from marl_wm_envs.core.spaces import flat_bounds, leaves, unflatten

SEEDS = range(2)
# Earlier releases of PettingZoo's test ignore a mask in the infos, and so play illegal actions.
READS_INFO_MASKS = "infos" in inspect.signature(parallel_test.sample_action).parameters


class Moment(NamedTuple):
    """What an environment shows after a reset, where the rewards and flags are None, or after a step."""

    observations: dict
    rewards: dict | None
    terminated: dict | None
    truncated: dict | None
    infos: dict
    state: np.ndarray
    agents: list


def check_conformance(make_env, skip=()):
    """Raise AssertionError for the first promise that `make_env(render_mode=None)` breaks.

    Random play must reach the time limit in one of 50 episodes, and nothing else may truncate.
    """
    for check in CHECKS:
        if check not in skip:
            check(make_env)


def shortened(name, horizon):
    """Makes a built-in task whose time limit comes soon enough for random play to reach it."""

    def make_env(render_mode=None):
        env = make(name, render_mode=render_mode)
        env.task_spec = replace(env.task_spec, horizon=horizon)
        return env

    return make_env


def time_limit(env):
    return env.specs[env.task_index].horizon if isinstance(env.unwrapped, TaskStream) else env.task_spec.horizon


def reset(env, seed, options=None):
    observations, infos = env.reset(seed=seed, options=options)
    return Moment(observations, None, None, None, infos, env.state(), list(env.agents))


def step(env, actions):
    return Moment(*env.step(actions), env.state(), list(env.agents))


def legal_actions(env, moment, rng):
    actions = {}
    for agent in env.agents:
        space = env.action_space(agent)
        if isinstance(space, spaces.Discrete):
            assert "action_mask" in moment.infos[agent], f"the info of {agent} has no mask"
            actions[agent] = space.start + rng.choice(np.flatnonzero(moment.infos[agent]["action_mask"]))
        elif not isinstance(space, spaces.Box):
            actions[agent] = legal_parts(space, moment.infos[agent].get("action_mask"), rng)
        else:
            actions[agent] = np.clip(rng.normal(size=space.shape), space.low, space.high).astype(space.dtype)
    return actions


def legal_parts(space, mask, rng):
    mask = None if mask is None else ActionCode(space).joined_mask(mask)
    values = []
    for leaf in leaves(space):
        for low, high in flat_bounds(leaf).T:
            if isinstance(leaf, spaces.Box):
                values.append(np.clip(rng.normal(), low, high))
            else:
                count = int(high - low + 1)
                legal, mask = (np.ones(count), None) if mask is None else np.split(mask, [count])
                values.append(low + rng.choice(np.flatnonzero(legal)))
    return unflatten(space, np.array(values))


def play(env, seed, options=None):
    """Yield the moments of an episode of random play. The caller may spoil each before the next is made."""
    rng, moment = np.random.default_rng(seed), reset(env, seed, options)
    for steps in count():
        actions = legal_actions(env, moment, rng)
        yield moment
        if not env.agents:
            return
        assert steps < env.task_spec.horizon, "the episode outlasts task_spec.horizon"
        given = deepcopy(actions)
        moment = step(env, actions)
        assert same(actions, given), "step() changed the caller's actions"


def episode(env, seed, options=None):
    return [deepcopy(moment) for moment in play(env, seed, options)]


def same(a, b):
    return data_equivalence(a, b, exact=True)


def containers(value):
    """Every dict and array within `value`, the innermost first."""
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from containers(part)
    if isinstance(value, dict | np.ndarray):
        yield value


def assert_inside(space, value, what):
    if isinstance(space, spaces.Dict):
        assert set(value) == set(space), f"{what} has other keys than its space"
        for key, part in space.items():
            assert_inside(part, value[key], f"{what}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        assert isinstance(value, tuple) and len(value) == len(space), f"{what} is no tuple of its space's length"
        for index, part in enumerate(space):
            assert_inside(part, value[index], f"{what}[{index}]")
    else:
        assert getattr(value, "dtype", None) == space.dtype, f"{what} does not have its space's dtype"
        assert space.contains(value) and np.isfinite(value).all(), f"{what} is outside its space: {value}"


def assert_refused(call, error, *words):
    try:
        call()
    except Exception as raised:
        assert isinstance(raised, error), f"expected {error.__name__} naming {words}, got {raised!r}"
        assert all(word in str(raised) for word in words), f"the error does not name {words}: {raised}"
    else:
        raise AssertionError(f"no {error.__name__} naming {words} was raised")


def check_attributes(make_env):
    env = make_env()
    spec = env.task_spec
    assert isinstance(env, ParallelEnv)
    assert env.render_mode is None, "render_mode is not None by default"
    assert env.metadata.get("name") and "rgb_array" in env.metadata.get("render_modes", ()), "metadata is incomplete"
    assert env.possible_agents == list(spec.agents), "possible_agents differ from task_spec's"
    assert env.state_space == spec.state_space, "state_space differs from task_spec's"
    for agent in spec.agents:
        assert env.observation_space(agent) == spec.observation_spaces[agent], "a space differs from task_spec's"
        assert env.action_space(agent) == spec.action_spaces[agent], "a space differs from task_spec's"


def check_spaces(make_env):
    env = make_env()
    for seed in SEEDS:
        for moment in play(env, seed):
            assert_inside(env.state_space, moment.state, "the state")
            for agent, observation in moment.observations.items():
                assert_inside(env.observation_space(agent), observation, f"the observation of {agent}")


def check_infos(make_env):
    env = make_env()
    keys = {agent: set(info) for agent, info in reset(env, 0).infos.items()}
    for seed in SEEDS:
        for moment in play(env, seed):
            for agent, info in moment.infos.items():
                assert set(info) == keys[agent], f"the info keys of {agent} change: {set(info) ^ keys[agent]}"
                for key, value in info.items():
                    value = np.concatenate(value) if key == "action_mask" and isinstance(value, tuple) else value
                    numeric = np.asarray(value).dtype.kind in "biuf" and np.isfinite(value).all()
                    assert numeric, f"info[{key!r}] is not numeric: {value!r}"
                if isinstance(space := env.action_space(agent), spaces.Discrete):
                    assert_inside(spaces.MultiBinary(int(space.n)), info["action_mask"], f"the mask of {agent}")
                    if isinstance(seen := moment.observations[agent], dict) and "action_mask" in seen:
                        assert np.array_equal(seen["action_mask"], info["action_mask"]), "the two masks disagree"


def check_endings(make_env):
    env, timed_out = make_env(), False
    for seed in range(50):
        first, *moments = episode(env, seed)
        acting = first.agents
        assert acting == list(first.observations) == list(first.infos) == env.possible_agents, "reset() omits agents"
        for steps, moment in enumerate(moments, 1):
            assert all(set(part) == set(acting) for part in moment[:5]), "step() does not report on who acted"
            assert all(isinstance(r, float) and np.isfinite(r) for r in moment.rewards.values()), "a reward is no float"
            flags = [*moment.terminated.values(), *moment.truncated.values()]
            assert all(isinstance(flag, bool) for flag in flags), "an ending flag is no bool"
            survivors = [agent for agent in acting if not moment.terminated[agent]]
            if steps == time_limit(env):
                assert all(moment.truncated[agent] for agent in survivors), "no truncation at the time limit"
                timed_out |= bool(survivors)
                survivors = []
            else:
                assert not any(moment.truncated.values()), "truncation before the time limit"
            assert moment.agents == survivors, "env.agents disagrees with the ending flags"
            acting = survivors
        if timed_out and seed >= SEEDS[-1]:
            return
    raise AssertionError("the time limit was never a truncation")


def check_fresh_objects(make_env):
    env = make_env()
    handed_out = [part for moment in play(env, 0) for part in containers(moment)]
    assert len(set(map(id, handed_out))) == len(handed_out), "a dict or array is handed out twice"
    arrays = [part for part in handed_out if isinstance(part, np.ndarray)][:60]
    assert not any(np.shares_memory(a, b) for a, b in combinations(arrays, 2)), "arrays share memory"

    expected, seen = episode(env, 0), []
    for moment in play(env, 0):
        seen.append(deepcopy(moment))
        for part in containers(moment):
            part.clear() if isinstance(part, dict) else part.fill(7)
    assert same(seen, expected), "writing into what was handed out changes the episode"


def check_seeding(make_env):
    used = make_env()
    for seed in SEEDS:
        expected = episode(make_env(), seed)
        episode(used, seed + 10)
        assert same(episode(used, seed), expected), "a seed does not fix the episode after another"
        step(used, legal_actions(used, reset(used, None), np.random.default_rng(0)))
        assert same(episode(used, seed), expected), "a seed does not fix the episode after an abandoned one"


def check_unknown_options(make_env):
    env = make_env()
    try:
        with_options = episode(env, 0, {"no such option": 1})
    except Exception as error:
        raise AssertionError(f"unknown reset options are not ignored: {error!r}") from error
    assert same(with_options, episode(env, 0)), "unknown reset options are not ignored"


def check_pickling(make_env):
    env = make_env()
    assert same(episode(cloudpickle.loads(cloudpickle.dumps(env)), 0), episode(env, 0)), "a pickled copy differs"
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        moment = step(env, legal_actions(env, reset(env, seed), rng))
        copy = cloudpickle.loads(cloudpickle.dumps(env))
        assert copy.agents == env.agents, "a pickled copy loses the episode"
        while env.agents:
            actions = legal_actions(env, moment, rng)
            moment = step(env, actions)
            assert same(step(copy, actions), moment), "a pickled copy loses the episode"


def check_copies(make_env):
    """Trainers copy one environment, and reset the copies without a seed."""

    def starts(seed):
        env = make_env()
        if seed is not None:
            env.reset(seed=seed)
        copies = [cloudpickle.loads(cloudpickle.dumps(env)) for _ in range(2)]
        return [[reset(copy, None).state for _ in range(12)] for copy in copies]

    seeded = starts(0)
    assert not same(*starts(None)) and not same(*seeded), "copies play the same episodes"
    assert same(starts(0), seeded), "a seed before the copying does not fix the copies' episodes"


def check_order(make_env):
    env = make_env()
    actions = {agent: env.action_space(agent).sample() for agent in env.possible_agents}
    assert_refused(lambda: env.step(actions), ResetNeededError, "before reset")
    episode(env, 0)
    assert_refused(lambda: env.step(actions), ResetNeededError, "episode 0", "reset")


def bad_actions(space, info):
    """Pairs of an action and the words that its error must hold."""
    if isinstance(space, spaces.Discrete):
        yield from ((action, "out of range") for action in (space.start - 1, space.start + space.n))
        yield from ((space.start + index, "illegal") for index in np.flatnonzero(info["action_mask"] == 0))
        yield space.start + 0.5, "whole number"
    elif not isinstance(space, spaces.Box):
        yield 0.5, ""
    else:
        if np.isfinite(space.high).any():
            yield np.where(np.isfinite(space.high), 2 * abs(space.high) + 1, np.maximum(space.low, 0)), "out of range"
        yield np.full(space.shape, np.nan), "NaN"


def check_bad_actions(make_env):
    env, undisturbed = make_env(), make_env()

    def refused(actions, *words):
        assert_refused(lambda: env.step(actions), ActionError, *words)

    for index, seed in enumerate(SEEDS):
        seen = []
        for steps, moment in enumerate(play(env, seed)):
            seen.append(deepcopy(moment))
            good, where = legal_actions(env, moment, np.random.default_rng(0)), f"episode {index}, step {steps}"
            for agent in (agent for agent in good if not moment.infos[agent].get("dummy")):
                refused({a: action for a, action in good.items() if a != agent}, where, str(agent), "missing")
                for action, cause in bad_actions(env.action_space(agent), moment.infos[agent]):
                    refused(good | {agent: action}, where, str(agent), cause)
        assert same(seen, episode(undisturbed, seed)), "a refused action changes the episode"


def check_rendering(make_env):
    env, blind, pictures = make_env(render_mode="rgb_array"), make_env(), set()
    assert env.render_mode == "rgb_array", "render_mode is not kept"
    for seed in SEEDS:
        seen = []
        for moment in play(env, seed):
            seen.append(deepcopy(moment))
            picture = env.render()
            assert picture.dtype == np.uint8 and picture.ndim == 3 and picture.shape[2] == 3, "the picture is not RGB"
            assert (picture != picture[0, 0]).any(), "the picture is blank"
            pictures.add(hash(picture.tobytes()))
        assert same(seen, episode(blind, seed)), "rendering changes the episode"
    assert len(pictures) > 1, "the picture never changes"
    assert blind.render() is None, "render() gives a picture without a render_mode"


def check_pettingzoo(make_env):
    env = make_env()
    if not READS_INFO_MASKS and any("action_mask" in info for info in env.reset()[1].values()):
        return
    env = make_env()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="pettingzoo")
        parallel_api_test(env, num_cycles=env.task_spec.horizon)


CHECKS = (
    check_attributes,
    check_order,
    check_spaces,
    check_infos,
    check_endings,
    check_seeding,
    check_fresh_objects,
    check_unknown_options,
    check_pickling,
    check_bad_actions,
    check_rendering,
    check_pettingzoo,
)
