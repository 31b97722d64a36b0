"""Follows one training loop: logs it, stops it if it diverges, saves its whole state, and restores that."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from marl_wm_envs.core.errors import ConfigError, DivergenceError, is_out_of_memory
from marl_wm_envs.core.files import writing
from marl_wm_envs.core.progress import counted
from marl_wm_envs.training import checkpoint
from marl_wm_envs.nn.devices import own_streams
from marl_wm_envs.training.identity import digest as digest
from marl_wm_envs.training.identity import fingerprint
from marl_wm_envs.training.state import Part, RandomStreams
from marl_wm_envs.training.run import (
    BOARDS,
    CHECKPOINTS,
    METRICS,
    Row,
    Run,
    check_same_run,
    checkpoint_path,
    note_stage,
    of_an_earlier_release,
)

KIND = "marl-wm-envs training state"
METRICS_EVERY = 100
REVISION = 2  # of training itself. A loop that another began would end as neither would have.


def means(recent: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """The one moment at which the host waits for a GPU."""
    stacked = torch.stack([torch.stack([row[name] for row in recent]).mean() for name in recent[0]])
    return dict(zip(recent[0], stacked.tolist(), strict=True))


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


class Journal:
    """`parts` must hold all that the loop changes. With no `run`, it only watches for divergence.

    Args:
        stage: Names the loop in its folder.
        settings: All that fixes the result. A checkpoint with other settings is refused.
        total: Turns of the loop.
        on_save: Called at each checkpoint.
        evaluate: Gives the number that `Run.evaluate` has for the learner as it is now.
        start: Networks that have learned before, so that their present weights are an input too.
    """

    def __init__(
        self,
        run: Run | None,
        stage: str,
        settings: Mapping[str, Any],
        total: int,
        parts: Mapping[str, Part],
        device: torch.device,
        on_save: Callable[[], None] = lambda: None,
        evaluate: Callable[[], float] | None = None,
        start: Part | None = None,
    ) -> None:
        self.run, self.stage, self.total, self.device = run, stage, total, device
        self.settings = json.loads(json.dumps(settings, default=lambda number: number.item()))
        self.parts = {**parts, "random": RandomStreams(device)}
        self.on_save, self.evaluate = on_save, evaluate
        self.done, self.rows = 0, list[Row]()
        self._saved_at = -math.inf
        self._board: Any = None
        self._new_evaluator = False
        if run is not None:
            # By kind of device, since each draws other weights for the layers that this loop has added.
            self._start = {} if start is None else {device.type: fingerprint(start.state_dict())}
            self._evaluator = run._evaluator if evaluate else None
            if checkpoint_path(run.folder, stage).exists():
                self._restore(run)
            note_stage(run.folder, stage, self.settings, self.rows)

    def turns(self, first: Row, title: str, progress: bool) -> Iterator[int]:
        """The turns that remain. `first` holds the counter, `update` or `step`, as it stands before the first."""
        self._open_board()
        with closing(self._board) if self._board else nullcontext():
            if self.done == 0 and not self.rows:
                self.record(0, first)
            elif self.evaluate and self._new_evaluator:
                self._evaluate_again(self.evaluate)
            yield from counted(self.total, title, progress, self.done)

    def record(self, done: int, row: Row) -> None:
        """After `done` turns, with the counter first in `row`. Only here can a checkpoint be written."""
        weights = [w for part in self.parts.values() if isinstance(part, nn.Module) for w in part.parameters()]
        faults = [f"{name} is {value}" for name, value in row.items() if not math.isfinite(value or 0)]
        if faults or not all_finite(weights):
            raise self.diverged(
                f"by {' '.join(map(str, next(iter(row.items()))))}, {(faults or ['a weight is NaN'])[0]}"
            )
        before, self.done = self.done, done
        if (run := self.run) is None:
            return
        if self.evaluate and (
            not done or run.evaluations * done // self.total > run.evaluations * before // self.total
        ):
            row = row | {"evaluation": self._evaluation(self.evaluate)}
        if len(row) > 1:
            self._log(run, row)
        if done == self.total or time.monotonic() - self._saved_at >= run.checkpoint_seconds:
            self.save()

    def diverged(self, detail: str) -> DivergenceError:
        kept = "" if self.run is None else f" The last good checkpoint is in {self.run.folder / CHECKPOINTS}."
        return DivergenceError(f"{self.stage} diverged: {detail}. Lower learning_rate.{kept}")

    def save(self) -> None:
        if self.run is None:
            return
        state = {
            f"{name}.{key}": value for name, part in self.parts.items() for key, value in part.state_dict().items()
        }
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        values = {key: value for key, value in state.items() if key not in tensors}
        header = {"settings": self.settings, "done": self.done, "rows": self.rows, "values": values}
        header |= {"revision": REVISION, "start": self._start, "evaluator": self._evaluator}
        self.on_save()  # first, since a resumed run that finds its last checkpoint saves nothing more
        checkpoint.write(checkpoint_path(self.run.folder, self.stage), KIND, header, tensors)
        self._saved_at = time.monotonic()

    def _evaluation(self, evaluate: Callable[[], float]) -> float:
        with own_streams(self.device):
            value = evaluate()
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ConfigError(f"evaluate must give a finite number, such as evaluate(env, policy).mean, not {value!r}")
        return float(value)

    def _evaluate_again(self, evaluate: Callable[[], float]) -> None:
        """A finished loop has only its last policy to show. Another function's curve is kept under another name."""
        assert self.run is not None
        value = self._evaluation(evaluate)
        self.rows = [{f"earlier_{k}" if k == "evaluation" else k: v for k, v in row.items()} for row in self.rows]
        self.rows[-1]["evaluation"] = value
        self.save()
        note_stage(self.run.folder, self.stage, self.settings, self.rows)

    def _restore(self, run: Run) -> None:
        with checkpoint.reading(checkpoint_path(run.folder, self.stage), KIND) as (header, tensors):
            if header.get("revision") != REVISION:
                raise of_an_earlier_release(run.folder)
            state, settings = header["values"] | tensors, header["settings"]
            self.done, self.rows, start = header["done"], header["rows"], self._start | header["start"]
        check_same_run(run.folder, settings, self.settings)
        if not self._start.items() <= start.items():
            raise ConfigError(f"{run.folder} holds a run that started from other weights. Choose another folder")
        self._start, self._new_evaluator = start, self.done == self.total and header["evaluator"] != self._evaluator
        for name, part in self.parts.items():
            prefix = f"{name}."
            try:
                part.load_state_dict({k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)})
            except (KeyError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise ConfigError(
                    f"{run.folder} holds another run: its {name} would not fit this one's. Choose another folder"
                ) from error
        self._saved_at = time.monotonic()

    def _log(self, run: Run, row: Row) -> None:
        self.rows.append({"stage": self.stage, **row})
        with writing(run.folder / METRICS), (run.folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        self._show(self.rows[-1])

    def _open_board(self) -> None:
        if self.run is None or not self.run.tensorboard:
            return
        from torch.utils.tensorboard import SummaryWriter

        # Written anew, so that it shows no turn twice and none that a kill undid.
        for old in (folder := self.run.folder / BOARDS / self.stage).glob("events.out.tfevents.*"):
            old.unlink()
        self._board = SummaryWriter(str(folder), flush_secs=10)
        for row in self.rows:
            self._show(row)

    def _show(self, row: Row) -> None:
        _, (_, count), *measures = row.items()
        for name, value in measures:
            if self._board and value is not None:
                self._board.add_scalar(name, value, count)
