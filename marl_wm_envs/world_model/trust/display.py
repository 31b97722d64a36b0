"""A report as a table and as a figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from marl_wm_envs.world_model.trust.cautions import Caution
from marl_wm_envs.world_model.trust.held_out import Measures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_FEATURES, LISTED_FEATURES = 4, 20


def table(measures: Measures, cautions: Sequence[Caution]) -> Group:
    data, reward, policy, ranks = (measures[name] for name in ("data", "reward", "policy", "uncertainty"))
    choice = measures["choice"]
    rows = [("Model", choice["model"]), *(("Why", reason) for reason in choice["reasons"])]
    rows += [
        (
            f"Tried: {row['model']}",
            f"error {row['error']:.3f}, likelihood {row['likelihood']:.2f} ({row['updates']} updates)",
        )
        for row in choice["candidates"]
    ]
    rows.append(
        ("Held-out episodes", f"{data['held_out_episodes']} of {data['episodes']} ({data['held_out_steps']} steps)")
    )
    rows += [
        (f"State error at horizon {row['steps']}", f"{row['model']:.3f} (no change: {row['no_change']:.3f})")
        for row in measures["error_by_horizon"]
    ]
    rows += [(f"90% band at horizon {row['steps']}", f"holds {row['coverage']:.0%}") for row in measures["bands"]]
    rows += [
        ("Next joint observations exact", _shown(measures["exact_observations"], ".2%")),
        ("Reward R²", f"{_shown(reward['r2'])} (given the next state: {_shown(reward['r2_given_next_state'])})"),
    ]
    for name in ("endings", "deaths"):
        events = measures[name]
        quality = f"{_shown(events['precision'])} / {_shown(events['recall'])} of {events['logged']}"
        rows.append((f"{name.capitalize()}: precision / recall", quality))
    rows += [
        ("Mask entries right", _shown(measures["masks"]["accuracy"], ".2%")),
        (
            "Spearman of uncertainty and error",
            f"{_shown(ranks['spearman'])} (where the model errs: {_shown(ranks['spearman_where_wrong'])})",
        ),
        ("Logged return", f"{data['mean_return']:.3f} (best: {data['best_return']:.3f})"),
    ]
    if policy is not None:
        rows += [
            ("Policy: imagined return", f"{policy['imagined_return']:.3f} ± {policy['standard_error']:.3f}"),
            ("Policy: returns beyond the best logged", f"{policy['share_beyond_logged']:.1%}"),
            ("Policy: time far from the data", f"{policy['share_far_from_data']:.1%}"),
            ("Policy: steps with uncertainty above 0.5", f"{policy['share_uncertain']:.1%}"),
        ]
    grid = Table("Measure", "Value", title=Text(f"Trust report: {measures['task']}"), box=box.SIMPLE)
    for row in rows:
        grid.add_row(*map(Text, row))
    lines = [Text(f"Warning ({code}): {message}", style="yellow") for code, message in cautions]
    return Group(grid, _columns(measures["features"]), *(lines or [Text("No warnings.")]))


def _columns(features: Sequence[Measures]) -> Table:
    """Those in which the model could gain most come first."""
    title = "Error after one step, in standard deviations"
    more = f"and {len(features) - LISTED_FEATURES} more in report.json" if len(features) > LISTED_FEATURES else None
    grid = Table("Feature", "Model", "Linear fit", "No change", "Noise", title=title, caption=more, box=box.SIMPLE)
    for row in sorted(features, key=lambda row: (-row["avoidable"], -row["model"]))[:LISTED_FEATURES]:
        grid.add_row(Text(row["name"]), *(_shown(row[name]) for name in ("model", "linear", "no_change", "noise")))
    return grid


def figure(measures: Measures) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw no report

    picture = Figure(figsize=(11, 7.5), layout="constrained")
    picture.suptitle(f"Trust report: {measures['task']}", parse_math=False)
    (horizon, ranking), (features, rewards) = picture.subplots(2, 2)

    rows = measures["error_by_horizon"]
    for key, label in (("model", "model"), ("no_change", "no change")):
        horizon.plot([row["steps"] for row in rows], [row[key] for row in rows], "o-", label=label)
    horizon.set(title="Held-out error by horizon", xlabel="steps", ylabel="standard deviations", ylim=(0, None))

    bins = measures["uncertainty"]["bins"]
    ranking.plot([b["uncertainty"] for b in bins], [b["error"] for b in bins], "o-", label="mean of a bin of steps")
    ranking.set(title="Uncertainty against error", xlabel="uncertainty", ylabel="error after one step")

    episode = measures["example_episode"]
    logged, imagined = np.array(episode["logged_states"]), np.array(episode["imagined_states"])
    ranges, moves = np.ptp([logged, imagined], axis=(0, 1)), (np.diff(logged, axis=0) != 0).sum(0)
    logged, imagined = ((states - logged[0]) / np.where(ranges > 0, ranges, 1) for states in (logged, imagined))
    for colour, feature in enumerate(np.argsort(-moves, kind="stable")[:SHOWN_FEATURES]):
        features.plot(
            logged[:, feature], color=f"C{colour}", alpha=0.4, linewidth=4, label=" " + episode["names"][feature]
        )
        features.plot(imagined[:, feature], "--", color=f"C{colour}")
    features.set(title="An episode: logged (solid) and imagined (dashed)", xlabel="step", ylabel="change / range")

    rewards.plot(np.cumsum([0, *episode["logged_rewards"]]), color="C0", alpha=0.4, linewidth=4, label="logged")
    rewards.plot(np.cumsum([0, *episode["imagined_rewards"]]), "--", color="C0", label="imagined, same actions")
    rewards.set(title="Its return so far", xlabel="step")
    for axes in picture.axes:
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
    return picture


def _shown(value: float | None, form: str = ".3f") -> str:
    return "n/a" if value is None else format(value, form)
