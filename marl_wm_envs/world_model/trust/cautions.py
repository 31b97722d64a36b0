"""Turns measures into plain warnings."""

from collections.abc import Iterator
from typing import NamedTuple

from marl_wm_envs.world_model.trust.held_out import Measures
from marl_wm_envs.world_model.trust.logs_check import NAMED

FEWEST_EPISODES, FEWEST_ACTIONS = 20, 400
FEWEST_EVENTS = 5
# Shares of a plain forecast's squared error that a model may leave, although they are not noise.
AVOIDABLE = {"dynamics": 0.2, "features": 0.4, "reward": 0.05, "endings": 0.1, "deaths": 0.1, "uncertainty": 0.05}
# The faults through which a policy can earn what the real task would not pay.
EXPLOITABLE = ("dynamics", "reward", "endings")


class Caution(NamedTuple):
    """A warning. Programs may rely on its `code`."""

    code: str
    message: str


def cautions(measures: Measures) -> list[Caution]:
    found = [*_about_data(measures["data"]), *_about_model(measures)]
    if measures["policy"] is not None:
        found += _about_policy(measures["policy"], measures["data"], [c.code for c in found if c.code in EXPLOITABLE])
    return found


def _about_data(data: Measures) -> Iterator[Caution]:
    if not data["held_out_episodes"]:
        yield Caution("not-held-out", "The model was fitted on all of these steps, so the figures flatter it.")
    elif data["held_out_episodes"] < FEWEST_EPISODES and data["held_out_actions"] < FEWEST_ACTIONS:
        yield Caution(
            "few-held-out", f"Few episodes are held out ({data['held_out_episodes']}): the figures are rough."
        )
    if not data["held_out_verified"]:
        yield Caution(
            "unverified-held-out",
            "This model's file remembers only whole episodes, and some of them are not here. If these are its logs, "
            "cut or stored differently, the figures flatter it. Pass its logs as they were, or fit it again.",
        )
    if shifts := [f"{row['name']}, from {row['fitted']:.4g} to {row['newer']:.4g}" for row in data["drifted"]]:
        yield Caution(
            "drift",
            f"The newer logs lie elsewhere than those that the model was fitted on (means of {_listed(shifts)}). "
            "Call model.update with them.",
        )
    if data["confounded"]:
        yield Caution(
            "hidden-cause",
            "Actions had other results in the randomised rows than in the rest, so the controller seems to follow "
            "something that is not logged. The model takes the effects from the randomised rows. Log that cause too.",
        )
    if data["gains_seldom_fail"]:
        yield Caution(
            "untested-gain",
            "The action that earns a rare reward is hardly ever logged in vain, so the model can only guess where it "
            "fails. A policy that is trained here may rely on that guess. Log some failed tries.",
        )
    if data["wild_cells"]:
        yield Caution(
            "wild-cells",
            f"{data['wild_cells']} logged values lie far from all others in their column, so fitting and these figures "
            f"leave out their steps: {_listed(data['first_wild_cells'], data['wild_cells'])}.",
        )
    if constant := [f"{agent} always gets {value:g}" for agent, value in data["constant_rewards"].items()]:
        yield Caution(
            "constant-rewards",
            f"Logged rewards never vary ({_listed(constant)}), so the model pays the same whatever a policy does, and "
            "only an episode's length changes that return. Check the logs' rewards, or pass reward_fn.",
        )
    if data["distinct_starts"] < min(FEWEST_EPISODES, data["episodes"] / 2):
        yield Caution(
            "few-starts",
            f"The logs have only {data['distinct_starts']} different start states. Nothing here tests any other.",
        )
    if data["unlogged_actions"]:
        listed = "; ".join(f"{agent}: {actions}" for agent, actions in data["unlogged_actions"].items())
        yield Caution(
            "unlogged-actions", f"Some legal actions were never logged, so their effect is a guess ({listed})."
        )
    if data["rewards_without_next_state"]:
        yield Caution(
            "no-final-observations",
            "The logs lack the observations that end an episode, so rewards and endings are sampled apart from the "
            "next state and may contradict it. Log final observations if you can.",
        )


