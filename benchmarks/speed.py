"""Times imagination against the real simulator, updates, and the wrappers against their bare task, on one thread."""

import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from operator import matmul
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import tyro

from marl_wm_agents import BC, COMAD, CQL, OMIGA, Agent
from marl_wm_envs import (
    Dataset,
    PlateauGate,
    PotentialShaping,
    TaskStream,
    VectorWorldModelEnv,
    WorldModel,
    WorldModelConfig,
    WorldModelEnv,
    make,
    record,
)
from marl_wm_envs._accelerate.fusion.graph import Op
from marl_wm_envs.world_model.dynamics.ensemble.training import ExampleBatch, PredictorTrainer, PredictorUpdates
from rows import Row, markdown

TASK, ROUNDS, EPISODES = "cn/3", 11, 1024

Timer = Callable[[], float]
"""Gives the processor's seconds for one step."""


def in_turns(*timers: Timer, rounds: int = ROUNDS) -> np.ndarray:
    """The median of each. They take turns, so that all meet the same load on the machine."""
    return np.median([[timer() for timer in timers] for _ in range(rounds)], 0)


def timed(work: Callable[[], object], count: int = 1) -> float:
    began = time.process_time()
    work()
    return (time.process_time() - began) / count


def standing_still(env: Any, steps: int = 20) -> Timer:
    """Action 0 is always legal in the tasks that are timed, and ends no episode this early."""

    def timer() -> float:
        env.reset(seed=0)
        env.step(actions := dict.fromkeys(env.agents, 0))  # the other timers have emptied the cache
        return timed(lambda: [env.step(actions) for _ in range(steps)], steps)

    return timer


def batched(model: WorldModel, episodes: int = EPISODES) -> Timer:
    envs = VectorWorldModelEnv(model, episodes)
    envs.reset(seed=0)
    return lambda: timed(partial(envs.step, envs.action_space.sample()), episodes)


def learning(kind: type[Agent], data: Dataset, updates: int = 5) -> Timer:
    """From the end of one update to that of a later one, which leaves out what `learn` spends on starting."""

    def timer() -> float:
        ends: list[float] = []
        kind(device="cpu").learn(data, updates + 2, after_update=lambda done: ends.append(time.process_time()))
        return (ends[-2] - ends[0]) / updates

    return timer


def fitting(data: Dataset) -> tuple[WorldModel, Timer]:
    """An untrained default model, and a timer of one update of its network for the next state."""
    timers: list[Timer] = []

    def note(trainer: PredictorTrainer, name: str, predictor: Any, examples: Any, *_: object, **__: object) -> None:
        config, batch = trainer.config, ExampleBatch.of(examples, predictor)
        updates = PredictorUpdates(deepcopy(predictor), batch, config, config.updates, 0.25)
        timers.append(partial(timed, partial(updates.update, *(part[0] for part in updates.draw()))))

    with patch.object(PredictorTrainer, "train", note):
        return WorldModel.fit(data, dynamics="ensemble", device="cpu"), timers[0]


def untrained(task: str, preset: str) -> WorldModel:
    """Transformers, whose step costs the same whatever the weights. The logs must show which constraints hold."""
    config = WorldModelConfig.preset(preset, updates=1, batch_size=8, held_out=0.02)
    return WorldModel.fit(record(make(task), None, 100, seed=0), config, dynamics="ensemble", device="cpu")


def multiplied(model: WorldModel) -> int:
    """FLOPs in the matrix products of one imagined step. Those that fusing leaves out do not count."""
    nodes = next(iter(model._stepper.step._traces.values())).trace.plan.nodes
    return sum(2 * node.out.size * node.operands[0].shape[1] for node in nodes if node.op in (Op.LINEAR, Op.DOT))


def imagination_rows(model: WorldModel) -> Iterator[Row]:
    real, *imagined = in_turns(standing_still(make(TASK)), batched(model), standing_still(WorldModelEnv(model)))
    yield Row(f"The real {TASK}, steps a second", [1 / real])
    yield Row(f"VectorWorldModelEnv of {EPISODES:,} episodes, over the real rate", [real / imagined[0]], 20)
    yield Row("One WorldModelEnv, over the real rate", [real / imagined[1]], 0.5)


def product_rows(model: WorldModel) -> Iterator[Row]:
    yield Row("MFLOP in a step", [multiplied(model) / 1e6])

    paper, square = untrained(TASK, "paper"), torch.randn(1024, 1024)
    products = [partial(timed, partial(matmul, m, m), 2 * 1024**3) for m in (square, square.numpy())]
    step, *libraries = in_turns(batched(paper, 512), *products, rounds=3)
    yield Row("Matrix products, GFLOP a second, in the faster of torch and NumPy", [1e-9 / min(libraries)])
    yield Row("The paper preset, as a share of that rate", [multiplied(paper) * min(libraries) / step], 0.6)


def update_rows() -> Iterator[Row]:
    data = record(make(TASK), None, 40, seed=0)
    timers = {kind.__name__: learning(kind, data) for kind in (BC, CQL, OMIGA, COMAD)}
    timers["the world model"] = fitting(data)[1]
    for name, seconds in zip(timers, in_turns(*timers.values(), rounds=5), strict=True):
        yield Row(f"Updates a second of {name}", [1 / seconds])


def stream_rows() -> Iterator[Row]:
    for name, index in (("grid-cn", 0), ("grid-cn", 3), ("lbf", 0)):
        streams = [TaskStream.named(name, native=native) for native in (False, True)]
        for stream in streams:
            stream.set_task(index)
        task = streams[0].tasks[index]
        bare, *wrapped = in_turns(*map(standing_still, [make(task), *streams]), rounds=101)
        for mode, seconds in zip(("padded", "native"), wrapped, strict=True):
            yield Row(f"µs that the {mode} stream adds to a step of {task}", [1e6 * (seconds - bare)], high=25)


def shaping_rows() -> Iterator[Row]:
    for task in ("grid-cn/2", "grid-cn/5", "lbf/bottom-left"):
        shaped = [
            PotentialShaping(make(task), lambda _: 1.0, gate=gate) for gate in (None, PlateauGate(training_episodes=32))
        ]
        bare, *wrapped = in_turns(*map(standing_still, [make(task), *shaped]), rounds=101)
        for gate, seconds in zip(("an open", "a closed"), wrapped, strict=True):
            yield Row(f"µs that shaping with {gate} gate adds to a step of {task}", [1e6 * (seconds - bare)], high=25)


def main(model: Path | None = None, only_steps: bool = False) -> None:
    """`model` is a fitted model of cn/3, such as run.py leaves. By default untrained Transformers are timed.

    To time it without a C compiler, set the variable CC to `false`. `only_steps` times the environments alone.
    """
    torch.set_num_threads(1)
    timed_model = untrained(TASK, "default") if model is None else WorldModel.load(model, "cpu")
    rows = list(imagination_rows(timed_model))
    if not only_steps:
        rows += [*product_rows(timed_model), *update_rows(), *stream_rows(), *shaping_rows()]
    print(markdown(rows, ["0"]))


if __name__ == "__main__":
    tyro.cli(main)
