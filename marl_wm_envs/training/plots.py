"""Pictures of a run's metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl_wm_envs.core.files import PathLike, atomic_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMNS = 3
COUNTERS = ("update", "step")


def panels(titles: Sequence[str], columns: int = COLUMNS) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure  # takes a second, which only a run that draws should pay

    columns, rows = min(columns, len(titles)), math.ceil(len(titles) / columns)
    figure = Figure((4.2 * columns, 3 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title, parse_math=False)
    return figure, axes


def save(figure: "Figure", path: PathLike) -> None:
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png")


def draw_metrics(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """One panel for each measure, with one line for each stage."""
    lines: dict[str, dict[tuple[str, str], list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        counter = next(name for name in COUNTERS if name in row)
        for name, value in row.items():
            if name not in ("stage", counter) and value is not None:
                lines[name][row["stage"], counter].append((row[counter], value))
    figure, axes = panels(list(lines))
    for axis, stages in zip(axes, lines.values(), strict=True):
        for (stage, counter), points in stages.items():
            axis.plot(*zip(*points, strict=True), label=stage, marker="." if len(points) < 30 else "")
            axis.set_xlabel(counter)
        axis.legend(fontsize="xx-small" if len(stages) > 6 else None).set_in_layout(False)
    save(figure, path)
