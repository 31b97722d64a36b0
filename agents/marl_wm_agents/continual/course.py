"""What lives for one call to `learn`: the new task's lesson, and those that are rehearsed beside it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_agents.continual.anchors import Pull, named_weights
from marl_wm_agents.continual.imagining import Imagining
from marl_wm_agents.continual.lesson import Lesson
from marl_wm_agents.continual.steps import Sample
from marl_wm_envs._accelerate.cuda_graphs import Captured
from marl_wm_envs._accelerate.fusion.fused import FusedLoss
from marl_wm_envs.nn.layers import EnsembleLinear
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.state import Part
from marl_wm_envs.training.trainer import Journal, all_finite


class Plan(NamedTuple):
    lesson: Lesson
    rehearsed: Sequence[Lesson] = ()
    share: float = 0.0
    """Of the updates that the rehearsed lessons take, in turns."""
    first_stage: float = 0.0
    """Share of the updates with neither advice nor penalty."""


def layers_in_use(lessons: Sequence[Lesson]) -> list[nn.Module]:
    """A trial run, which also makes the layers of kinds that are new. Others must not even feel the weight decay."""
    networks = lessons[0].networks
    networks.zero_grad()
    for lesson in lessons:
        sample = lesson.steps.sample(1)
        lesson.losses(networks.critics, sample.batch.rewards.new_zeros(()), sample)[0].sum().backward()
    layers = [layer for _, layer in sorted(networks.named_modules()) if isinstance(layer, EnsembleLinear)]
    used: list[nn.Module] = [layer for layer in layers if layer.weight.grad is not None]
    networks.zero_grad()
    return used


class Course:
    """Calling it takes one update. After the last, it gives `finish` the weights that it has trained."""

    def __init__(
        self, plan: Plan, updates: int, imagining: Imagining | None, finish: Callable[[dict[str, Tensor]], None]
    ) -> None:
        self.plan, self.updates, self.imagining, self.finish = plan, updates, imagining, finish
        self.config, networks = plan.lesson.config, plan.lesson.networks
        self.lessons = [plan.lesson, *plan.rehearsed]
        layers = layers_in_use(self.lessons)
        self.weights = named_weights(networks, layers)
        self.optimiser = Optimiser(nn.ModuleList(layers), self.config.learning_rate, updates, self.config.weight_decay)
        self.pull = Pull(networks, self.weights, self.config.penalty)
        target = deepcopy(networks.critics).requires_grad_(False)
        self.lagging: list[Tensor] = list(target.parameters())
        self.leading: list[Tensor] = list(networks.critics.parameters())
        self.second_stage = self.lagging[0].new_zeros(())
        self.parts: dict[str, Part] = {"optimiser": self.optimiser, "target": target}
        self.parts |= imagining.parts if imagining else {}

        watched, self._captured = [*self.lagging, self.second_stage], []
        for lesson in self.lessons:
            losses = partial(lesson.losses, target, self.second_stage)
            differentiate = FusedLoss(losses, self.optimiser.parameters, updates, watched)
            self._captured.append(Captured(partial(self.update, differentiate), self.second_stage.device))

    def lesson_at(self, turn: int) -> int:
        share, count = self.plan.share, len(self.plan.rehearsed)
        return 1 + int(turn * share) % count if count and int((turn + 1) * share) > int(turn * share) else 0

    def __call__(self, turn: int, journal: Journal) -> dict[str, Tensor] | None:
        self.second_stage.fill_(turn >= self.plan.first_stage * self.updates)
        if self.imagining and turn % self.config.rollout_every == 0:
            if not all_finite(self.weights.values()):  # or the model would be blamed for their actions
                raise journal.diverged("a weight is NaN")
            self.imagining.refresh()
        index = self.lesson_at(turn)
        source = self.imagining if self.imagining and not index else self.lessons[index].steps
        measures = self._captured[index](source.sample(self.config.batch_size))
        if turn == self.updates - 1:
            self.finish(self.weights)
        return None if index else self.plan.lesson.scale.reported(measures)

    def update(self, differentiate: FusedLoss[dict[str, Tensor]], sample: Sample) -> dict[str, Tensor]:
        for weight in self.optimiser.parameters:  # another lesson's gradient may be there
            weight.grad = None
        measures = differentiate(sample)
        self.optimiser.step()
        self.pull(self.second_stage * self.optimiser.rate)
        with torch.no_grad():
            torch._foreach_lerp_(self.lagging, self.leading, self.config.target_rate)
        return {name: values.mean() for name, values in measures.items()}
