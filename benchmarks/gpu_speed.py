"""Times eager work against captured work at full size. Fails if a GPU disagrees with the CPU, or learns nothing."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal
from unittest.mock import patch

import numpy as np
import torch
import tyro

from marl_wm_agents import CQL
from marl_wm_envs import (
    Dataset,
    VectorWorldModelEnv,
    WorldModel,
    WorldModelConfig,
    evaluate,
    make,
    record,
    report,
    scripted_policy,
)
from marl_wm_envs._accelerate.cuda_graphs import SWITCH, WARM_UP
from marl_wm_envs.nn.devices import pick_device
from marl_wm_envs.world_model.provenance import predict_logged
from rows import Row, markdown

TASK, NOISE, PAPER_UPDATES = "cn/3", 0.55, 500_000
AGREEMENT = {"default": 1e-3, "paper": 2e-2}  # in standard deviations of the logs. The second is bfloat16's.

Scale = Callable[[int], int]


class Required(Row):
    """A miss fails the check. That of a speed target is only reported."""


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def eager_and_captured(measure: Callable[[], float]) -> tuple[float, float]:
    with patch.dict(os.environ, {SWITCH: "0"}):
        eager = measure()
    return eager, measure()


def disagreement(model: WorldModel, data: Dataset) -> float:
    """The root mean square difference from the CPU of the next states that the model expects."""
    rows = np.arange(min(512, data.n_transitions))
    frames = (next(predict_logged(m.dynamics, data, rows)).expected_frame for m in (model, model.to("cpu")))
    here, on_cpu = (frame[:, : data.spec.state_size].cpu() for frame in frames)
    return float(((here - on_cpu) / torch.from_numpy(data.states.std(0)).clamp(min=1e-3)).square().mean().sqrt())


def steps_per_second(model: WorldModel, episodes: int, steps: int = 20) -> float:
    envs = VectorWorldModelEnv(model, episodes, tensors=True)
    envs.reset(seed=0)
    actions = torch.as_tensor(envs.action_space.sample(), device=model.device)
    seconds(lambda: [envs.step(actions) for _ in range(WARM_UP + 1)])
    return episodes * steps / seconds(lambda: [envs.step(actions) for _ in range(steps)])


def updates_per_second(data: Dataset, model: WorldModel | None, device: torch.device, updates: int) -> float:
    """The difference of a long and a short run, which leaves out what both spend on starting."""
    learn = partial(CQL(device=device).learn(data, 1, model=model).learn, data, model=model)
    short, long = (seconds(partial(learn, count)) for count in (updates // 2, updates // 2 + updates))
    return updates / (long - short)


def preset_rows(name: str, data: Dataset, where: torch.device, scaled: Scale) -> Iterator[Row]:
    sizes = {"updates": scaled(4000)} if name == "default" else {"updates": scaled(500), "batch_size": scaled(256)}
    started = time.perf_counter()
    model = WorldModel.fit(data, WorldModelConfig.preset(name, **sizes), device=where)
    yield Row(f"Seconds to fit for {model.config.updates} updates", [time.perf_counter() - started])
    yield Row("Held-out reward R²", [report(model, data).measures["reward"]["r2"]])
    yield Required("Difference from the CPU", [disagreement(model, data)], high=AGREEMENT[name])
    eager, captured = eager_and_captured(partial(steps_per_second, model, scaled(32_768)))
    yield Row("Imagined steps a second, eager", [eager])
    yield Row("The same, captured", [captured], 1e6 if name == "paper" else -np.inf)


def cql_rows(data: Dataset, where: torch.device, scaled: Scale) -> Iterator[Row]:
    eager, captured = eager_and_captured(partial(updates_per_second, data, None, where, scaled(500)))
    yield Row("Updates a second, eager", [eager])
    yield Row("Captured over eager", [captured / eager], 4)
    config = WorldModelConfig.preset("paper", updates=scaled(100), batch_size=scaled(256))
    rate = updates_per_second(data, WorldModel.fit(data, config, device=where), where, scaled(2000))
    yield Row("Minutes for 500,000 with the paper preset's rollouts, extrapolated", [PAPER_UPDATES / rate / 60], 0, 20)


def learning_rows(data: Dataset, where: torch.device, scaled: Scale) -> Iterator[Row]:
    model = WorldModel.fit(data, WorldModelConfig(updates=scaled(4000)), device=where)
    agent = CQL(device=where).learn(data, scaled(5000), model=model)
    gain = evaluate(make(TASK), agent, scaled(100), seed=1).mean - data.returns.mean()
    yield Required("CQL's real return minus the logs'", [gain], 0)


def main(name: Literal["default", "paper", "cql", "learning"], /, device: str = "cuda", scale: float = 1.0) -> None:
    """A `scale` below one shortens everything, to try the script where there is no GPU."""

    def scaled(count: int) -> int:
        return max(4, round(scale * count))

    where, data = pick_device(device), record(make(TASK), scripted_policy(TASK, NOISE), scaled(1000), seed=0)
    measure = {"cql": cql_rows, "learning": learning_rows}.get(name, partial(preset_rows, name))
    rows: list[Row] = []
    try:
        for row in measure(data, where, scaled):
            rows.append(row)
    finally:  # what was measured before a crash still counts
        print(markdown(rows, ["0"]))
    if missed := [row.measure for row in rows if isinstance(row, Required) and not row.met]:
        raise SystemExit(f"out of bounds: {', '.join(missed)}")


if __name__ == "__main__":
    tyro.cli(main)
