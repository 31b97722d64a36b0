"""A sweep's rows as Markdown, CSV and LaTeX. Names come from users, so each format keeps them as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence

from marl_wm_agents.cli.sweep.results import ESTIMATE, Row

FIGURES = ("mean", "interquartile_mean", "improvement")
IN_LATEX = {sign: rf"\{sign}" for sign in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def markdown(rows: Sequence[Row], against: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    cells = [list(map(escaped, line)) for line in _cells(rows, against)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
    return "\n\n".join(["\n".join(lines), *map(escaped, _notes(rows))]) + "\n"


def latex(rows: Sequence[Row], against: str) -> str:
    """It needs no package."""
    signs = str.maketrans(IN_LATEX)
    cells = _cells(rows, against)
    lines = [" & ".join(text.translate(signs) for text in line) + r" \\" for line in cells]
    table = [rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", lines[0], r"\hline", *lines[1:], r"\end{tabular}"]
    return "\n\n".join(["\n".join(table), *(note.translate(signs) for note in _notes(rows))]) + "\n"


def comma_separated(rows: Sequence[Row], against: str) -> str:
    """With every figure in full, and the ends of its interval in columns of their own."""

    def as_text(name: str) -> str:  # or a spreadsheet would run it as a formula
        return f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    figures = [name + end for name in FIGURES for end in ("", "_low", "_high")]
    writer.writerow(["task", "method", "measure", "runs", *figures, "against", "verdicts", "stale_commits"])
    for row in rows:
        numbers = [n for name in FIGURES for n in (row.get(name), *(row.get(f"{name}_interval") or (None, None)))]
        names = [as_text(row[name]) for name in ("task", "method", "measure")]
        writer.writerow([*names, row["runs"], *numbers, as_text(against), _verdicts(row), " ".join(row["stale"])])
    return text.getvalue()


def _cells(rows: Sequence[Row], against: str) -> list[list[str]]:
    head = ["Task", "Method", "Measure", "Runs", "Mean (95%)", "Interquartile mean (95%)"]
    lines = [[*head, f"Chance to beat {against} (95%)", "Verdicts"]]
    for row in rows:
        names = [row["task"], row["method"] + " (stale)" * bool(row["stale"]), row["measure"], str(row["runs"])]
        lines.append([*names, *(_figure(row, name) for name in FIGURES), _verdicts(row)])
    end = None if any("verdicts" in row for row in rows) else -1
    return [[" ".join(text.split()) for text in line[:end]] for line in lines]


def _figure(row: Row, name: str) -> str:
    if name not in row:
        return ""
    interval, digits = row[f"{name}_interval"], ".2f" if name == "improvement" else ".4g"
    return f"{row[name]:{digits}}" + (f" ({interval[0]:{digits}} to {interval[1]:{digits}})" if interval else "")


def _verdicts(row: Row) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter[str](row.get("verdicts", ())).most_common())


def _notes(rows: Sequence[Row]) -> list[str]:
    notes = []
    if any(row["measure"] == ESTIMATE for row in rows):
        notes.append(
            "No real task was played. Each figure is a gain over the logs as compare estimates it in a world model. "
            "The intervals are over seeds, and only the verdicts count the model's error. A method that learned in "
            "that model is the likeliest to be overrated."
        )
    if codes := sorted({code for row in rows for code in row.get("warnings", ())}):
        notes.append(f"The models have warnings: {', '.join(codes)}. Each run's comparison.html explains them.")
    if commits := sorted({commit for row in rows for commit in row["stale"]}):
        notes.append(
            f"A stale row has runs of other code (commit {', '.join(commits)}). To repeat them, pass --overwrite."
        )
    return notes
