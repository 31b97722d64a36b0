"""Does what is learned in the default model hold, on noisy, partly observed or short logs? Run again, it goes on."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from degraded_tasks import (
    AntTask,
    BlindGait,
    ForagingTask,
    Logging,
    NavigationTask,
    OnParticles,
    TagTask,
    Task,
    TrueVecEnv,
)
from marl_wm_agents import BC, CQL, BCConfig, CQLConfig
from marl_wm_envs import WorldModel
from marl_wm_envs.core.policy import BatchPolicy, NoisyPolicy
from marl_wm_envs.interop.sb3 import WorldModelVecEnv
from marl_wm_envs.world_model.dynamics.forecasts import BAND_PATHS, Forecasts, band_stretches
from resumable import Results, complete
from simulated import EVALUATION_SEED, Figures
from stock_ppo import EPISODES, train_ppo_in

WORST = Logging(episodes=300, random=0.3, noise=0.02, hidden=True)
ROWS: dict[str, tuple[type[Task], Logging]] = {
    "clean": (NavigationTask, Logging()),
    "noise": (NavigationTask, Logging(noise=0.02)),
    "hidden": (NavigationTask, Logging(hidden=True)),
    "short": (NavigationTask, Logging(episodes=100)),
    "narrow": (NavigationTask, Logging(random=0.05)),
    "worst": (NavigationTask, WORST),
    "tag": (TagTask, WORST),
    "foraging": (ForagingTask, WORST),
    "ant": (AntTask, WORST),
}
# These differ from the clean row in their logs alone, so PPO in the true task is the same run.
SAME_TASK = {"short": "clean", "narrow": "clean"}
# "true" is PPO in the true task, and "offline" is BC against CQL with the model that has no Layout.
# "pessimistic" is the same with pessimism=1.
PLAIN, DECLARED, TRUE, OFFLINE, PESSIMISTIC = CELLS = "plain", "layout", "true", "offline", "pessimistic"
STEPS, BAND_STARTS = 600_000, 96
PLAYED = {OnParticles: 2000, ForagingTask: 500, AntTask: 60}
GAIT_NOISES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


class Cell:
    """One row and seed, with or without a Layout. Its model is kept in `folder`."""

    def __init__(self, row: str, has_layout: bool, seed: int, folder: Path) -> None:
        kind, logging = ROWS[row]
        self.row, self.task, self.seed = row, kind(logging, has_layout), seed
        self.path = folder / f"{row}-{DECLARED if has_layout else PLAIN}-{seed}.safetensors"
        self.episodes = next(count for base, count in PLAYED.items() if issubclass(kind, base))
        if isinstance(self.task, OnParticles):
            self.task.world.check()

    def real(self, policy: BatchPolicy | float) -> float:
        if isinstance(policy, BatchPolicy):
            policy.reset(self.seed)
        return float(self.task.play(policy, self.episodes, EVALUATION_SEED + self.seed).returns.mean())

    def judged(self, model: WorldModel, policy: BatchPolicy) -> Figures:
        imagined = model.rollout(None, policy, None, max(self.episodes, 500), seed=EVALUATION_SEED + self.seed)
        return {"imagined": float(imagined.returns.mean()), "real": self.real(policy)}

    def true(self) -> Figures:
        """Also the returns of random play and of the logger without its random actions, which score 0 and 1."""
        figures = {"lowest": self.real(1.0), "highest": self.real(0.0)}
        if not isinstance(self.task, AntTask):
            env = TrueVecEnv(ROWS[self.row][0](self.task.logging, False), EPISODES, self.seed)
            figures["real"] = self.real(train_ppo_in(env, self.task.spec, self.seed, STEPS))
        return figures

    def imagined(self) -> Figures:
        data, began = self.task.logs(self.seed), time.process_time()
        model = WorldModel.fit(data, seed=self.seed, device="cpu")
        figures: Figures = {"seconds": time.process_time() - began, "model": model.dynamics.description}
        model.save(self.path)
        figures |= {"candidates": model._choice["candidates"], "logged": float(data.returns.mean())}
        # The noise was calibrated on the held-out episodes, so the bands are measured on new ones.
        new = self.task.play(self.task.logging.random, 100, EVALUATION_SEED + self.seed)
        starts = band_stretches(new, np.arange(new.n_transitions), BAND_STARTS, self.seed)
        figures["bands"] = Forecasts.of(model.dynamics, new, *starts, BAND_PATHS).coverage()
        if isinstance(self.task, AntTask):
            gaits = [NoisyPolicy(BlindGait(self.task), noise) for noise in GAIT_NOISES]
            return figures | {"fixed": [self.judged(model, gait) for gait in gaits]}
        policy = train_ppo_in(WorldModelVecEnv(model, EPISODES), model.spec, self.seed, STEPS)
        return figures | self.judged(model, policy)

    def offline(self, **changes: float) -> Figures:
        data = self.task.logs(self.seed)
        model = (
            WorldModel.load(self.path, "cpu")
            if self.path.exists()
            else WorldModel.fit(data, seed=self.seed, device="cpu")
        )
        clone = BC(BCConfig(recurrent=True), seed=self.seed, device="cpu").learn(data)
        config = CQLConfig(recurrent=True, **changes)
        agent = CQL(config, seed=self.seed, device="cpu").learn(data, model=model)
        return {"clone": self.real(clone.policy())} | self.judged(model, agent.policy())


def measure(folder: Path, row: str, cell: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    own = Cell(row, cell == DECLARED, seed, folder)
    special = {TRUE: own.true, OFFLINE: own.offline, PESSIMISTIC: partial(own.offline, pessimism=1.0)}
    return special.get(cell, own.imagined)()


def lines(results: Results) -> Iterator[str]:
    def scores(row: str, cell: str, key: str) -> np.ndarray:
        ends = results.get(SAME_TASK.get(row, row), {}).get(TRUE, {}).values()
        low, high = (np.mean([run[end] for run in ends]) if ends else np.nan for end in ("lowest", "highest"))
        runs = results.get(SAME_TASK.get(row, row) if cell == TRUE else row, {}).get(cell, {}).values()
        found = [
            [part[key] for part in run["fixed"]] if "fixed" in run else run[key]
            for run in runs
            if {key, "fixed"} & run.keys()
        ]
        return (np.array(found) - low) / (high - low)

    def shown(values: np.ndarray) -> str:
        spread = f" ± {values.std(ddof=1):.2f}" if len(values) > 1 else ""
        return f"{values.mean():.2f}{spread} ({len(values)})" if len(values) else ""

    def gaps(row: str, cell: str) -> np.ndarray:
        found = scores(row, cell, "imagined") - scores(row, cell, "real")
        return found if found.ndim == 1 else found[np.arange(len(found)), abs(found).argmax(1)]

    yield "| Logs | In the true task | No Layout: real | Imagined less real | Layout: real | Imagined less real |"
    yield "|---" * 6 + "|"
    for row in results:
        cells = [part for cell in (PLAIN, DECLARED) for part in (scores(row, cell, "real"), gaps(row, cell))]
        texts = [shown(part) if part.ndim == 1 else "" for part in [scores(row, TRUE, "real"), *cells]]
        yield f"| {row} | {' | '.join(texts)} |"
    yield "\n| Logs | Chosen | Seconds to fit | Bands at 1, 5 and 20 steps, % |"
    yield "|---" * 4 + "|"
    for row, cells in results.items():
        if runs := [run for cell in (PLAIN, DECLARED) for run in cells.get(cell, {}).values()]:
            chosen = " or ".join(sorted({run["model"].partition(",")[0] for run in runs}))
            seconds = [run["seconds"] for run in runs]
            covered = [[100 * run["bands"][key] for run in runs if key in run["bands"]] for key in ("1", "5", "20")]
            spans = [f"{min(part):.0f} to {max(part):.0f}" for part in (seconds, *covered) if part]
            yield f"| {row} | {chosen} | {spans[0]} | {', '.join(spans[1:])} |"
    yield "\n| Logs | Pessimism | BC | CQL: real | Imagined less real |\n" + "|---" * 5 + "|"
    for row in results:
        for cell, pessimism in ((OFFLINE, None), (PESSIMISTIC, 1)):
            parts = scores(row, cell, "clone"), scores(row, cell, "real"), gaps(row, cell)
            yield f"| {row} | {pessimism} | {' | '.join(map(shown, parts))} |"


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    cells: tuple[str, ...] = CELLS,
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/degraded"),
) -> None:
    """Prints scores as mean ± standard deviation (seeds), and keeps the figures behind them in `out`/degraded.json."""
    out.mkdir(parents=True, exist_ok=True)
    planned = [
        (SAME_TASK.get(row, row) if cell == TRUE else row, cell, seed + (row == "tag"))  # its seed 0 was tuned on
        for seed in seeds
        for cell in cells
        for row in rows
    ]
    results = complete(out / "degraded.json", dict.fromkeys(planned), partial(measure, out), workers)
    print("\n".join(lines({row: results[row] for row in ROWS if row in results})))


if __name__ == "__main__":
    tyro.cli(main)
