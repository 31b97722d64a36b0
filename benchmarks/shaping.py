"""Does shaping help? SOLAR against its baselines and ablations on three sparse tasks. Run again, it goes on."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

import shaping_tables
from marl_wm_agents import BC, CQL, MAPPO, SOLAR, CQLConfig, SOLARConfig
from marl_wm_agents.replay import Replay
from marl_wm_envs import Dataset, SolarShaping, WorldModel, behaviour_policy, evaluate, make, record
from marl_wm_envs import Run as Folder
from marl_wm_envs.core.policy import Policy, RandomPolicy
from marl_wm_envs.core.uncertainty import PROBES
from marl_wm_envs.training.run import locked
from resumable import complete
from simulated import EVALUATION_SEED, LOGGED_EPISODES, Figures, Run, real_logs

FORAGING, BATTLE, GRID = TASKS = "lbf/8x8-2p-2f-coop", "smax/3m-sparse", "grid-cn/4"
UPDATES, POINTS, CURVE_EPISODES, FINAL_EPISODES = 3000, 10, 64, 300
ONLINE_STEPS = 300_000


class Sparse(Run):
    def logs(self) -> Dataset:
        if self.task == GRID:
            return Dataset.load(real_logs("grid-cn-4-expert.h5"), GRID)
        return record(make(self.task), behaviour_policy(self.task, "poor"), LOGGED_EPISODES, self.seed)

    def fitted(self) -> WorldModel:
        with locked(self.folder, wait=True):
            if not (path := self.folder / "model.safetensors").exists():
                WorldModel.fit(self.data, seed=self.seed, device="cpu").save(path)
        return self.model

    def success(self, policy: Policy, episodes: int = CURVE_EPISODES) -> float:
        """A return of 1 is all the food eaten, the battle won, or the landmarks covered."""
        return float((evaluate(self.env, policy, episodes, EVALUATION_SEED + self.seed).returns > 0.99).mean())

    def trained(self, agent: BC | CQL | MAPPO, *arguments: object, **options: object) -> Figures:
        self.env = make(self.task)
        with tempfile.TemporaryDirectory() as folder:
            run = Folder(folder, evaluate=self.success, evaluations=POINTS, checkpoint_seconds=1e9)
            agent.learn(*arguments, run=run, **options)
            points = [row for row in run.metrics if "evaluation" in row]
        return {
            "at": [row.get("update", row.get("step")) for row in points],
            "curve": [row["evaluation"] for row in points],
            "final": self.success(agent, FINAL_EPISODES),
        }


class Shuffled:
    """The paper's control: a model whose uncertainties belong to other steps."""

    def __init__(self, model: WorldModel) -> None:
        self.model, self.rng = model, np.random.default_rng(0)

    def uncertainty(self, *arrays: np.ndarray) -> np.ndarray:
        """The probe actions of one state stay together, or their mean would be nearly the same everywhere."""
        return self.rng.permutation(self.model.uncertainty(*arrays).reshape(PROBES, -1), axis=1).ravel()

    def __getattr__(self, name: str) -> object:
        return getattr(self.model, name)


@torch.no_grad()
def unseen_actions_are_worth_less(agent: CQL, data: Dataset) -> float:
    """Section 4.4: the share of held-out steps at which the logged action beats the mean of ten random legal ones."""
    data, policy = data.subsample(transitions=2000), RandomPolicy(data.spec)
    policy.reset(0)
    now, critic, codes = data.step_frames, agent._critic, agent._actors.codes
    frames, values = Replay.of(data, codes).frames.take(torch.from_numpy(now)), []
    for actions in [data.actions, *(policy.act_batch(data.observations[now], data.masks[now]) for _ in range(10))]:
        candidates = codes.encode(replace(data, actions=actions)).transpose(0, 1)[:, :, None]
        values.append(critic.values(critic(frames, candidates), torch.ones(*candidates.shape[:3], 1)).mean(0)[:, 0])
    return float((values[0] > torch.stack(values[1:]).mean(0)).float().mean())


