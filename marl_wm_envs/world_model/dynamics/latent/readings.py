"""Between frames and the readings of sensors: what varies, in which units, and how a missing reading is written."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.scaling import FAR, fences, few_values, sentinel, usual_change
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.nn.tables import Tables

AT_LIMIT = 0.005  # a feature that sits on its extreme in this share of the frames cannot pass it
JUMP = 3.0  # usual changes. A feature that comes to a common value by more is no longer being read.


class Readings(Tables):
    """A sensor is a feature of the state or the observations that is not constant."""

    column: Tensor  # [sensors], of a frame
    scale: Scaler
    plausible: Tensor  # [2, sensors], in standard scores. A reading beyond is wild, and counts as missing.
    limits: Tensor  # [2, sensors], in the task's units
    static: Tensor  # [sensors]: it keeps its value through an episode
    usual: Tensor  # [frame columns], which holds the constants
    few_valued: Tensor  # [few-valued sensors]
    values: Tensor  # [few-valued sensors, most values]
    coded: Tensor  # [coded sensors]: those that show a code when they are not read
    codes: Tensor  # [coded sensors]
    gap: Tensor  # [coded sensors]: sensors that are always missing together share one number
    witnesses: Tensor  # [gaps]: one of the coded sensors for each
    copies: Tensor  # [groups, most]: columns of a frame that show one thing, so that an absent agent's is known too

    @classmethod
    def fit(
        cls,
        frames: np.ndarray,
        shown: np.ndarray,
        previous: np.ndarray,
        sensors: np.ndarray,
        declared: Mapping[int, float | None],
        copies: np.ndarray,
    ) -> Self:
        """From `frames` [rows, columns], of which `shown` are real. Row `previous` [rows] came just before each.

        `declared` has the codes for missing readings that are known, by column.
        """
        frames, shown = (part.numpy() for part in _shared(*map(torch.from_numpy, (copies, frames, shown))))
        usual, seen = frames[shown.argmax(0), np.arange(frames.shape[1])], shown.copy()
        tables, codes, limits, static = {}, {}, [], []
        for sensor, column in enumerate(sensors):
            values = frames[shown[:, column], column]
            follows = shown[:, column] & shown[previous, column] & (previous != np.arange(len(frames)))
            after, before = frames[follows, column], frames[previous[follows], column]
            few, code = few_values(values), declared.get(column)
            if code is not None and (values == code).any():
                few = few_values(values[values != code])
            else:
                code = _code(values, before, after) if few is None else None
            if few is not None:
                tables[sensor] = few
            if code is not None:
                codes[sensor], values = code, values[values != code]
                seen[:, column] &= frames[:, column] != code
            ends = (values.min(), -np.inf), (values.max(), np.inf)
            limits.append([end if (values == end).sum() > 2 + AT_LIMIT * len(values) else free for end, free in ends])
            static.append(sensor not in codes and len(after) > 0 and (after == before).all())
        scale = Scaler.fit(frames[:, sensors], seen[:, sensors], frames.dtype.type)
        scores = scale(torch.from_numpy(frames[:, sensors])).numpy() * seen[:, sensors]
        low, high = scores.min(0), scores.max(0)
        missing = (shown & ~seen)[:, sensors[list(codes)]]
        _, witnesses, gap = np.unique(missing.T, return_index=True, return_inverse=True, axis=0)
        most = max(map(len, tables.values()), default=1)
        return cls(
            frames.dtype,
            column=sensors,
            scale=scale,
            plausible=[low - FAR * (high - low), high + FAR * (high - low)],
            limits=np.reshape(limits, (-1, 2)).T,
            static=np.array(static, bool),
            usual=usual,
            few_valued=np.array(list(tables), int),
            values=np.reshape([np.pad(few, (0, most - len(few)), "edge") for few in tables.values()], (-1, most)),
            coded=np.array(list(codes), int),
            codes=list(codes.values()),
            gap=gap.ravel(),
            witnesses=witnesses,
            copies=copies,
        )

    def widen(self, frames: np.ndarray, shown: np.ndarray) -> None:
        """So that what newer `frames` [rows, columns] have `shown` is within its limits."""
        frame, known = _shared(self.copies, torch.from_numpy(frames), torch.from_numpy(shown))
        scores, seen = self(frame, known)
        for side, (pick, far) in enumerate(((torch.amin, torch.inf), (torch.amax, -torch.inf))):
            for table, values in ((self.limits, frame[:, self.column]), (self.plausible, FAR * scores)):
                table[side] = pick(torch.cat([table[None, side], torch.where(seen, values, far)]), 0)

    def forward(self, frame: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """Standard scores and whether each was seen, [batch, sensors], from `frame` and `shown` [batch, columns]."""
        frame, shown = _shared(self.copies, frame, shown)
        values = frame[:, self.column]
        scores = self.scale(values)
        seen = shown[:, self.column] & (scores >= self.plausible[0]) & (scores <= self.plausible[1])
        seen[:, self.coded] &= values[:, self.coded] != self.codes
        return torch.where(seen, scores, 0), seen

    def gaps(self, frame: Tensor) -> Tensor:
        """[batch, gaps]: which readings `frame` [batch, columns] lacks."""
        return frame[:, self.column[self.coded[self.witnesses]]] == self.codes[self.witnesses]

    def written(self, scores: Tensor, gaps: Tensor) -> Tensor:
        """[batch, sensors] as a log would hold them, from standard scores and `gaps` [batch, gaps]."""
        values = self.scale.inverse(scores).clamp(self.limits[0], self.limits[1])
        if len(self.few_valued):
            nearest = (values[:, self.few_valued, None] - self.values).abs().argmin(2, keepdim=True)
            values[:, self.few_valued] = self.values.expand(len(values), -1, -1).gather(2, nearest)[..., 0]
        if len(self.coded):
            values[:, self.coded] = torch.where(gaps[:, self.gap], self.codes, values[:, self.coded])
        return values


def _shared(copies: Tensor, frame: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
    """`frame` and `shown` [batch, columns], where each of the `copies` has the value of one that is shown."""
    if not len(copies):
        return frame, shown
    frame, shown, there = frame.clone(), shown.clone(), shown[:, copies]
    frame[:, copies] = frame[:, copies].gather(2, there.byte().argmax(2, keepdim=True))
    shown[:, copies] = there.any(2, keepdim=True)
    return frame, shown


def _code(values: np.ndarray, before: np.ndarray, after: np.ndarray) -> float | None:
    """What a sensor shows when it is not read: a common value that is far from the rest, or is reached by jumps."""
    if (common := sentinel(values)) is None or not np.ptp(values[values != common]):
        return None
    low, high = fences(values)
    # Leaving it says nothing, since whatever starts at rest is then pushed away at once.
    jumps, moves = (before != common) & (after == common), (before != common) & (after != common)
    sudden = usual_change((after - before)[jumps]) > JUMP * usual_change((after - before)[moves])
    return common if sudden or not low <= common <= high else None
