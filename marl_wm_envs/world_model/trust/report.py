"""Can this model, and this policy's score in it, be trusted?"""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console, Group

from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.files import PathLike, write_text
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.runs import plots
from marl_wm_envs.world_model.imagination import StepRules
from marl_wm_envs.world_model.model import WorldModel, imagination_of
from marl_wm_envs.world_model.trust import display
from marl_wm_envs.world_model.trust.cautions import Caution, cautions
from marl_wm_envs.world_model.trust.held_out import Measures, by_horizon, example_episode, one_step
from marl_wm_envs.world_model.trust.policy_check import policy_measures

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
        for name, text in (("txt", str(self)), ("json", json.dumps(self.to_dict(), indent=1, allow_nan=False))):
            write_text(Path(folder, f"report.{name}"), text)
        plots.save(self.figure(), Path(folder, "report.png"))

    def __rich__(self) -> Group:
        return display.table(self.measures, self.warnings)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return text.getvalue()


def report(
    model: WorldModel, data: Dataset, policy: Policy | None = None, *, episodes: int = 256, seed: int = 0
) -> TrustReport:
    """Measure `model` on the episodes of `data` that it was not fitted on, and play `policy` in it `episodes` times.

    Pass the logs that the model was fitted on, with or without newer ones. No simulator is needed.
    """
    check_counts(episodes=episodes)
    imagination = imagination_of(model, StepRules(), seed)
    if not isinstance(data, Dataset):
        raise ConfigError(f"report takes a Dataset, not {type(data).__name__}: see Dataset.load")
    imagination.check_fits(data)
    new = ~np.isin(data.fingerprints(), model._fitted_logs.episodes)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(new | ~new.any()))
    held_out = data.select(np.sort(order[np.cumsum(data.lengths[order]) - data.lengths[order] < MOST_STEPS]))

    measures: Measures = {
        "task": model.spec.name,
        "data": {
            "episodes": data.n_episodes,
            "held_out_episodes": held_out.n_episodes if new.any() else 0,
            "mean_return": float(data.returns.mean()),
            "best_return": float(data.returns.max()),
            "distinct_starts": len(np.unique(data.states[data.first_frames], axis=0)),
            "unlogged_actions": _unlogged_actions(data),
            "rewards_without_next_state": imagination.network.facts.blind,
        },
        "error_by_horizon": by_horizon(imagination, held_out, seed),
        **one_step(imagination, held_out, seed),
        "example_episode": example_episode(imagination, held_out, seed),
        "policy": None,
    }
    if policy is not None:
        # Distances need two sets of episodes, also where all of the data is new to the model or none is.
        if new.any() and not new.all():
            fitted, others = data.select(~new), held_out
        else:
            fitted, others = data.split(seed=seed) if len(np.unique(data.blocks)) > 1 else (data, data)
        rollout = model.rollout(None, policy, horizon=None, samples=episodes, seed=seed)
        measures["policy"] = policy_measures(rollout, data, fitted, others, seed)
    return TrustReport(measures, cautions(measures))


def _unlogged_actions(data: Dataset) -> dict[str, list[int]]:
    """For each agent, the discrete actions that were legal at some time and never taken."""
    spec, now, found = data.spec, data.step_frames, {}
    actions = data.actions.reshape(data.n_transitions, spec.n_agents, -1)[..., 0]
    for index, agent in enumerate(spec.agents):
        acted = data.alive[now, index]
        legal = np.flatnonzero(data.masks[now[acted], index].any(0)) + int(spec.action_bounds[0, index, 0])
        if missing := legal[~np.isin(legal, actions[acted, index])].tolist():
            found[str(agent)] = missing
    return found
