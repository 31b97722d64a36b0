"""Is a policy better than what the logs did, and by how much?"""

from collections.abc import Mapping

from marl_wm_envs.core.errors import ActionError, ConfigError, check_counts
from marl_wm_envs.core.evaluation import check_policy
from marl_wm_envs.core.files import PathLike, expanded
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.core.policy import Policy, RandomPolicy
from marl_wm_envs.core.progress import counted
from marl_wm_envs.core.spec import TaskSpec, check_shapes
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.comparison.evidence import Study
from marl_wm_envs.world_model.comparison.judgement import Baseline, judged
from marl_wm_envs.world_model.comparison.refits import Refitter
from marl_wm_envs.world_model.comparison.result import Comparison
from marl_wm_envs.world_model.model import WorldModel, logs_for
from marl_wm_envs.world_model.trust.cautions import Caution
from marl_wm_envs.world_model.trust.report import report

LARGE_BIAS = 0.15  # of the range of the gains, or of the logged returns' spread if that is larger


@own_settings()
@memory_errors()
def compare(
    model: WorldModel,
    data: Dataset,
    policies: Mapping[str, Policy | None],
    *,
    seed: int = 0,
    refits: int = 4,
    episodes: int = 500,
    keep_refits: PathLike | None = None,
    progress: bool = False,
) -> Comparison:
    """Each policy's gain over the logs, with a 90% interval and a verdict. It needs no simulator.

    Args:
        model: Fitted on `data`.
        data: The logs. Their episodes are played again from the same starts, with the same exogenous features.
        policies: By name. A policy is an agent, a function of (observations, infos), or None for random play.
        seed: Fixes the result.
        refits: Models that are fitted on random halves of the episodes, to measure the model's error. They take most
            of the time, and another call with the same model, logs and seed reuses them.
        episodes: The least that each policy plays in each model.
        keep_refits: A folder in which they are also kept, for another process.
        progress: Shows bars.
    """
    data = logs_for(model, data, "compare")
    check_counts(0, seed=seed)
    check_counts(2, refits=refits)
    check_counts(episodes=episodes)
    if not isinstance(policies, Mapping) or not policies or not all(isinstance(name, str) for name in policies):
        raise ConfigError("policies must be a dict of at least one, by name, such as {'rule': my_rule}")
    players = {name: _player(name, policy, model) for name, policy in policies.items()}
    warnings = list(report(model, data, seed=seed).warnings)
    refitter = Refitter(model, data, seed, progress, None if keep_refits is None else expanded(keep_refits))
    halves = refitter.halves(refits)
    rival = refitter.rival(halves)
    with Trainer(seed=seed, device="cpu") as trainer:
        study = Study(model, data, halves, rival, episodes, trainer)
        baseline, names = Baseline.of(study.logged, *study.stand_ins()), list(players)
        found = {names[i]: study.evidence(players[names[i]]) for i in counted(len(names), "Comparing", progress)}
    randomised = model.dynamics.uses_hints and data.randomised is not None and bool(data.randomised.any())
    steps = float(study.data.lengths.mean())
    results = {name: judged(evidence, baseline, study.logged, steps, randomised) for name, evidence in found.items()}
    gains = [0.0, *(result.gain for result in results.values())]
    if abs(baseline.bias) > LARGE_BIAS * max(max(gains) - min(gains), 2 * study.logged.std()):
        message = f"The model misjudges the logged controller's own return by {baseline.bias:+.3g}. The gains are"
        warnings.append(Caution("biased", f"{message} corrected for that, but other policies may be misjudged more."))
    return Comparison(
        results, float(data.returns.mean()), data.n_episodes, steps, baseline.bias, warnings, data.spec.name
    )


def _player(name: str, policy: Policy | None, model: WorldModel) -> Policy:
    """It is tried at once, so that a fault in it does not show only after the refits."""
    policy = RandomPolicy(model.spec) if policy is None else policy
    check_policy(policy)
    if isinstance(spec := getattr(policy, "spec", None), TaskSpec) and spec.table and model.spec.table:
        check_shapes(spec, f"the policy {name!r}", model.spec, "the model")
    try:
        model.rollout(None, policy, 3, 4)
    except ActionError as error:
        raise ActionError(f"the policy {name!r}, {error}") from None
    return policy
