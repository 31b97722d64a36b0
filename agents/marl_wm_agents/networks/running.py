"""Running scales, for learning by play. None depends on a column's units, its origin or a few wild readings."""

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.scaling import FAR, TRIMMED, fences
from marl_wm_envs.tasks.network_policy import INPUT_LIMIT

FEW = 20  # readings, which may all be faults
ROUNDING = 16 * np.finfo(float).eps


class Moments(nn.Module):
    """The running mean and variance of each column, in float64. A column that has not varied yet reads as zero."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    varied: Tensor
    """How many values have differed from the usual one."""

    def __init__(self, features: int) -> None:
        super().__init__()
        for name in ("count", "mean", "variance", "scale", "low", "high", "varied"):
            self.register_buffer(name, torch.zeros(features, dtype=torch.float64))

    def absorb(self, rows: Tensor) -> None:
        """`rows` [count, features], without their wild cells."""
        values = rows.double().cpu().numpy()
        low, high, varied = (buffer.cpu().numpy() for buffer in (self.low, self.high, self.varied))
        known = varied > FEW
        far = ~known | (values < low - FAR * (high - low)) | (values > high + FAR * (high - low))
        kept, news = ~far, np.zeros(len(known))
        # Far values count if they are many, and usual among their own rows: play has reached new ground.
        for column in np.flatnonzero(~known | (far.sum(0) > max(5, TRIMMED * len(values)))):
            own = values[:, column]
            if known[column] or np.ptp(own):
                lowest, highest = fences(own)
                inside = (own >= lowest) & (own <= highest)
                # Of two values, fences cannot say which is a code such as -999. The earlier rows can.
                if known[column] and kept[:, column].any() and not np.ptp(own[far[:, column]]):
                    continue
                kept[:, column] |= inside
                news[column] = (own[inside] != np.median(own[inside])).sum()
            else:
                kept[:, column] = True
        # What varied before a column was known may have been a wild cell in a constant.
        self.count[torch.from_numpy(~known & (news > FEW)).to(rows.device)] = 0
        self.varied += torch.from_numpy(news).to(rows.device)
        self.add(rows, torch.from_numpy(kept).to(rows.device))

    def add(self, rows: Tensor, kept: Tensor | None = None) -> None:
        """`rows` [count, features] as they are, or only the cells that are `kept` [count, features]."""
        rows, kept = rows.double(), torch.ones_like(rows, dtype=torch.bool) if kept is None else kept
        added, first = kept.sum(0), self.count == 0
        low, high = rows.masked_fill(~kept, torch.inf).amin(0), rows.masked_fill(~kept, -torch.inf).amax(0)
        self.low.copy_(torch.where(first, low, self.low.minimum(low)))
        self.high.copy_(torch.where(first, high, self.high.maximum(high)))
        self.mean.copy_(torch.where(first, low, self.mean))
        self.variance.masked_fill_(first, 0)
        self.count += added
        share, shift = added / self.count, torch.where(kept, rows - self.mean, 0).sum(0) / added.clamp(min=1)
        variance = torch.where(kept, rows - self.mean - shift, 0).square().sum(0) / added.clamp(min=1)
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean += share * shift
        varies = (self.high - self.low > ROUNDING * self.mean.abs()) & (self.variance > 0)
        self.scale.copy_(torch.where(varies, self.variance.rsqrt(), 0))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-INPUT_LIMIT, INPUT_LIMIT).float()


class RewardLimits(nn.Module):
    """Holds a reward that lies far from all others within their range. Once more than a few have, they are real."""

    extremes: Tensor
    """[2, FEW + 1]: the lowest rewards so far, and the highest, each from the outside in."""
    widest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("extremes", torch.tensor([[torch.inf], [-torch.inf]]).double().repeat(1, FEW + 1))
        self.register_buffer("widest", torch.zeros((), dtype=torch.float64))

    def forward(self, rewards: Tensor) -> tuple[Tensor, bool]:
        """`rewards` within the limits, and whether those have shrunk so far that earlier returns were wild."""
        for side, largest in enumerate((False, True)):
            joined = torch.cat([self.extremes[side], rewards.flatten()])
            self.extremes[side] = joined.topk(FEW + 1, largest=largest).values
        lowest, highest = self.extremes.cpu().numpy()
        low, high, seen = lowest[-1], highest[-1], np.concatenate([lowest, highest])
        if not low <= high:  # too few to tell
            return rewards, False
        if low == high:  # a sparse reward, so the others say what a usual distance is
            distances = np.sort(abs(seen - low)[seen != low])
            usual = distances[(len(distances) - 1) // 2] if len(distances) else 0.0
            low, high = max(low - usual, lowest[0]), min(high + usual, highest[0])
        span = float(high - low)
        shrunk = bool(self.widest > 100 * span)
        self.widest.fill_(span if shrunk else max(span, float(self.widest)))
        is_far = (rewards < low - FAR * span) | (rewards > high + FAR * span)
        return torch.where(is_far, rewards.clamp(low, high), rewards), shrunk
