"""Wires the last predictor: from a whole step to its ending, rewards and deaths.

It reads the sampled next state, so a reward is paid only together with the transition that earns it.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from marl_wm_envs.core.scaling import in_same_units
from marl_wm_envs.nn.encoder import EncoderSize, EntityInputs
from marl_wm_envs.nn.features import Token
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions, sampled
from marl_wm_envs.world_model.dynamics.ensemble.predictor import Predictor, placed
from marl_wm_envs.world_model.dynamics.ensemble.relevance import Causes, find_causes
from marl_wm_envs.world_model.dynamics.ensemble.rule_search import find_rules, flags
from marl_wm_envs.world_model.dynamics.ensemble.rules import Rules
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns
from marl_wm_envs.world_model.dynamics.ensemble.targets import Examples, Target, Targets

# The outputs are the team's ending, its reward, each agent's reward, whether each is alive, and then whether each
# that has left was only truncated.
ENDED, TEAM_REWARD, FIRST_AGENT = range(3)
ACTIONS, LAST_STEP, ALIVE, RULES = "actions", "last step", "alive", "rules"

Groups = dict[Hashable, dict[int, dict[Hashable, int]]]
"""The columns that each token may read, in groups that are kept or dropped whole."""


class OutcomeFacts(NamedTuple):
    """What the logs showed about rewards and endings."""

    shared_reward: bool
    blind: bool  # the steps that matter have no next frame in the logs, so the predictor does without it
    certain: bool = False  # the outcome is a function of the step: the likeliest is taken
    causes: list[str] | None = None  # all that the predictor reads, where the logs showed that little is enough
    terminates: bool = True  # false if every agent that left was truncated


def outcome_examples(steps: Transitions, blind: bool, rules: Rules | None) -> Examples:
    """The flags of the `rules` follow the step's own columns."""
    inputs = steps.inputs if rules is None else np.column_stack([steps.inputs, flags(rules, steps.inputs)])
    team = steps.rewards[np.arange(len(steps.rewards)), steps.acting.argmax(1)]
    left, always = steps.acting & ~steps.alive_after, np.ones_like(steps.acting)
    outputs = np.column_stack([steps.ended, team, steps.rewards, steps.alive_after, steps.truncated & left])
    given, valid = (np.column_stack([always[:, [0, 0]], steps.acting, always, last]) for last in (~always, left))
    return Examples(inputs, outputs, valid & (steps.logged | blind)[:, None], given)


