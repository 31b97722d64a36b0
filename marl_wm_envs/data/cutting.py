"""Parts episodes after given steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wm_envs.data.episodes import PER_FRAME, ranges

TIME_BLOCKS = 20
LONGEST_PIECE = 100


def piece_length(steps: int) -> int:
    """For a run of that many steps, where the caller has named no horizon."""
    return int(np.clip(steps // 10, 1, LONGEST_PIECE))


def cut(fields: Mapping[str, Any], length: int) -> dict[str, Any]:
    """The fields of a Dataset in pieces of at most `length` steps. No transition is lost."""
    lengths = fields["lengths"]
    counts = (lengths - 1) // length
    if not counts.any():
        return dict(fields)
    steps = np.repeat(np.cumsum(lengths) - lengths, counts) + length * ranges(np.ones_like(counts), counts) - 1
    parted = _parted(fields, steps)
    if len(np.unique(fields["blocks"])) < TIME_BLOCKS:  # neighbouring pieces resemble each other
        pieces = len(parted["lengths"])
        parted["blocks"] = np.arange(pieces) * min(pieces, TIME_BLOCKS) // pieces
    return parted


def part_at_resets(fields: Mapping[str, Any], steps: np.ndarray) -> dict[str, Any]:
    """The fields of a Dataset in which these `steps` end their episodes. What followed them is unknown."""
    parted = _parted(fields, steps)
    forget_finals(parted, np.isin(np.cumsum(parted["lengths"]) - 1, steps))
    return noted(parted | {"blocks": np.arange(len(parted["lengths"]))}, unflagged_ends=len(steps))


def forget_finals(fields: dict[str, Any], episodes: np.ndarray) -> None:
    """Make the final frames of `episodes` [episodes] unknown, in place."""
    finals = (np.cumsum(fields["lengths"] + 1) - 1)[episodes]
    fields["observations"][finals] = fields["states"][finals] = fields["masks"][finals] = 0
    fields["has_final"] = fields["has_final"] & ~episodes


def noted(fields: Mapping[str, Any], **counts: int) -> dict[str, Any]:
    """With what a reader has inferred in the metadata."""
    notes = dict(fields.get("metadata", {}))
    return {**fields, "metadata": notes | {name: notes.get(name, 0) + int(n) for name, n in counts.items() if n}}


def _parted(fields: Mapping[str, Any], steps: np.ndarray) -> dict[str, Any]:
    """The frame after each of `steps` becomes both a final frame and the next episode's first."""
    old_ends = np.cumsum(fields["lengths"]) - 1
    ends = np.union1d(old_ends, steps)
    lengths, source = np.diff(ends, prepend=-1), np.searchsorted(old_ends, ends)
    frames = ranges(ends + 1 - lengths + source, lengths + 1)
    parted = {**fields, **{name: fields[name][frames] for name in PER_FRAME}}
    truncated, finals = fields["truncated"].copy(), np.cumsum(lengths + 1) - 1
    truncated[ends] |= parted["alive"][finals - 1] & ~fields["terminated"][ends]
    has_final = fields["has_final"][source] | np.isin(ends, steps)
    return parted | {
        "truncated": truncated,
        "lengths": lengths,
        "has_final": has_final,
        "blocks": fields["blocks"][source],
    }
