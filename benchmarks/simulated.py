"""The measures on tasks whose simulator can judge the model. Each takes a run and gives plain numbers."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from marl_wm_agents import CQL
from marl_wm_envs import Dataset, WorldModel, evaluate, make, record, report, scripted_policy
from marl_wm_envs.core.policy import Policy
from stock_ppo import train_ppo

LOG_NOISE = {"lbf/6x6-2p-1f-coop": 0.85, "cn/3": 0.55}
NO_LAYOUT = "-no-layout"
LOGGED_EPISODES = 2000
FIXED_NOISES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
FIXED_EPISODES = 2000
LEARNER_EPISODES = 500
EVALUATION_SEED = 1_000_000  # no log or learner has it

Figures = dict[str, Any]


@dataclass
class Run:
    """One task and seed. Its logs and its model are kept in `folder`."""

    task: str
    seed: int
    folder: Path
    fit_threads: int = 1

    fixed_episodes = FIXED_EPISODES
    fixed_steps = None  # whole episodes
    learner_episodes = LEARNER_EPISODES

    def logs(self) -> Dataset:
        return record(make(self.task), scripted_policy(self.task, LOG_NOISE[self.task]), LOGGED_EPISODES, self.seed)

    @cached_property
    def data(self) -> Dataset:
        if not (path := self.folder / "data.h5").exists():
            self.logs().save(path)
        return Dataset.load(path)

    @cached_property
    def model(self) -> WorldModel:
        return WorldModel.load(self.folder / "model.safetensors", "cpu")

    def imagined(self, policy: Policy, episodes: int, steps: int | None = None) -> float:
        return float(self.model.rollout(None, policy, steps, episodes, seed=EVALUATION_SEED + self.seed).returns.mean())

    def real(self, policy: Policy, episodes: int, steps: int | None = None) -> float:
        return evaluate(make(self.task), policy, episodes, EVALUATION_SEED + self.seed, max_steps=steps).mean


class Undeclared(Run):
    """The same logs without their Layout."""

    def __init__(self, task: str, seed: int, folder: Path, fit_threads: int = 1) -> None:
        super().__init__(task.removesuffix(NO_LAYOUT), seed, folder, fit_threads)

    def logs(self) -> Dataset:
        return replace(data := super().logs(), spec=replace(data.spec, layout=None))


def real_logs(file: str) -> Path | None:
    folder = os.environ.get("MARL_WM_TEST_DATA")
    return Path(folder, "pymarl", file) if folder else None


def _fixed(run: Run, play: Callable[[Policy, int, int | None], float]) -> list[float]:
    return [play(scripted_policy(run.task, noise), run.fixed_episodes, run.fixed_steps) for noise in FIXED_NOISES]


def reference(run: Run) -> Figures:
    return {"real": _fixed(run, run.real)}


def fit(run: Run) -> Figures:
    torch.set_num_threads(run.fit_threads)
    data, started = run.data, time.perf_counter()
    model = WorldModel.fit(data, seed=run.seed, device="cpu")
    seconds = time.perf_counter() - started
    model.save(run.folder / "model.safetensors")
    figures = {"seconds": seconds, "threads": run.fit_threads, "data_return": float(data.returns.mean())}
    return figures | {"model": model.dynamics.description}


def held_out(run: Run) -> Figures:
    trust = report(run.model, run.data, seed=run.seed)
    trust.save(run.folder)
    measures = trust.measures
    return {
        "exact_observations": measures["exact_observations"],
        "reward_r2": measures["reward"]["r2"],
        **{name: value for name, value in measures["uncertainty"].items() if name != "bins"},
    }


def fixed_policies(run: Run) -> Figures:
    return {"imagined": _fixed(run, run.imagined)}


def ppo(run: Run) -> Figures:
    return _judged(run, train_ppo(run.model, run.seed))


def cql(run: Run) -> Figures:
    return _judged(run, CQL(seed=run.seed, device="cpu").learn(run.data, model=run.model))


def _judged(run: Run, policy: Policy) -> Figures:
    return {"imagined": run.imagined(policy, run.learner_episodes), "real": run.real(policy, run.learner_episodes)}


STAGES = (fit, held_out, fixed_policies, ppo, cql)
