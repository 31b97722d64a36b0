"""Hashes of what a run along a stream is given, beside its logs: its tasks, and a learner that is not ours."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from marl_wm_agents.agent import Agent
from marl_wm_envs.core.evaluation import evaluate
from marl_wm_envs.core.policy import RandomPolicy
from marl_wm_envs.streams.stream import TaskStream
from marl_wm_envs.training.identity import code_identity, fingerprint, readable
from marl_wm_envs.world_model.env import WorldModelEnv
from marl_wm_envs.world_model.model import identity_of

PROBE_EPISODES, PROBE_STEPS = 8, 200


def learner_identity(learner: object, changing: Sequence[str] = ()) -> dict[str, Any]:
    """Its code and the constants that this reads, and as `self.name` its attributes but for those `changing`."""
    if isinstance(learner, Agent):
        return code_identity(type(learner)) | {name: readable(value) for name, value in asdict(learner.config).items()}
    attributes = {f"self.{name}": value for name, value in getattr(learner, "__dict__", {}).items() if name != "device"}
    return code_identity(type(learner)) | {k: readable(v) for k, v in attributes.items() if k not in changing}


def task_identities(stream: TaskStream) -> dict[str, str]:
    """A built-in task is known by its spec, a model by its content, and any other by what random play meets in it."""
    found = {}
    for index, (task, spec) in enumerate(zip(stream.tasks, stream.specs, strict=True)):
        content: object = None
        if isinstance(task, partial) and task.func is WorldModelEnv and task.args:
            content = identity_of(task.args[0]), {k: v for k, v in task.keywords.items() if k != "device"}
        elif not isinstance(task, str) and (content := _played(stream, index)) != _played(stream, index):
            content = None  # a seed does not fix its episodes
        found[str(index)] = fingerprint([spec.to_dict(), content])
    return found


def _played(stream: TaskStream, index: int) -> str:
    policy, seen = RandomPolicy(stream.specs[index] if stream.native else stream.task_spec), []
    policy.reset(0)

    def watched(observations: dict[str, Any], infos: dict[str, Any]) -> dict[str, Any]:
        seen.append(fingerprint(observations))
        return policy(observations, infos)

    stream.set_task(index)
    played = evaluate(stream, watched, PROBE_EPISODES, 0, max_steps=PROBE_STEPS)
    return fingerprint([seen, np.float32(played.returns), played.lengths])
