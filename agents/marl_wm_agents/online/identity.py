"""Tells a run's folder what MAPPO plays in: by its settings and its code, and by what it does in seeded episodes.

Each fact has a name. One that does not come out the same each time says nothing, and is left out.
"""

import inspect
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_agents.online.environments import EnvBatch, ModelEnvBatch, ParallelEnvBatch
from marl_wm_agents.online.wrappers import shapers_of, stores_of
from marl_wm_envs.core.arrays import pack_observations
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.env import layers, stream_in
from marl_wm_envs.core.evaluation import ask, live_agents, raw_step
from marl_wm_envs.core.policy import BatchPolicy, RandomPolicy
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.state import HeldState
from marl_wm_envs.core.unshaped import unshaped
from marl_wm_envs.shaping.gate import SETTINGS
from marl_wm_envs.shaping.parallel import PotentialShaping
from marl_wm_envs.shaping.rule import ShapingRule
from marl_wm_envs.shaping.solar import SolarShaping
from marl_wm_envs.streams.stream import TaskStream
from marl_wm_envs.tasks.starcraft import StarCraft
from marl_wm_envs.training.identity import code_identity, fingerprint, is_users_code, readable
from marl_wm_envs.training.run import Run, check_same_run, read_manifest
from marl_wm_envs.world_model.env import WorldModelEnv
from marl_wm_envs.world_model.model import WorldModel, identity_of
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv

Facts = dict[str, Any]

PROBE_EPISODES, PROBE_STEPS = 8, 512
# Arguments that every reset overrides, or that say where to run, draw or write.
INCIDENTAL = re.compile(r"(^|_)(seed|rng|render|device|port|verbose|debug|logs?|logger|dir|folder)($|_)")


class EarlyStop:
    """A callback that ended a run was one of its inputs. One that only watched may change."""

    def __init__(self, run: Run | None, callback: object) -> None:
        self.run, self.has_stopped = run, False
        self._identity = run and code_identity(callback, scalars_only=True)

    def state_dict(self) -> Facts:
        return {"by": self._identity if self.has_stopped else None}

    def load_state_dict(self, state: Facts) -> None:
        assert self.run is not None
        if (callback := state["by"]) is not None:
            check_same_run(self.run.folder, {"after_round": callback}, {"after_round": self._identity})
        self.has_stopped = callback is not None


def identity(run: Run, stage: str, envs: EnvBatch, teacher: BatchPolicy | None) -> Facts:
    """The settings of this call. Where no fact contradicts those that the folder has for `stage`, they are those."""
    facts: Facts = {"task": envs.spec.name, "spaces": fingerprint(envs.spec.to_dict())}
    if isinstance(envs, ModelEnvBatch):
        facts |= {"layers": ["VectorWorldModelEnv"], "side_by_side": envs.env.num_envs, **_of_model(envs.env)}
    else:
        assert isinstance(envs, ParallelEnvBatch)
        starts = [store.start_of(fingerprint([run.folder, stage])) for store in stores_of(envs.envs)]
        facts |= {"layers": _names(envs.envs[0]), "gates_at_the_start": fingerprint(starts)}
        if envs.make is not None:
            facts |= _of_environment(envs.make)
    facts["teacher"] = "none" if teacher is None else type(teacher).__name__
    if teacher is not None:
        facts |= _under("teacher", _of_teacher(teacher, envs))
    known = read_manifest(run.folder)["stages"].get(stage, {}).get("played")
    return known if known and all(known.get(name, fact) == fact for name, fact in facts.items()) else facts


def _of_environment(make: Callable[[], ParallelEnv]) -> Facts:
    """Two are made, since a factory may draw each one anew. One plays twice, since it may remember its episodes."""
    with closing(make()) as first, closing(make()) as second:
        return _agreed(*(_of_stack(env) for env in (first, first, second)))


def _of_stack(env: ParallelEnv) -> Facts:
    if (stream := stream_in(env)) is None:
        return _of_task(env)
    facts = {"stream": fingerprint([stream._budgets, stream.native, stream.training, stream._visit])}
    facts |= {f"stream.{name}": value for name, value in stream.state_dict().items() if name != "random_state"}
    training, visit, stream.training = stream.training, stream._visit, False
    for index, task in enumerate(stream.tasks):
        if index == 0 or not isinstance(task, str):  # a name says all, but the wrappers around it must be seen once
            stream.set_task(index)
            facts |= _under(f"task_{index}", _of_task(env))
    stream.training, stream._visit = training, visit
    return facts


def _of_task(env: ParallelEnv) -> Facts:
    if any(isinstance(layer, StarCraft) for layer in layers(env)):  # a reset would start another game
        return _settings(env)
    with _global_chance_fixed():
        unshaped(env.reset, seed=0)
        before = _settings(env)
        return _behaviour(env) | _agreed(before, _settings(env))


