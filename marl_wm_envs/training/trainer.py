"""The one loop on which every agent and every model trains."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from marl_wm_envs._accelerate import Captured
from marl_wm_envs.core.errors import ConfigError, DivergenceError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.progress import counted
from marl_wm_envs.nn.devices import Device, pick_device, seeded
from marl_wm_envs.nn.generators import own_streams
from marl_wm_envs.training.checkpointer import Checkpointer
from marl_wm_envs.training.loop import Loop, Metrics
from marl_wm_envs.training.run import CHECKPOINTS, Row, Run, opened

Result = TypeVar("Result")


class Trainer:
    """Runs loops with metrics, progress, checkpoints and exact resume, and stops one that diverges.

    Within its `with` block the run's folder is locked, and torch draws from `seed`.

    Args:
        seed: Fixes all that torch draws in the block.
        device: Where the networks are.
        run: A folder, from which the same loops resume. Without one, nothing is written.
        progress: Shows a bar for each loop.

    >>> line = nn.Linear(1, 1)
    >>> optimiser = torch.optim.SGD(line.parameters(), 0.1)
    >>> def step(index):
    ...     optimiser.zero_grad()
    ...     (loss := (line(torch.ones(1)) - 3).square().mean()).backward()
    ...     optimiser.step()
    ...     return {"loss": loss}
    >>> with Trainer(seed=0, device="cpu") as trainer:
    ...     trainer.train(Loop(name="line", steps=50, step=step, networks=line, state={"optimiser": optimiser}))
    >>> round(line(torch.ones(1)).item(), 3)
    3.0
    """

    def __init__(
        self, *, seed: int = 0, device: Device = None, run: Run | PathLike | None = None, progress: bool = False
    ) -> None:
        self.seed, self.device, self.progress, self._folder = seed, pick_device(device), progress, run
        self._prefix = ""
        self.settings: dict[str, Any] = {}
        """Everything that fixes the result, as JSON. A checkpoint with other settings is refused."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.run = stack.enter_context(opened(self._folder))
            stack.enter_context(seeded(self.seed, self.device))
            stack.enter_context(torch.enable_grad())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def within(self, name: str) -> Self:
        """The same trainer for one part of a fit. The names of its loops start with `name`."""
        part = copy(self)
        part._prefix = f"{self._prefix}{name}-"
        return part

    def capture(self, update: Callable[..., Result]) -> Callable[..., Result]:
        """`update` as a CUDA graph, if the device is a GPU. It must change tensors in place, and no Python value."""
        return Captured(update, self.device)

    def train(self, loop: Loop) -> None:
        """Take the steps of `loop` that its checkpoint, if it has one, has not taken."""
        loop = replace(loop, name=self._prefix + loop.name)
        if self.run is None:
            return self._take_steps(loop, 0, lambda done, row: None)
        checkpointer = Checkpointer(self.run, loop, self.settings, self.device)
        try:
            if not checkpointer.done and not checkpointer.rows:
                checkpointer.record(0, {loop.counter: loop.first})
            self._take_steps(loop, checkpointer.done, checkpointer.record)
        finally:
            checkpointer.logger.close()

    def _take_steps(self, loop: Loop, start: int, record: Callable[[int, Row], None]) -> None:
        recent: list[Metrics] = []
        for index in counted(loop.steps, f"Training {loop.name}", self.progress, start):
            done, row = index + 1, None
            try:
                recent.append(_detached(loop.step(index), loop.name))
                if done % loop.log_every == 0 or done == loop.steps:
                    row, recent = self._row(loop, done, recent), []
                # Before the checkpoint, so that a resumed run misses no call. What it draws changes no later step.
                stops = loop.after_step is not None and self._aside(loop.after_step, done)
            except DivergenceError:
                raise
            except Exception as error:
                if all_finite(loop.networks):
                    raise
                raise self._diverged(loop, "a weight is NaN") from error
            if row is not None:
                if loop.after_step is not None and not all_finite(loop.networks):
                    raise self._diverged(loop, "a weight is NaN")
                record(loop.steps if stops else done, row)
                if stops:
                    return

    def _row(self, loop: Loop, done: int, recent: Sequence[Metrics]) -> Row:
        count, means = loop.first + done * loop.stride, _means(recent)
        faults = [f"{name} is {value}" for name, value in means.items() if not math.isfinite(value or 0)]
        if faults or not all_finite(loop.networks):
            raise self._diverged(loop, f"by {loop.counter} {count}, {(faults or ['a weight is NaN'])[0]}")
        if taken := means.keys() & {loop.counter, "stage", "evaluation"}:
            raise ConfigError(f"{loop.name} gave a metric called {min(taken)!r}, a name that the Trainer uses itself")
        row = {loop.counter: count, **means}
        if loop.on_row is not None:
            loop.on_row(row)
        return row

    def _aside(self, function: Callable[[int], object], done: int) -> object:
        with own_streams(self.device):
            return function(done)

    def _diverged(self, loop: Loop, detail: str) -> DivergenceError:
        kept = "" if self.run is None else f" The last good checkpoint is in {self.run.folder / CHECKPOINTS}."
        return DivergenceError(f"{loop.name} diverged: {detail}. Lower learning_rate.{kept}")


def all_finite(networks: nn.Module) -> bool:
    flags = [weight.isfinite().all() for weight in networks.parameters()]
    return not flags or bool(torch.stack(flags).all())


def _detached(metrics: Metrics | None, owner: str) -> Metrics:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise ConfigError(f"an update of {owner} must give a dict of metrics or None, not a {type(metrics).__name__}")
    for name, value in metrics.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else value is None or isinstance(value, Real)):
            raise ConfigError(f"the metric {name!r} of {owner} must be one number: take its mean")
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in metrics.items()}


def _means(recent: Sequence[Metrics]) -> dict[str, float | None]:
    """Of each metric, over the steps that have it. This is the one moment at which the host waits for a GPU."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for metrics in recent:
        for name, value in metrics.items():
            columns[name] += [] if value is None else [value]
    return {name: _mean(values) if values else None for name, values in columns.items()}


def _mean(values: list[Any]) -> float:
    if all(isinstance(value, Tensor) for value in values):
        return float(torch.stack([value.double().reshape(()) for value in values]).mean())
    return sum(map(float, values)) / len(values)
