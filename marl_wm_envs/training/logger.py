"""Writes a loop's metrics to its run's folder, as lines of JSON and for TensorBoard."""

import json
from typing import Any

from marl_wm_envs.core.files import writing
from marl_wm_envs.training.run import BOARDS, METRICS, Row, Run


class Logger:
    """`rows` are those that were logged before a resume."""

    def __init__(self, run: Run, stage: str, rows: list[Row]) -> None:
        self.path, self.stage, self.rows = run.folder / METRICS, stage, rows
        self._board: Any = None
        if run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # Written anew, so that it shows no step twice and none that a kill undid.
            for old in (folder := run.folder / BOARDS / stage).glob("events.out.tfevents.*"):
                old.unlink()
            self._board = SummaryWriter(str(folder), flush_secs=10)
            for row in rows:
                self._show(row)

    def log(self, row: Row) -> None:
        """The counter, such as `update`, is the first entry of `row`."""
        self.rows.append({"stage": self.stage, **row})
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        self._show(self.rows[-1])

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _show(self, row: Row) -> None:
        _, (_, count), *metrics = row.items()
        for name, value in metrics:
            if self._board and value is not None:
                self._board.add_scalar(name, value, count)