def _behaviour(env: ParallelEnv) -> Facts:
    """Hashes of random play. Noise in one of them leaves the others to tell environments apart."""
    (spec, has_state, _), state = describe(env), HeldState(env)
    spec, policy = replace(spec, double_precision=True), RandomPolicy(spec)
    shapers = [shaper for shaper in shapers_of(env) if not isinstance(shaper, SolarShaping)]
    seen: dict[str, list[Any]] = {name: [] for name in ("observations", "states", "rewards", "endings", "potentials")}
    for episode in range(PROBE_EPISODES):
        observations, infos = unshaped(env.reset, seed=episode)
        policy.reset(episode)
        live = list(env.agents)
        while live and len(seen["rewards"]) < PROBE_STEPS:
            seen["observations"] += pack_observations(spec, observations, infos)
            seen["states"] += [flatten(spec.state_space, state(), np.float64)] if has_state else []
            seen["potentials"] += map(_potential, shapers)
            step = raw_step(env, ask(policy, env, observations, infos), f"probe episode {episode}")
            observations, rewards, terminated, truncated, infos = step
            seen["rewards"].append([rewards.get(agent, 0.0) for agent in live])
            seen["endings"].append([[bool(flags.get(a)) for a in live] for flags in (terminated, truncated)])
            live = live_agents(env, terminated, truncated)
    return {f"{name}_of_random_play": _rounded_hash(values) for name, values in seen.items()}


def _potential(shaper: PotentialShaping) -> Any:
    return shaper.potential(shaper._read_by(shaper.potential))


def _rounded_hash(values: list[Any]) -> str:
    """Of the first 30 bits, since the last ones differ between processors."""
    fractions, exponents = np.frexp(np.concatenate([np.zeros(0), *(np.asarray(v, float).ravel() for v in values)]))
    return fingerprint(np.ldexp(np.round(fractions * 2**30), exponents) + 0.0)


@contextmanager
def _global_chance_fixed() -> Iterator[None]:
    """Many environments draw from the global generators. Training then finds them as they were."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _names(env: ParallelEnv) -> list[str]:
    return [type(layer).__name__ for layer in layers(env)]


def _settings(env: ParallelEnv) -> Facts:
    """Random play misses what is rare, such as a distant goal."""
    facts = {"all_layers": _names(env)}
    for depth, layer in enumerate(layers(env)):
        if isinstance(layer, PotentialShaping):
            own = _of_shaping(layer)
        elif isinstance(layer, WorldModelEnv):
            own = _of_model(layer)
        else:
            own = {} if isinstance(layer, TaskStream) else _arguments(layer)
        facts |= _under(f"{type(layer).__name__}[{depth}]", own | _code(type(layer)))
    return facts


def _of_model(env: WorldModelEnv | VectorWorldModelEnv) -> Facts:
    rules = env._imagination.rules
    return _facts({"model": env.model, **{field.name: getattr(rules, field.name) for field in fields(rules)}})


def _of_shaping(shaper: PotentialShaping) -> Facts:
    values = {field.name: getattr(shaper, field.name) for field in fields(ShapingRule)} | {"training": shaper.training}
    values["gate"] = shaper.gate and {name: getattr(shaper.gate, name) for name in SETTINGS}
    if isinstance(shaper, SolarShaping):
        values |= {"strength": shaper.strength, "layout": shaper._layout, "has_data": shaper._logged is not None}
        if shaper._logged is None:  # it learns them as the run goes
            del values["potential"], values["weight"]
    return _facts(values)


def _of_teacher(teacher: BatchPolicy, envs: EnvBatch) -> Facts:
    """The caller resets it afterwards."""

    def content() -> Facts:
        if not is_users_code(type(teacher)):
            return {"content": fingerprint(teacher), "provenance": fingerprint(dict(teacher.provenance))}
        return {name: fingerprint(value) for name, value in vars(teacher).items()} | _code(type(teacher))

    before = content()
    teacher.act_batch(envs.now.observations, envs.now.masks)
    return _agreed(before, content())


def _arguments(layer: object) -> Facts:
    """What it has kept of its constructors' arguments. Its other attributes change as it plays."""
    own, names = getattr(layer, "__dict__", {}), set[str]()
    for kind in type(layer).__mro__:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            names |= inspect.signature(constructor).parameters.keys()
    kept = {key: own[key] for name in sorted(names) for key in (name, f"_{name}") if key in own}
    kept |= own.get("_ezpickle_kwargs", {})
    return _facts({name: value for name, value in kept.items() if _is_setting(value) and not INCIDENTAL.search(name)})


def _is_setting(value: object) -> bool:
    plain = isinstance(value, Number | str | Enum | np.generic | np.ndarray | tuple | list | Mapping | WorldModel)
    return plain or value is None or is_dataclass(value) or (callable(value) and not hasattr(value, "reset"))


def _facts(values: Mapping[str, Any]) -> Facts:
    facts: Facts = {}
    for name, value in values.items():
        if isinstance(value, WorldModel):
            facts[name] = identity_of(value)
        elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            facts |= {name: fingerprint(sorted(value)), **_under(name, _facts(value))}
        elif callable(value):
            constants = code_identity(value, scalars_only=True)
            facts |= {name: constants.pop("code"), **_under(name, constants)}
        else:
            facts[name] = "none" if value is None else readable(value)
    return facts


def _code(kind: type) -> Facts:
    return code_identity(kind, scalars_only=True) if is_users_code(kind) else {}


def _agreed(first: Facts, *others: Facts) -> Facts:
    return {name: fact for name, fact in first.items() if all(other.get(name) == fact for other in others)}


def _under(prefix: str, facts: Facts) -> Facts:
    return {f"{prefix}.{name}": fact for name, fact in facts.items()}