def _about_model(measures: Measures) -> Iterator[Caution]:
    rows, avoidable = [row for row in measures["error_by_horizon"] if row["no_change"] > 0], measures["avoidable_error"]
    if is_poor := avoidable["dynamics"] > AVOIDABLE["dynamics"]:
        yield Caution(
            "dynamics",
            f"After one step, the model errs by more than noise: {avoidable['dynamics']:.0%} of a no-change "
            "predictor's squared error could be avoided. It needs more data, more updates or a Layout.",
        )
    elif lost := [row["steps"] for row in rows if row["model"] > 1.25 * row["no_change"]]:
        yield Caution("horizon", f"After {lost[0]} steps the model is worse than predicting no change.")
    yield from _about_features(measures, named=not is_poor)
    if measures["reward"]["r2"] is None and not measures["data"]["constant_rewards"]:
        yield Caution("constant-rewards", "The held-out rewards never vary, so nothing here tests the model's.")
    if avoidable["reward"] > AVOIDABLE["reward"]:
        yield Caution(
            "reward",
            f"The model misses {avoidable['reward']:.0%} of the reward's variance that is not noise. A policy trained "
            "here will exploit that. Add data, declare a Layout, or pass reward_fn if you know the reward.",
        )
    for name in ("endings", "deaths"):
        events = measures[name]
        if max(events["logged"], events["predicted"]) >= FEWEST_EVENTS and avoidable[name] > AVOIDABLE[name]:
            yield Caution(
                name,
                f"The model foresaw {events['recall'] or 0:.0%} of the {events['logged']} logged {name} at the right "
                f"step, and predicted {events['predicted']} in all. They are less random than that.",
            )
    allowed, luck = (measures["masks"][key] for key in ("illegal_allowed", "illegal_allowed_by_luck"))
    if allowed is not None and allowed > 0.05 + 1.25 * luck:
        yield Caution("masks", f"The model allows {allowed:.0%} of the actions that were really illegal.")
    if (
        (rank := measures["uncertainty"]["spearman"]) is not None
        and rank < 0.3
        and avoidable["dynamics"] > AVOIDABLE["uncertainty"]
    ):
        yield Caution("uncertainty", f"Uncertainty ranks the errors poorly (Spearman {rank:.2f}): do not rely on it.")


def _about_features(measures: Measures, named: bool) -> Iterator[Caution]:
    """One feature among many hardly shows in the state's error. Poor ones are `named` unless the whole state is."""
    moving = [row for row in measures["features"] if row["logged_moves"] >= FEWEST_EVENTS and not row["exogenous"]]
    still = [row["name"] for row in moving if not row["predicted_moves"]]
    if frozen := list(dict.fromkeys([*measures["data"]["frozen_features"], *still])):
        yield Caution("frozen-features", f"These move in the logs, but never in the model: {_listed(frozen)}.")
    ratios = {
        row["name"]: row["model"] / (row["no_change"] or 1)
        for row in moving
        if row["avoidable"] > AVOIDABLE["features"]
    }
    poor = sorted((name for name in ratios if name not in frozen), key=lambda n: -ratios[n])
    if poor and named:
        listed = _listed([f"{name}, {ratios[name]:.0%}" for name in poor])
        yield Caution(
            "features",
            f"After one step, some features have much of a no-change predictor's error ({listed}), and it is "
            "not noise.",
        )


def _listed(first: list[str], count: int = 0) -> str:
    more = max(count, len(first)) - NAMED
    return "; ".join(first[:NAMED]) + (f"; and {more} more" if more > 0 else "")


def _about_policy(policy: Measures, data: Measures, faults: list[str]) -> Iterator[Caution]:
    if policy["share_beyond_logged"] > 0.05:
        yield Caution(
            "beyond-logged",
            f"{policy['share_beyond_logged']:.0%} of the policy's imagined returns exceed the best logged one, "
            f"{data['best_return']:.3g}, and reach {policy['highest_imagined_return']:.3g}. It may be exploiting "
            "the model.",
        )
    if policy["share_far_from_data"] > 0.1:
        yield Caution(
            "far-from-data",
            f"The policy spends {policy['share_far_from_data']:.0%} of its time far from any logged state, where "
            "held-out play spends 1%. The model is untested there.",
        )
    if policy["share_uncertain"] > 0.1:
        yield Caution(
            "uncertain-steps",
            f"{policy['share_uncertain']:.0%} of the policy's steps have an uncertainty above 0.5, against 1% in "
            "held-out play.",
        )
    if faults and policy["imagined_return"] - 3 * policy["standard_error"] > data["mean_return"]:
        yield Caution(
            "unsupported-gain",
            f"The policy's imagined return of {policy['imagined_return']:.3g} beats the logs' {data['mean_return']:.3g}"
            f" in a model with doubtful {' and '.join(faults)}. It may be exploiting the model.",
        )