def build_outcome(
    columns: StepColumns, steps: Transitions, held: Transitions, rounding: np.ndarray, size: EncoderSize
) -> tuple[Predictor, Rules | None, OutcomeFacts]:
    spec, entities, blind = columns.format.spec, columns.entities, _must_be_blind(steps)
    examples = outcome_examples(steps, blind, None)
    usable = examples.valid[:, ENDED]
    shared = bool(((steps.rewards == examples.outputs[:, TEAM_REWARD, None]) | ~steps.acting).all())
    agents_change = bool((steps.alive_after != steps.acting)[~steps.ended].any())

    inputs = _inputs_by_group(columns, blind)
    outcomes = examples.outputs[usable, : None if agents_change else FIRST_AGENT + spec.n_agents]
    causes, rules = find_causes(steps.inputs[usable], _joined(inputs), outcomes, rounding), None
    if _needs_rules(columns, inputs, causes) and (rules := find_rules(columns, steps, held, rounding, blind)):
        examples, rounding = outcome_examples(steps, blind, rules), np.pad(rounding, (0, len(rules.rules)))
        inputs[RULES] = {agent: dict(enumerate(range(columns.size, len(rounding)))) for agent in range(spec.n_agents)}
        causes = find_causes(examples.inputs[usable], _joined(inputs), outcomes, rounding)
        rules = rules if causes is None or RULES in causes.groups else None
    groups = _joined(inputs)
    kept = list(groups) if causes is None else causes.groups
    tokens = [
        Token(entity.kind, {(g, name): c for g in kept for name, c in inputs[g].get(index, {}).items()})
        for index, entity in enumerate(entities)
    ]
    read = [column for group in kept for column in groups[group]]

    # The team's token comes last among the encoder's, but its ending is decided first.
    targets = [Target(ENDED, len(entities), "ended")]
    if shared:
        targets.append(Target(TEAM_REWARD, len(entities), "team reward", regressors=read, after_first=True))
    for agent in range(spec.n_agents):
        kind, reward = entities[agent].kind, FIRST_AGENT + agent
        if not shared and examples.valid[:, reward].any():
            own = list(tokens[agent].inputs.values())
            targets.append(Target(reward, agent, (kind, "reward"), regressors=own, after_first=True))
        if agents_change:
            targets.append(Target(reward + spec.n_agents, agent, (kind, ALIVE), columns.alive[agent], after_first=True))
        if examples.outputs[usable, -spec.n_agents :].any() and examples.valid[:, reward + 2 * spec.n_agents].any():
            targets.append(Target(reward + 2 * spec.n_agents, agent, (kind, "truncated")))

    frame, aims = columns.frames[0] if blind else columns.after, columns.aim_sums() if ACTIONS in kept else []
    # A Layout says nothing of rewards. Agents that are paid in different units must be given apart.
    paid = [rewards[acting] for rewards, acting in zip(steps.rewards.T, steps.acting.T, strict=True)]
    alike = spec.layout is not None and (shared or in_same_units(paid))
    reads = EntityInputs.fit(
        tokens,
        placed(entities, frame, np.isin(frame, read)),
        examples.inputs[sampled(usable)],
        alike,
        aims,
        rounding=rounding,
    )
    # No step pays more than a logged one did. It may cost more.
    low, high = (
        np.array([extreme(o[v], initial=start) for o, v in zip(examples.outputs.T, examples.valid.T, strict=True)])
        for extreme, start in ((np.min, np.inf), (np.max, -np.inf))
    )
    described = Targets.fit(targets, examples, np.stack([2 * low - high, high]), alike=not reads.named)
    facts = OutcomeFacts(shared, blind, terminates=bool((steps.acting & ~steps.alive_after & ~steps.truncated).any()))
    if causes is not None:
        facts = facts._replace(certain=causes.certain, causes=[str(group) for group in kept])
    return Predictor.ensemble(reads, described, size), rules, facts


def _joined(inputs: Groups) -> dict[Hashable, list[int]]:
    """Each group's columns, of all tokens."""
    return {
        group: list(dict.fromkeys(column for token in tokens.values() for column in token.values()))
        for group, tokens in inputs.items()
    }


def _needs_rules(columns: StepColumns, inputs: Groups, causes: Causes | None) -> bool:
    """Positions that fix the logged outcomes say nothing of the same event in another place."""
    if causes is None:
        return True
    positions = {columns.frames[0, column] for entity in columns.entities for column in entity.position}
    return any(not positions.isdisjoint(token.values()) for g in causes.groups for token in inputs[g].values())


def _must_be_blind(steps: Transitions) -> bool:
    """Whether leaving out the steps with no next frame would hide endings, or rewards that only they pay."""
    if steps.logged.all():
        return False
    if not steps.logged.any() or steps.ended[~steps.logged].any():
        return True
    usual, last = (steps.rewards[rows][steps.acting[rows]] for rows in (steps.logged, ~steps.logged))
    return bool(((last < usual.min()) | (last > usual.max())).mean() > 0.02)


def _inputs_by_group(columns: StepColumns, blind: bool) -> Groups:
    frames = [*columns.frames, *(() if blind else (columns.after, columns.change))]
    groups: Groups = defaultdict(dict)
    for index, entity in enumerate(columns.entities):
        groups[ACTIONS][index] = columns.action_inputs(index)
        if index < len(columns.alive):
            groups[LAST_STEP][index] = {0: columns.last_step}
            groups[ALIVE][index] = {0: columns.alive[index]}
        for feature, column in entity.columns.items():
            groups[f"{entity.kind}: {feature}"][index] = {when: frame[column] for when, frame in enumerate(frames)}
    return groups
