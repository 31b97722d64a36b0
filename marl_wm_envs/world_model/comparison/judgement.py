"""From the evidence on a policy to its gain, an interval and a verdict."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import scipy

from marl_wm_envs.world_model.comparison.evidence import Evidence

LEVEL = 0.9
# Standard errors that no refit shows: shares of the correction for bias, and of the gain itself.
OF_CORRECTION, OF_GAIN = 0.5, 0.1
OF_SHORTFALL = 0.25  # it is mostly that the stand-ins see less than the controller did
MOST_UNSUPPORTED, CLEAR = 0.15, 2.0  # a share of the actions, and standard errors


@dataclass(frozen=True)
class PolicyResult:
    """One policy against the logs. Gains are in the reward's units, for one episode and the mean agent."""

    gain: float
    """Its return less the logs' mean return."""
    low: float
    """The lower end of a 90% interval, which counts the model's error."""
    high: float
    """The upper end."""
    second_opinion: float | None
    """The gain by fitted Q evaluation, which uses no model. It is None where that method breaks down."""
    distance: float
    """From the logged actions: the share that it would change, or for a Box by how many standard deviations."""
    unsupported: float
    """The share of its actions that the logs hardly ever show in such a situation."""
    far_from_data: float
    """The share of its imagined steps that are far from any logged state."""
    hidden_cause: float | None
    """The share of the unexplained variance of both the actions and their results that an unlogged cause would have
    to explain, to erase the gain. It is None if randomised rows rule one out."""
    notes: tuple[str, ...] = ()
    """Why the interval was widened, if it was."""

    @property
    def verdict(self) -> Literal["better", "worse", "cannot tell"]:
        """Whether the whole interval lies above zero, or below it."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else "cannot tell"


class Baseline(NamedTuple):
    """The logged controller's return as each model would give it, so that their common bias cancels."""

    returns: np.ndarray  # [models, episodes]
    bias: float
    shortfall: float  # what the stand-ins lack beyond that. It may be their own fault or the model's.
    model_error: np.ndarray | float  # [episodes], as in the clone's Opinion
    variance: float  # between the refits, for any policy. Those of one policy may agree by luck.

    @classmethod
    def of(cls, logged: np.ndarray, clone: Evidence, replayed: np.ndarray, careless: np.ndarray) -> Self:
        """Neither stand-in can beat the controller. So an excess is the model's bias, but a shortfall need not be."""
        stand_in = max(clone.returns, replayed, key=lambda returns: returns[0].mean())
        excess = float(stand_in[0].mean() - logged.mean())
        error = 0.0 if clone.opinion is None else clone.opinion.model_error
        share = 1.0 if excess >= 0 else float(np.clip(np.sum(error) / excess, 0, 1))
        returns = logged + share * (stand_in - logged)
        variance = np.mean([_of_refits(probe - returns) for probe in (clone.returns, careless)])
        return cls(returns, share * excess, (share - 1) * excess, error, float(variance))


def judged(evidence: Evidence, baseline: Baseline, logged: np.ndarray, steps: float, randomised: bool) -> PolicyResult:
    """`logged` [episodes] are the real returns, and `steps` is the episodes' mean length."""
    differences, opinion, notes = evidence.returns - baseline.returns, evidence.opinion, []
    whole, *halves = differences.mean(1)
    gain = float(whole + np.mean(halves)) / 2
    of_refits = _of_refits(differences) + baseline.variance
    of_episodes = _standard_error(differences.mean(0) / len(logged)) ** 2
    variance = of_refits + of_episodes + (OF_CORRECTION * baseline.bias) ** 2 + (OF_GAIN * gain) ** 2
    # Welch and Satterthwaite: only the refits' part comes from few draws.
    freedom = len(halves) * (variance / of_refits) ** 2 if of_refits else np.inf
    width = float(scipy.stats.t.ppf((1 + LEVEL) / 2, min(freedom, 1e6)) * np.sqrt(variance))
    ends, second = [gain - width, gain + width + OF_SHORTFALL * baseline.shortfall], None

    def widen(to: float, note: str) -> None:
        if not min(ends) <= to <= max(ends):
            ends.append(to)
            notes.append(note)

    if evidence.faded > width:
        note = "Much of its gain lies beyond what the logs show. The interval runs from none of that to all of it."
        widen(ends[1] + evidence.faded, note)
    if (rival := evidence.rival) is not None:
        ends += [rival - width, rival + width]
        undoes_verdict = abs(gain) > width >= np.sign(gain) * rival
        if undoes_verdict or abs(rival - gain) > width / 2:
            notes.append(f"A model of another kind forecasts the logs as well, and gives a gain of {rival:+.3g}.")
    if opinion is not None:
        second, errors = opinion.value - float(logged.mean()), opinion.model_error - baseline.model_error
        if abs(error := float(errors.sum())) > CLEAR * _standard_error(errors):
            widen(gain - error, "The logged steps that matter to this policy go otherwise than the model says.")
        # If it says the same of the model's own steps, it is too rough for this task, and the model is not at fault.
        if second * gain < 0 < (second + error) * gain and abs(second) > CLEAR * _standard_error(opinion.noise):
            widen(second, "Fitted Q evaluation, which uses no model, disagrees.")
    if evidence.unsupported > MOST_UNSUPPORTED:
        note = f"The logs hardly show {evidence.unsupported:.0%} of its actions, so their effect is a guess."
        widen(-evidence.unsupported * gain, note)
    gain += evidence.faded / 2 * (evidence.faded > width)
    noise = opinion.unexplained if opinion is not None else float(logged.std() / np.sqrt(steps))
    strength = None if randomised else robustness(abs(gain), steps * noise * evidence.departure)
    distances = evidence.distance, evidence.unsupported, evidence.far
    return PolicyResult(gain, min(ends), max(ends), second, *distances, strength, tuple(notes))


def robustness(gain: float, largest_bias: float) -> float:
    """Cinelli and Hazlett's robustness value. Explaining the share r biases by r / sqrt(1 - r) of the largest.

    >>> round(robustness(0.5**0.5, 1.0), 3)
    0.5
    """
    ratio = (gain / max(largest_bias, 1e-12 * gain, 1e-300)) ** 2
    return float(2 / (1 + np.sqrt(1 + 4 / ratio))) if ratio else 0.0


def _of_refits(returns: np.ndarray) -> float:
    """The mean square by which they differ from the model, in `returns` [the model and then each refit, episodes]."""
    return float(np.square((returns[1:] - returns[0]).mean(1)).mean())


def _standard_error(terms: np.ndarray) -> float:
    """Of the sum of `terms` [episodes]."""
    return float(terms.std(ddof=1) * np.sqrt(len(terms)))
