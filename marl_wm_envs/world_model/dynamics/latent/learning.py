"""Fits the network of a Transition. Its targets are hidden, so smoothing and learning take turns, as in EM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.block import NEGLIGIBLE, Block
from marl_wm_envs.world_model.dynamics.latent.kalman import residuals, smooth, with_noise
from marl_wm_envs.world_model.dynamics.latent.network import Sides
from marl_wm_envs.world_model.dynamics.latent.regression import ridge
from marl_wm_envs.world_model.dynamics.latent.runs import Series
from marl_wm_envs.world_model.dynamics.latent.transition import Transition

CHUNK = 2048


def surprises(
    blocks: Sequence[Block], series: Series, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The smoothed states [moments, state], and then the targets of `Transition.loss` for each step."""
    states, scores, unsure, sizes = [], [], [], []
    for block, own in zip(blocks, _by_block(blocks, offsets), strict=True):
        part, whiten = series.part(block.sensors, block.inputs), block.whiten.double()
        found = smooth(block.model, part, own)
        misses = residuals(block.model, part, found.states)
        states.append(found.states.float())
        scores.append((misses @ whiten).float())
        variances = (whiten.T @ found.unexplained(block.model) * whiten.T).sum(1) / len(misses)
        unsure.append((variances * ~block.exact).clamp(min=0).float())
        sizes.append(misses.norm(dim=1) if block.exact else misses.new_full((len(misses),), torch.inf))
    surprised = torch.stack(sizes).amax(0)[:, None] > NEGLIGIBLE
    return torch.cat(states, 1), surprised, torch.cat(scores, 1), torch.cat(unsure).expand(len(surprised), -1)


def learn(
    name: str, transition: Transition, series: Series, held: Series, config: WorldModelConfig, trainer: Trainer
) -> None:
    blocks, network, count = transition.parts, transition.network, transition.surprises
    is_direct = all(block.is_direct for block in blocks) and not series.runs.has_gaps
    if not count:
        return
    sides = [_examples(transition, part) for part in (series, held)]
    _refit(transition, sides)
    if transition.gated and not len(network.earlier):
        network.fitted[-1, -1] = sides[0][1].float().mean().logit(1e-6)
        network.fit_logits(torch.tensor([2 * count]), transition.loss, *sides)

    def examples_of() -> Sides:
        if not is_direct:
            sides.clear()
            _fit_noise(transition, series)
            sides.extend(_examples(transition, part) for part in (series, held))
            _refit(transition, sides)
        return sides

    network.learn(name, transition.loss, examples_of, config, 1.0, trainer)
    if not is_direct:
        _fit_noise(transition, series)


@torch.no_grad()
def _refit(transition: Transition, sides: Sides) -> None:
    """Add to the network's linear fit what a ridge regression on the distances can make of its errors."""
    network, count, pairs = transition.network, transition.surprises, []
    for inputs, surprised, scores, _ in sides if len(network.fitted) > 1 else ():
        inputs, scores = inputs[surprised[:, 0]], scores[surprised[:, 0]]
        means = torch.cat([network(chunk)[..., :count].mean(0) for chunk in inputs.split(CHUNK)])
        inputs[:, network.settled] = 0
        pairs += [inputs[:, network.first_direct :], scores - means]
    if pairs:
        network.fitted[:, :count] += ridge(*pairs)


def _examples(transition: Transition, series: Series) -> list[Tensor]:
    """The inputs know only the past. Smoothed ones would let the network read a step's result from its start."""
    runs, (states, offsets) = series.runs, transition.states(series)
    known = series.seen[runs.after].any(1)
    causes = torch.cat([states.float(), series.inputs], 1)[runs.before]
    parts = [transition.features(causes), *surprises(transition.parts, series, offsets)[1:]]
    return parts if known.all() or not known.any() else [part[known] for part in parts]


def _fit_noise(transition: Transition, series: Series) -> None:
    """What the network now predicts is no longer noise."""
    blocks = transition.parts
    for block, offsets in zip(blocks, _by_block(blocks, transition.states(series)[1]), strict=True):
        part = series.part(block.sensors, block.inputs)
        block.model = with_noise(block.model, part, smooth(block.model, part, offsets), offsets)
    transition.refresh()


def _by_block(blocks: Sequence[Block], offsets: Tensor | None) -> Sequence[Tensor | None]:
    return [None] * len(blocks) if offsets is None else offsets.split([block.model.size for block in blocks], 1)
