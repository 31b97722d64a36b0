"""Processor time of updates and of imagination on cn/3, divided by that of the source in another folder.

Each version runs in a process of its own, and they take turns, so that both meet the same load.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

ROUNDS = 15
JOBS = ("BC", "CQL", "OMIGA", "COMAD", "world model", "one environment", "vector environment", "rollouts")


class DoneError(Exception):
    pass


def serve() -> None:
    import marl_wm_agents as agents
    from marl_wm_envs import VectorWorldModelEnv, WorldModel, WorldModelConfig, WorldModelEnv, make, record
    from marl_wm_envs.nn.optimiser import Optimiser

    def lap() -> None:
        nonlocal started
        print(time.process_time() - started, flush=True)
        if input() != "go":
            raise DoneError
        started = time.process_time()

    def updates(learn: Callable[[], object]) -> None:
        step, taken = Optimiser.step, []

        def timed_step(optimiser: Optimiser) -> None:
            taken.append(step(optimiser))
            if len(taken) % 4 == 0:
                lap()

        with patch.object(Optimiser, "step", timed_step):
            learn()

    def repeat(work: Callable[[], object]) -> None:
        while True:
            work()
            lap()

    def episode() -> None:
        env.reset(seed=0)
        while env.agents:
            env.step(dict.fromkeys(env.agents, 0))

    data, started = record(make("cn/3"), episodes=100, seed=0), 0.0
    model = WorldModel.fit(data, WorldModelConfig(updates=5), device="cpu")
    env, batch, policy = WorldModelEnv(model), VectorWorldModelEnv(model), agents.CQL(device="cpu").learn(data, 1)
    batch.reset(seed=0)
    jobs = {name: partial(updates, partial(getattr(agents, name)(device="cpu").learn, data)) for name in JOBS[:4]}
    jobs["world model"] = partial(updates, partial(WorldModel.fit, data, device="cpu"))
    jobs["one environment"] = partial(repeat, episode)
    jobs["vector environment"] = partial(repeat, partial(batch.step, batch.action_space.sample()))
    jobs["rollouts"] = partial(repeat, partial(model.rollout, None, policy, 5, 256))
    for name in JOBS:
        input()
        with suppress(DoneError):
            jobs[name]()


def main(other: str) -> None:
    def start(root: Path) -> subprocess.Popen:
        variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{root}{os.pathsep}{root / 'agents'}"}
        return subprocess.Popen([sys.executable, __file__], env=variables, stdin=-1, stdout=-1, text=True, bufsize=1)

    def ask(worker: subprocess.Popen) -> float:
        print("go", file=worker.stdin)
        return float(worker.stdout.readline())

    with start(Path(other).resolve()) as theirs, start(Path(__file__).resolve().parents[1]) as ours:
        for name in JOBS:
            times = np.array([[ask(theirs), ask(ours)] for _ in range(1 + ROUNDS)])[1:]  # the first includes set-up
            print(f"{name}: {np.median(times[:, 1] / times[:, 0]):.2f}", flush=True)
            for worker in (theirs, ours):
                print("stop", file=worker.stdin)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else serve()
