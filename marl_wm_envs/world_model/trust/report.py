"""Can this model, and this policy's score in it, be trusted?"""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console, Group

from marl_wm_envs.core.errors import check_counts
from marl_wm_envs.core.files import PathLike, write_together
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.world_model.dynamics.sequences import usable_steps
from marl_wm_envs.world_model.imagination import Imagination, StepRules
from marl_wm_envs.world_model.model import WorldModel, imagination_of, logs_for
from marl_wm_envs.world_model.trust import display
from marl_wm_envs.world_model.trust.cautions import Caution, cautions
from marl_wm_envs.world_model.trust.drift import drifted
from marl_wm_envs.world_model.trust.features import LoggedFeatures
from marl_wm_envs.world_model.trust.held_out import Measures, one_step
from marl_wm_envs.world_model.trust.logs_check import about_logs, reward_stds
from marl_wm_envs.world_model.trust.policy_check import policy_measures
from marl_wm_envs.world_model.trust.recognition import recognise
from marl_wm_envs.world_model.trust.replays import bands, by_horizon, example_episode
from marl_wm_envs.world_model.trust.rivals import Errors, one_step_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_STEPS = 50_000


@dataclass(frozen=True, repr=False)
class TrustReport:
    """`print` shows the table. docs/trust.md explains each measure and warning."""

    measures: Measures
    warnings: list[Caution]

    def to_dict(self) -> Measures:
        return {**self.measures, "warnings": [warning._asdict() for warning in self.warnings]}

    def figure(self) -> "Figure":
        return display.figure(self.measures)

    def save(self, folder: PathLike) -> None:
        """Write report.txt, report.json and report.png."""
        self.figure().savefig(picture := io.BytesIO(), format="png")
        measures = json.dumps(self.to_dict(), indent=1, allow_nan=False)
        contents = {"txt": str(self).encode(), "json": measures.encode(), "png": picture.getvalue()}
        write_together({Path(folder, f"report.{name}"): content for name, content in contents.items()})

    def __rich__(self) -> Group:
        return display.table(self.measures, self.warnings)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return text.getvalue()


@own_settings()
@memory_errors()
def report(
    model: WorldModel, data: Dataset, policy: Policy | None = None, *, episodes: int = 256, seed: int = 0
) -> TrustReport:
    """Measure `model` on the steps of `data` that it was not fitted on, and play `policy` in it `episodes` times.

    Pass the logs that the model was fitted on, with or without newer ones. No simulator is needed.
    """
    check_counts(episodes=episodes)
    imagination, data = imagination_of(model, StepRules(), seed), logs_for(model, data, "report")
    typical = imagination.provenance.typical_frames[:, : imagination.format.observation_offsets[-1]].cpu().numpy()
    fitted, verified, newer = recognise(
        data, model._fitted_logs, typical[:, : data.spec.state_size], model.config.held_out
    )
    usable = usable_steps(data, model.dynamics.history)
    usable |= ~usable.any()
    new = usable & ~fitted
    rows = _some_episodes(data, new if new.any() else usable, seed)
    features, std = LoggedFeatures.of(data, model.spec, usable), reward_stds(data, usable)

    measures: Measures = {
        "task": model.spec.name,
        "choice": {"model": model.dynamics.description, **model._choice},
        "data": {
            "episodes": data.n_episodes,
            "held_out_episodes": len(np.unique(data.step_episodes[rows])) if new.any() else 0,
            "held_out_steps": len(rows) if new.any() else 0,
            "held_out_actions": int(data.alive[data.step_frames[rows]].sum() * new.any()),
            "held_out_verified": verified,
            **about_logs(data, usable, std),
            "rewards_without_next_state": imagination.dynamics.ignores_next_frame,
            "frozen_features": _frozen(imagination, features),
            "drifted": drifted(data, usable & newer, typical, features),
            "confounded": model.dynamics.confounded,
            "gains_seldom_fail": imagination.provenance.preconditions.in_doubt,
        },
        "error_by_horizon": by_horizon(imagination, data, rows, features, seed),
        "bands": bands(imagination, data, rows, seed),
        **one_step(imagination, data, rows, features, std, seed),
        "example_episode": example_episode(imagination, data, rows, seed),
        "policy": None,
    }
    seen = np.flatnonzero(usable & fitted & new.any())
    _add_rivals(measures, one_step_errors(imagination, data, rows, seen, features, std, seed), features)
    if policy is not None:
        rollout = model.rollout(None, policy, horizon=None, samples=episodes, seed=seed)
        measures["policy"] = policy_measures(rollout, data, usable, new, seed)
    return TrustReport(measures, cautions(measures))


def _add_rivals(measures: Measures, errors: Errors, features: LoggedFeatures) -> None:
    places, size = {name: column for column, name in enumerate(features.names)}, len(features.names)
    for row in measures["features"]:
        column = places[row["name"]]
        row |= {name: float(np.sqrt(getattr(errors, name)[column])) for name in ("linear", "noise")}
        row |= {"avoidable": errors.avoidable([column]), "exogenous": not features.judged[column]}
    ending = size + features.spec.n_agents
    parts = {
        "dynamics": np.flatnonzero(features.judged),
        "reward": slice(size, ending),
        "endings": [ending],
        "deaths": slice(ending + 1, None),
    }
    measures["avoidable_error"] = {name: errors.avoidable(columns) for name, columns in parts.items()}
    measures["example_episode"]["names"] = features.names[: features.spec.state_size]


def _some_episodes(data: Dataset, steps: np.ndarray, seed: int) -> np.ndarray:
    """[rows]: up to MOST_STEPS of the `steps` [steps], from random episodes."""
    rows, places = np.flatnonzero(steps), np.random.default_rng(seed).permutation(data.n_episodes)
    return np.sort(rows[np.argsort(places[data.step_episodes[rows]], kind="stable")[:MOST_STEPS]])


def _frozen(imagination: Imagination, features: LoggedFeatures) -> list[str]:
    """The features that the model holds still by design, though they move somewhere in the logs."""
    static = imagination.dynamics.static_columns[: len(features.names)]
    return [features.names[column] for column in np.flatnonzero(static & features.moves & ~features.of_the_clock)]
