"""Wires the second predictor: from the next state to the observations and masks that no constraint gives."""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.entities import aimed_entities, observed_entities
from marl_wm_envs.nn.encoder import EncoderSize
from marl_wm_envs.nn.features import Features, Token, share_units
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, KindLinear
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions, sampled
from marl_wm_envs.world_model.dynamics.ensemble.predictor import Predictor, placed
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns
from marl_wm_envs.world_model.dynamics.ensemble.structure import Structure
from marl_wm_envs.world_model.dynamics.ensemble.targets import Examples, Target, Targets

# The past is blanked in this share of the examples, as it is after a reset to a given state.
WITHOUT_PAST = 0.2


class ViewInputs(Tables):
    """A view is what one agent sees of one entity."""

    features: Features
    geometry: Geometry
    observer: Tensor  # [views], an index of the state's entities
    seen: Tensor  # [views], likewise


class ViewEncoder(nn.Module):
    """One network, not an ensemble: it shows the state, and cannot change it where a Layout gives one."""

    def __init__(self, inputs: ViewInputs, size: EncoderSize) -> None:
        super().__init__()
        self.inputs, self.width = inputs, 2 * size.width
        self.n_observers = int(inputs.observer.max()) + 1
        self.embed = KindLinear(1, inputs.features.n_kinds, inputs.features.size + inputs.geometry.size, self.width)
        self.alone = FeedForward(1, self.width, size.feedforward)
        self.share = EnsembleLinear(1, self.width, self.width, gain=0.1)
        self.together = FeedForward(1, self.width, size.feedforward)

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, batch] to [1, views, batch, width]."""
        inputs = self.inputs
        relations = inputs.geometry(columns)[inputs.observer, inputs.seen].transpose(1, 2)[None]
        views = self.alone(self.embed(torch.cat([inputs.features(columns), relations], -1), inputs.features.kinds))
        pooled = views.new_zeros(1, self.n_observers, *views.shape[2:]).index_add(1, inputs.observer, views.relu())
        return self.together(views + self.share(pooled).index_select(1, inputs.observer))


def readout_examples(columns: StepColumns, steps: Transitions) -> Examples:
    inputs = steps.inputs.copy()
    inputs[np.random.default_rng(0).random(len(inputs)) < WITHOUT_PAST, : columns.known_before] = 0
    return steps.next_frames._replace(inputs=inputs)


def build_readout(
    columns: StepColumns, structure: Structure, steps: Transitions, size: EncoderSize
) -> Predictor | None:
    """None if constraints give every observation and mask."""
    format, spec, entities = columns.format, columns.format.spec, columns.entities
    known = structure.fixed_by_state(spec.state_size)
    wanted = ~structure.derived.numpy() & ~known & steps.valid.any(0)
    places = {entity.name: index for index, entity in enumerate(entities)}

    def state_of(entity: int, role: Hashable) -> dict[Hashable, int]:
        return {(role, name): columns.after[c] for name, c in entities[entity].columns.items() if known[c]}

    tokens: list[Token] = []
    pairs, targets = [], []
    for index, agent in enumerate(spec.agents):
        views = observed_entities(spec, agent, format.observation_offsets[index])
        shown: list[dict[Hashable, int]] = [dict(view.columns.items()) for view in views]
        aimed = aimed_entities(spec, agent, views)
        for action, column in enumerate(range(*format.mask_offsets[index : index + 2])):
            earlier_aims = sum(aimed.get(other) == aimed.get(action) for other in range(action))
            shown[aimed.get(action, 0)][("mask", action in aimed, earlier_aims)] = column
        if not any(wanted[column] for view in shown for column in view.values()):
            continue
        unseen = set(range(len(entities))) - {places.get(view.name) for view in views if view.name is not None}
        for view, outputs in zip(views, shown, strict=True):
            seen = places.get(view.name, index)
            state = state_of(index, "own") | (state_of(seen, "seen") if seen != index else {})
            if view.name in (agent, None):
                for other in sorted(unseen):
                    state |= state_of(other, other)
            past: dict[Hashable, int] = {("last", name): column for name, column in outputs.items()}
            past |= columns.action_inputs(index) | {"alive": columns.alive[index]}
            kind = (entities[index].kind, view.kind, agent if spec.layout is None else None)
            targets += [
                Target(column, len(tokens), (kind, name), regressors=list(state.values()))
                for name, column in outputs.items()
                if wanted[column]
            ]
            tokens.append(Token(kind, state | past))
            pairs.append((index, seen))
    if not targets:
        return None
    sample = readout_examples(columns, steps).inputs[sampled(steps.logged)]
    alike = share_units(tokens, sample)
    reads = ViewInputs(
        features=Features.fit(tokens, sample, alike),
        geometry=Geometry.fit(placed(entities, columns.after, known), sample),
        observer=[observer for observer, _ in pairs],
        seen=[seen for _, seen in pairs],
    )
    described = Targets.fit(targets, steps.next_frames, structure.reach.numpy(), alike)
    return _predictor(reads, described, size)


def read_readout(tensors: Mapping[str, Tensor], prefix: str, size: EncoderSize) -> Predictor | None:
    if f"{prefix}.head.targets.column" not in tensors:
        return None
    reads = ViewInputs.read(tensors, f"{prefix}.encoder.inputs")
    return _predictor(reads, Targets.read(tensors, f"{prefix}.head.targets"), size)


def _predictor(reads: ViewInputs, targets: Targets, size: EncoderSize) -> Predictor:
    encoder = ViewEncoder(reads, size)
    return Predictor(encoder, targets, 1, encoder.width, across=False)