def offline(
    kind: type[BC] | type[CQL], model: Callable[[Sparse], object] | None, changes: dict, run: Sparse
) -> Figures:
    fitted = run.fitted()
    agent = kind({CQL: CQLConfig(), SOLAR: SOLARConfig(**changes)}.get(kind), seed=run.seed, device="cpu")
    figures = run.trained(agent, run.data, UPDATES, **({"model": model(run)} if model else {}))
    if kind is SOLAR:
        figures |= {
            "gate": [row["gate"] for row in agent.history],
            **{n: agent.history[-1][n] for n in ("weights", "probe_updates")},
        }
    if model and not changes:
        figures["imagined"] = float((fitted.rollout(None, agent, None, FINAL_EPISODES).returns > 0.99).mean())
        if run.task != GRID:
            fresh = record(make(run.task), behaviour_policy(run.task, "poor"), 200, EVALUATION_SEED)
        figures["logged_above_random"] = unseen_actions_are_worth_less(agent, run.data if run.task == GRID else fresh)
    return figures


def online(shaped: bool, run: Sparse) -> Figures:
    agent, env = MAPPO(seed=run.seed, device="cpu"), make(run.task)
    env = SolarShaping(env, agent.config.gamma, throttle=None, central_critic=True) if shaped else env
    return run.trained(agent, env, ONLINE_STEPS)


def shuffled(run: Sparse) -> Shuffled:
    return Shuffled(run.model)


def solar(**changes: object) -> Callable[[Sparse], Figures]:
    return partial(offline, SOLAR, Sparse.fitted, changes)


EVERYWHERE = {
    "Behaviour cloning": partial(offline, BC, None, {}),
    "CQL alone": partial(offline, CQL, None, {}),
    "CQL with the model": partial(offline, CQL, Sparse.fitted, {}),
    "SOLAR": solar(),
}
ON_FORAGING = {
    "Paper mode": solar(mode="paper", hold=False),
    "A gate that closes again": solar(hold=False),
    "Always on": solar(gate="open"),
    "No throttle": solar(throttle="none"),
    "Shuffled uncertainty": partial(offline, SOLAR, shuffled, {"throttle": "exponential"}),
    "Threshold gate": solar(gate="threshold"),
    **{
        f"{name.capitalize()} alone": solar(features=(name,), novelty_weight=0.5)
        for name in ("coordination", "proximity", "novelty")
    },
    "Online MAPPO": partial(online, False),
    "Online MAPPO with SolarShaping": partial(online, True),
}


def measure(out: Path, task: str, row: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    return (EVERYWHERE | ON_FORAGING)[row](Sparse(task, seed, out / f"{task.replace('/', '-')}-{seed}"))


def main(
    tasks: tuple[str, ...] = TASKS,
    rows: tuple[str, ...] = (*EVERYWHERE, *ON_FORAGING),
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/solar"),
) -> None:
    """Prints the tables, and keeps the figures behind them in `out`/shaping.json. grid-cn/4 needs MARL_WM_TEST_DATA."""
    if unknown := (set(tasks) - set(TASKS)) | (set(rows) - {*EVERYWHERE, *ON_FORAGING}):
        raise SystemExit(f"unknown tasks or rows: {sorted(unknown)}")
    if GRID in tasks and not os.environ.get("MARL_WM_TEST_DATA"):
        print(f"Leaving out {GRID}: MARL_WM_TEST_DATA is not set")
        tasks = tuple(task for task in tasks if task != GRID)

    planned = [(t, row, seed) for t in tasks for row in rows for seed in seeds if row in EVERYWHERE or t == FORAGING]
    results = complete(out / "shaping.json", planned, partial(measure, out), workers)
    print(shaping_tables.tables(results, TASKS, [*EVERYWHERE, *ON_FORAGING]))


if __name__ == "__main__":
    tyro.cli(main)
