"""Keeps one loop in its run's folder: its metrics, its evaluations and the checkpoint from which it resumes."""

import json
import math
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from marl_wm_envs.core.errors import ConfigError, MarlWmError, is_out_of_memory
from marl_wm_envs.nn.generators import own_streams
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.identity import fingerprint
from marl_wm_envs.training.logger import Logger
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.run import Row, Run, check_same_run, checkpoint_path, note_stage, of_an_earlier_release
from marl_wm_envs.training.state import RandomStreams, Stateful, packed, state_of, unpacked

KIND = "marl-wm-envs training state"
REVISION = 3  # of training itself. A loop that another revision began would end as neither would have.


class Checkpointer:
    """Restores `loop` if the folder has a checkpoint of it. One with other `settings` is refused."""

    def __init__(self, run: Run, loop: Loop, settings: Mapping[str, Any], device: torch.device) -> None:
        self.run, self.loop, self.device = run, loop, device
        self.settings = json.loads(json.dumps(settings, default=lambda number: number.item()))
        self.state: dict[str, Stateful] = {"networks": loop.networks, **loop.state, "random": RandomStreams(device)}
        self.done, self.rows, self._saved_at = 0, list[Row](), -math.inf
        self._path = checkpoint_path(run.folder, loop.name)
        # Weights that have learned before are an input. Each kind of device draws others for the layers that are new.
        self._start = {device.type: fingerprint(loop.networks.state_dict())} if loop.first else {}
        self._evaluator = run._evaluator if loop.evaluate else None
        evaluator = self._restore() if self._path.exists() else None
        if loop.evaluate and self.done == loop.steps and evaluator != self._evaluator:
            self._evaluate_again()
        note_stage(run.folder, loop.name, self.settings, self.rows)
        self.logger = Logger(run, loop.name, self.rows)

    def record(self, done: int, row: Row) -> None:
        """Log the `row` that ends after `done` steps, with an evaluation and a checkpoint if they are due."""
        run, steps, (before, self.done) = self.run, self.loop.steps, (self.done, done)
        if self.loop.evaluate and (not done or run.evaluations * done // steps > run.evaluations * before // steps):
            row = row | {"evaluation": self._evaluation()}
        if len(row) > 1:
            self.logger.log(row)
        if done == steps or time.monotonic() - self._saved_at >= run.checkpoint_seconds:
            self._save()

    def _save(self) -> None:
        state, tensors = packed(state_of(self.state))
        header = {"settings": self.settings, "done": self.done, "rows": self.rows, "state": state}
        header |= {"revision": REVISION, "start": self._start, "evaluator": self._evaluator}
        if self.loop.on_checkpoint:  # first, since a resumed run that finds its last checkpoint saves nothing more
            self.loop.on_checkpoint()
        checkpoint.write(self._path, KIND, header, tensors)
        self._saved_at = time.monotonic()

    def _restore(self) -> object:
        """Gives the identity of the function that evaluated the run so far."""
        folder = self.run.folder
        with checkpoint.reading(self._path, KIND) as (header, tensors):
            if header.get("revision") != REVISION:
                raise of_an_earlier_release(folder)
            state, settings, evaluator = unpacked(header["state"], tensors), header["settings"], header["evaluator"]
            self.done, self.rows, start = header["done"], header["rows"], self._start | header["start"]
        check_same_run(folder, settings, self.settings)
        if not self._start.items() <= start.items():
            raise ConfigError(f"{folder} holds a run that started from other weights. Choose another folder")
        for name, part in self.state.items():
            try:
                part.load_state_dict(state[name])
            except (KeyError, RuntimeError, ValueError) as error:
                if isinstance(error, MarlWmError) or is_out_of_memory(error):
                    raise
                raise ConfigError(
                    f"{folder} holds another run: its {name} would not fit this one's. Choose another folder"
                ) from error
        self._start, self._saved_at = start, time.monotonic()
        return evaluator

    def _evaluation(self) -> float:
        assert self.loop.evaluate is not None
        with own_streams(self.device):
            value = self.loop.evaluate()
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ConfigError(f"evaluate must give a finite number, such as evaluate(env, policy).mean, not {value!r}")
        return float(value)

    def _evaluate_again(self) -> None:
        """A finished loop has only its last policy to show. Another function's curve is kept under another name."""
        value = self._evaluation()
        self.rows = [{f"earlier_{k}" if k == "evaluation" else k: v for k, v in row.items()} for row in self.rows]
        self.rows[-1]["evaluation"] = value
        self._save()
