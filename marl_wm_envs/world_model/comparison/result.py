"""A comparison as numbers, as a figure, and as a page for someone who knows no reinforcement learning."""

import base64
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from marl_wm_envs.core.files import PathLike, write_together
from marl_wm_envs.world_model.comparison.judgement import PolicyResult
from marl_wm_envs.world_model.trust.cautions import Caution

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILES = ("comparison.html", "comparison.json", "comparison.png")
COLOURS = {"better": "#1b7837", "worse": "#b2182b", "cannot tell": "#666666"}
HEADINGS = ("Policy", "Verdict", "Gain", "90% interval", "Second opinion", "Untried actions")
STYLE = """body{font:17px/1.5 system-ui,sans-serif;max-width:48rem;margin:2rem auto;padding:0 1rem;color:#222}
img{max-width:100%}table{border-collapse:collapse}
td,th{padding:.3rem .7rem;border-bottom:1px solid #ddd;text-align:left}"""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Mapping[str, PolicyResult]):
    """Each policy's result, by its name. `print` shows them as a table."""

    results: Mapping[str, PolicyResult]
    logged_return: float
    """The logs' mean return, from which the gains are measured."""
    episodes: int
    steps: float
    """The mean length of an episode."""
    bias: float
    """By how much the model overrates the logged controller. The gains are corrected for it."""
    warnings: list[Caution]
    task: str

    def __getitem__(self, name: str) -> PolicyResult:
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    @property
    def ranking(self) -> list[str]:
        """The names, best first."""
        return sorted(self, key=lambda name: -self[name].gain)

    def to_dict(self) -> dict[str, Any]:
        policies = {name: asdict(self[name]) | {"verdict": self[name].verdict} for name in self.ranking}
        facts = {
            name: getattr(self, name) for name in ("task", "logged_return", "episodes", "steps", "bias", "ranking")
        }
        return facts | {"policies": policies, "warnings": [warning._asdict() for warning in self.warnings]}

    def figure(self) -> "Figure":
        from matplotlib.figure import Figure  # slow to import

        picture = Figure(figsize=(8, 1.4 + 0.5 * len(self)), layout="constrained")
        axes, names = picture.subplots(), self.ranking[::-1]
        for place, result in enumerate(map(self.get, names)):
            assert result is not None
            spans = [[result.gain - result.low], [result.high - result.gain]]
            axes.errorbar(result.gain, place, xerr=spans, fmt="o", color=COLOURS[result.verdict], capsize=5, lw=2)
        labels = [f"{shorten(name, 40) if ' ' in name else name[:40]}: {self[name].verdict}" for name in names]
        axes.set_yticks(range(len(names)), labels, parse_math=False)
        axes.axvline(0, color="black", lw=1)
        axes.set(
            xlabel="Gain in one episode, with its 90% interval. Zero is what the logs did.",
            ylim=(-0.6, len(self) - 0.4),
        )
        axes.set_title("Is it better than what the logs did?")
        return picture

    def save(self, folder: PathLike) -> None:
        """Write comparison.html, which holds its own figure, and comparison.json and comparison.png."""
        self.figure().savefig(picture := io.BytesIO(), format="png", dpi=130)
        contents = (
            self._page(picture.getvalue()).encode(),
            json.dumps(self.to_dict(), indent=1).encode(),
            picture.getvalue(),
        )
        write_together({Path(folder, name): content for name, content in zip(FILES, contents, strict=True)})

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for name in self.ranking:
            result = self[name]
            second = "none" if result.second_opinion is None else _amount(result.second_opinion)
            span = f"{_amount(result.low)} to {_amount(result.high)}"
            yield name, result.verdict, _amount(result.gain), span, second, f"{result.unsupported:.0%}"

    def _answer(self) -> str:
        if not (better := [name for name in self.ranking if self[name].verdict == "better"]):
            return "These logs do not show that any of the policies is better than what was done."
        best = self[better[0]]
        close = [repr(name) for name in self.ranking if name != better[0] and self[name].gain >= best.low]
        return (
            f"{better[0]!r} is better than what was done. It gains about {_amount(best.gain)} in an episode, and "
            f"probably between {_amount(best.low)} and {_amount(best.high)}."
        ) + f" It may be no better than {' or '.join(close)}." * bool(close)

    def _remarks(self) -> Iterator[str]:
        for name in self.ranking:
            result = self[name]
            yield from (f"{name}: {note}" for note in result.notes)
            if result.verdict == "better" and result.hidden_cause is not None:
                yield (
                    f"{name}: If the logged actions followed something that was not logged, the gain may be false. To "
                    f"erase it, that would have to explain {result.hidden_cause:.0%} of what the logs leave open, "
                    "both of the actions and of their results. Only randomised rows can rule it out."
                )
        yield from (f"Warning ({code}): {message}" for code, message in self.warnings)

    def _page(self, picture: bytes) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        remarks = "".join(f"<li>{escape(remark)}</li>" for remark in self._remarks())
        return f"""<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(self.task)}</title>
<style>{STYLE}</style><h1>Is there a better policy for {escape(self.task)}?</h1><p><b>{escape(self._answer())}</b></p>
<img alt="The gains and intervals of the table below" src="data:image/png;base64,{base64.b64encode(picture).decode()}">
<table>{row("th", HEADINGS)}{"".join(row("td", cells) for cells in self._rows())}</table>
{f"<h2>Reasons for care</h2><ul>{remarks}</ul>" if remarks else ""}
<h2>How to read this</h2>
<p>A policy is a rule for choosing actions. None of these was tried for real. A model was learned from {self.episodes:,}
logged episodes of about {self.steps:.0f} steps, and each policy played those episodes again in it.</p>
<p>The <b>gain</b> is how much more reward a policy would collect in one episode, on average over the agents. The logs
collected {self.logged_return:.4g}. The <b>interval</b> is meant to hold the true gain nine times in ten, and counts the
model's own errors. The <b>verdict</b> is "cannot tell" if the interval includes zero.</p>
<p>The <b>second opinion</b> is the gain by a rougher method that uses no model. <b>Untried actions</b> are those that
the logs hardly ever show in such a situation.</p></html>
"""

    def __rich__(self) -> Group:
        grid = Table(*HEADINGS, title=Text(f"Gains over the logs' return of {self.logged_return:.4g}"), box=box.SIMPLE)
        for cells in self._rows():
            grid.add_row(*map(Text, cells))
        return Group(grid, Text(self._answer()), *(Text(remark, style="yellow") for remark in self._remarks()))

    def __repr__(self) -> str:
        Console(file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False).print(self)
        return text.getvalue()


def _amount(value: float) -> str:
    return f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.3g}"
