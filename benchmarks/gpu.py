"""Holds a GPU against the CPU, and times eager steps against captured ones. Fails if the two devices disagree."""

import os
import time
from collections.abc import Callable
from functools import partial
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
from marl_wm_envs.nn.capture import SWITCH, WARM_UP
from marl_wm_envs.nn.devices import pick_device
from marl_wm_envs.world_model.provenance import predict_logged
from rows import Row, markdown

TASK, NOISE, PAPER_UPDATES = "cn/3", 0.55, 500_000
AGREEMENT = {"default": 1e-3, "paper": 2e-2}  # in standard deviations of the logs. The second is bfloat16's.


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
    here, on_cpu = (next(predict_logged(m._network, data, rows)).expected_state.cpu() for m in (model, model.to("cpu")))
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


def main(device: str = "cuda", scale: float = 1.0) -> None:
    """A `scale` below one shortens everything, to try the script where there is no GPU."""
    where = pick_device(device)

    def scaled(count: int) -> int:
        return max(4, round(scale * count))

    data = record(make(TASK), scripted_policy(TASK, NOISE), scaled(1000), seed=0)
    configs = {"default": WorldModelConfig(updates=scaled(4000))}
    configs["paper"] = WorldModelConfig.preset("paper", updates=scaled(500), batch_size=scaled(256))
    models, rows, checks = {}, [], []
    for name, config in configs.items():
        started = time.perf_counter()
        models[name] = model = WorldModel.fit(data, config, device=where)
        rows.append(Row(f"{name}: seconds to fit for {config.updates} updates", [time.perf_counter() - started]))
        rows.append(Row(f"{name}: held-out reward R²", [report(model, data).measures["reward"]["r2"]]))
        checks.append(Row(f"{name}: difference from the CPU", [disagreement(model, data)], high=AGREEMENT[name]))
        eager, captured = eager_and_captured(partial(steps_per_second, model, scaled(32_768)))
        rows.append(Row(f"{name}: imagined steps a second, eager", [eager]))
        rows.append(Row(f"{name}: the same, captured", [captured], 1e6 if name == "paper" else -np.inf))

    eager, captured = eager_and_captured(partial(updates_per_second, data, None, where, scaled(500)))
    rows += [Row("CQL: updates a second, eager", [eager]), Row("CQL: captured over eager", [captured / eager], 4)]
    minutes = PAPER_UPDATES / updates_per_second(data, models["paper"], where, scaled(2000)) / 60
    rows.append(Row("CQL with the paper preset's rollouts: minutes for 500,000, extrapolated", [minutes], 0, 20))
    agent = CQL(device=where).learn(data, scaled(5000), model=models["default"])
    gain = evaluate(make(TASK), agent, scaled(100), seed=1).mean - data.returns.mean()
    checks.append(Row("CQL: real return minus the logs'", [gain], 0))

    print(torch.cuda.get_device_name(where) if where.type == "cuda" else "CPU", f"torch {torch.__version__}\n")
    print(markdown([*checks, *rows], ["0"]))
    if not all(check.met for check in checks):
        raise SystemExit("a check failed: see the first three rows")


if __name__ == "__main__":
    tyro.cli(main)
