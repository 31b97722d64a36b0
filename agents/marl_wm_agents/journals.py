"""An agent's part in a run's folder."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Protocol

import torch

from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.runs.identity import code_identity, digest, fingerprint, is_users_code
from marl_wm_envs.runs.journal import Journal
from marl_wm_envs.runs.parts import Part, State
from marl_wm_envs.runs.run import LAST_AGENT, Run, check_same_run


class Learner(Protocol):
    algorithm: str
    config: Any
    seed: int
    device: torch.device
    metrics: list[Any]

    def policy(self) -> Policy: ...

    def save(self, path: PathLike) -> None: ...


class EarlyStop:
    """A callback that ended a run was one of its inputs. One that only watched may change."""

    def __init__(self, run: Run | None, callback: object) -> None:
        self.run, self.has_stopped = run, False
        self._identity = run and code_identity(callback, scalars_only=True)

    def state_dict(self) -> State:
        return {"by": self._identity if self.has_stopped else None}

    def load_state_dict(self, state: State) -> None:
        assert self.run is not None
        if (callback := state["by"]) is not None:
            check_same_run(self.run.folder, {"after_round": callback}, {"after_round": self._identity})
        self.has_stopped = callback is not None


def agent_journal(
    agent: Learner, run: Run | None, before: int, settings: Mapping[str, Any], total: int, parts: Mapping[str, Part]
) -> Journal:
    """A call to `learn` after `before` updates is a stage of its own, so that a script of several calls resumes."""
    stage = f"{agent.algorithm}-from-{before}" if before else agent.algorithm
    settings = {"seed": agent.seed, **settings, "config": asdict(agent.config)}
    if run is None:
        return Journal(None, stage, settings, total, parts, agent.device)
    if before:
        settings["earlier_learning"] = fingerprint(agent.metrics)
    if is_users_code(type(agent)):
        settings["code"] = code_identity(type(agent))["code"]
    if foreseen := getattr(agent, "_foreseen", None):  # MultiTask's, which do not pass through `learn`
        settings["foreseen_data"] = list(map(digest, foreseen))
    judge = run.evaluate
    return Journal(
        *(run, stage, settings, total, parts, agent.device),
        on_save=lambda: agent.save(run.folder / LAST_AGENT),
        evaluate=None if judge is None else lambda: judge(agent.policy()),
        start=parts["networks"] if before else None,
    )
