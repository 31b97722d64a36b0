"""COMAD's baselines: each is OMIGA with one small strategy against forgetting."""

from collections.abc import Mapping, Sequence
from typing import Self

from torch import Tensor, nn

from marl_wm_agents.continual.anchors import anchor, fisher_information, named_weights
from marl_wm_agents.continual.course import Plan
from marl_wm_agents.continual.heads import Head
from marl_wm_agents.continual.lesson import Lesson
from marl_wm_agents.continual.omiga import OMIGA
from marl_wm_agents.continual.reading import Scales
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.wild import without_wild_steps


class FineTuning(OMIGA):
    """Goes on from the last task's weights, and does nothing to keep them."""

    algorithm = "FineTuning"


class FromScratch(OMIGA):
    """Starts afresh on each task. Forward transfer is measured against it."""

    algorithm = "FromScratch"
    _rehearses_in_models = False

    def _scales_for(self, logged: Dataset, data: Dataset) -> Scales:
        return self._fit_scales(logged, data, [])

    def _admit(self, dataset: Dataset) -> None:
        self._networks["all"] = self._new_networks(1).to(self.device)
        super()._admit(dataset)


class MultiTask(OMIGA):
    """Learns from all of a stream's datasets in turns, from the start. It is a yardstick, not a continual learner."""

    algorithm = "MultiTask"
    _rehearses_in_models = False
    _foreseen: Sequence[Dataset] = ()
    _others: list[tuple[Dataset, Scales]]  # the usable steps and the scales of the tasks whose turn it is not

    def foresee(self, datasets: Sequence[Dataset]) -> Self:
        """Give it the datasets that `learn` will get. They are not saved with it."""
        if not all(isinstance(dataset, Dataset) for dataset in datasets):
            raise ConfigError("foresee takes a list of Datasets")
        self._foreseen = list(datasets)
        return self

    def _scales_for(self, logged: Dataset, data: Dataset) -> Scales:
        """They follow the foreseen order, so that a task reads the same before its turn, in it and after it."""
        if not self._foreseen:
            raise ConfigError("MultiTask needs all datasets at once: call foresee(datasets) first, or use run_stream")
        scales, own, self._others = list[Scales](), None, []
        for other in self._foreseen:
            steps = data if other is logged else without_wild_steps(other)
            scales.append(self._fit_scales(other, steps, scales))
            if other is logged:
                own = scales[-1]
            else:
                self._others.append((steps, scales[-1]))
        return own or self._fit_scales(logged, data, scales)

    def _plan(self, dataset: Dataset, old_episodes: Mapping[int, Dataset]) -> Plan:
        lessons = [self._lesson(other, 0, scales) for other, scales in self._others]
        return Plan(self._lesson(dataset, 0, self._scales[-1]), lessons, len(lessons) / (len(lessons) + 1))


class Rehearsal(OMIGA):
    """Keeps some episodes of each task, in its file too, and goes on learning from them."""

    algorithm = "Rehearsal"

    def _plan(self, dataset: Dataset, old_episodes: Mapping[int, Dataset]) -> Plan:
        store, (*earlier, _) = self._all.kept, self.tasks
        kept = dataset.subsample(min(self.config.rehearsal_episodes, dataset.n_episodes), seed=self.seed).arrays()
        for name, array in kept.items():
            store.put(f"{len(earlier)}.{name}", array)
        logged = {
            task: Dataset(spec, metadata={}, **{name: store.tensors[f"{task}.{name}"].numpy() for name in kept})
            for task, spec in enumerate(earlier)
        }
        return super()._plan(dataset, logged | dict(old_episodes))


class EWC(OMIGA):
    """Elastic weight consolidation (Kirkpatrick et al., 2017): holds each weight as hard as it mattered so far."""

    algorithm = "EWC"

    def _held(self) -> list[nn.Module]:
        return [self._all.encoder, self._all.heads]

    def _consolidate(self, lesson: Lesson, trained: dict[str, Tensor]) -> None:
        anchor(self._all, fisher_information(lesson, named_weights(self._all, self._held())))


class OWL(EWC):
    """A new head for each task, over a feature extractor that EWC holds (Kessler et al., 2022)."""

    algorithm = "OWL"

    def _choose_head(self, dataset: Dataset) -> int:
        if self.heads:
            self._all.heads.append(Head(self.config, 1).to(self.device))
        return len(self.heads)

    def _held(self) -> list[nn.Module]:
        return [self._all.encoder]
