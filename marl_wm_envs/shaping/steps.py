"""A potential that knows the way: how many steps good play still needs to succeed."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from marl_wm_envs.core.errors import DataError, check_counts, check_range
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.shaping.cooperative import has_places, layout_reads_observations
from marl_wm_envs.shaping.places import Targets
from marl_wm_envs.shaping.potential import CLIP, Experience, Potential, learning_rate, scale_arrays, scores
from marl_wm_envs.shaping.selection import select, selected

KIND = "marl-wm-envs potential"
UPDATES, BATCH, WIDTH = 4000, 240, 32
EXPECTILE = 0.9  # high, so that the values follow the best logged steps and not the usual ones
WINS_IN_BATCH = 16  # poor logs may hold only a handful, and all values hang from them
TARGET_EVERY = 10  # updates
WORST = 5.0  # the network's output for a state that never succeeds
COLUMN_DECAY = 100.0  # beside distances, raw columns would let it learn a few wins by heart
FEW_PAID = 30  # steps. Among fewer, some column stands out by chance, so a Layout's distances are trusted instead
SHORTEST_HORIZON = 10
OUTRANKED = 0.9  # the share of the other episodes whose returns a usual success must reach
BEST_SHARE = 0.02  # of the steps, which are the goals where no ending is a success
LEAST_SHORT = 0.2  # the share of steps that must fall short of those. Else the task is to avoid a loss
ROWS_AT_ONCE = 1024


def paid_endings(experience: Experience) -> np.ndarray:
    """[frames]: the endings that paid more than usual steps would have, and not far less than the best one did."""
    if not experience.ended.any():
        return experience.ended
    usual, last = np.median(experience.rewards[~experience.final]), np.roll(experience.rewards, 1)
    best = last[experience.ended].max()
    return experience.ended & (last > usual * _horizon(experience)) & (last - usual >= max(best - usual, 0) / 4)


def successes(experience: Experience) -> np.ndarray:
    """[frames]: the paid endings, if their episodes are among the best. A runner may also fall while it is paid."""
    paid, returns = paid_endings(experience), np.diff(experience.rewards.cumsum()[experience.final], prepend=0)
    own, others = returns[paid[experience.final]], returns[~paid[experience.final]]
    return paid & bool(not len(own) or not len(others) or own.mean() >= np.quantile(others, OUTRANKED))


def well_paid(experience: Experience) -> np.ndarray:
    """[frames]: where a step starts that is among the best paid, well above the usual, and not a failed ending."""
    rewards = experience.rewards[~experience.final]
    least = max(np.quantile(rewards, 1 - BEST_SHARE), rewards.mean() + (rewards.max() - rewards.mean()) / 4)
    paid = (experience.rewards >= least) & ~experience.final & ~np.roll(experience.ended, -1)
    return paid & bool((rewards < least).mean() >= LEAST_SHORT)


def arrivals(experience: Experience) -> np.ndarray:
    """[frames]: where a step starts that reaches the goal. That is success or, if there is none, good pay."""
    endings = np.roll(paid_endings(experience), -1)
    return endings if successes(experience).any() else endings | well_paid(experience)


def _horizon(experience: Experience, goals: int = 0) -> float:
    """The mean length of an episode or, if that is less, the steps for each of the `goals`."""
    return max(SHORTEST_HORIZON, float((~experience.final).sum() / max(experience.final.sum(), goals)))


class StepsPotential(Potential):
    """Minus the steps that are left to the goal, if the best of the logged moves are made on the way.

    The goal is a successful ending or, in logs that have none, one of the best-paid steps. It is fitted by value
    iteration, so it joins up parts of episodes, and poor logs with a few successes will do. It needs no Layout.

    >>> from marl_wm_envs import make, record, scripted_policy
    >>> data = record(make("lbf/bottom"), scripted_policy("lbf/bottom"), episodes=5)
    >>> StepsPotential.fit(data, updates=10).values(data.states[:3]).shape
    (3,)
    """

    def __init__(self, spec: TaskSpec, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(spec, arrays)
        self._targets = Targets(spec) if has_places(spec) else None
        self.reads_observations = layout_reads_observations(spec)

    @classmethod
    def fit(
        cls, data: Dataset, gamma: float = 0.99, *, updates: int = UPDATES, seed: int = 0, progress: bool = False
    ) -> Self:
        """`gamma` should be the learner's, and sets only `weight`. Fitting needs torch, and the result only NumPy."""
        check_range(0, 1, gamma=gamma)
        check_counts(updates=updates)
        experience = Experience.to_fit(data, isinstance(data, Dataset) and layout_reads_observations(data.spec))
        return cls._fit_experience(data.spec, experience, gamma, updates, seed, progress)

    @property
    def weight(self) -> float:
        """The factor with which it spans as much as the discounted returns of its logs."""
        return float(self.arrays["weight"][0])

    def save(self, path: PathLike) -> None:
        """Write one safetensors file."""
        import torch

        from marl_wm_envs.training import checkpoint

        tensors = {name: torch.tensor(array) for name, array in self.arrays.items()}
        checkpoint.write(path, KIND, {"spec": self.spec.to_dict()}, tensors)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The potential that `save` wrote."""
        from marl_wm_envs.training import checkpoint

        with checkpoint.reading(path, KIND) as (header, tensors):
            return cls(TaskSpec.from_dict(header["spec"]), {name: tensor.numpy() for name, tensor in tensors.items()})

    @classmethod
    def _fit_experience(
        cls, spec: TaskSpec, experience: Experience, gamma: float, updates: int, seed: int, progress: bool
    ) -> Self:
        if not (won := arrivals(experience)).any():
            raise DataError("no step pays more than usual, so there is no goal to count steps to: see LearnedPotential")
        potential, horizon = cls(spec, scale_arrays(experience.vectors)), _horizon(experience, won.sum())
        features, suffice = select(experience, paid := won | well_paid(experience))
        if potential._targets is not None:
            suffice |= bool(paid.sum() < FEW_PAID)
            features |= potential._targets.measure(experience) | {
                name: features[name][:0] for name in ("ends", "lengths")
            }
        potential.arrays |= features
        potential.arrays |= potential._iterate(
            experience, won, horizon, COLUMN_DECAY * suffice, updates, seed, progress
        )
        potential.arrays["units"] = np.array([horizon / WORST, 0.0])
        potential.arrays["units"][1] = potential.values(experience.vectors[experience.neutral_frames()]).mean()
        span = float(np.ptp(potential.values(experience.sample())))
        potential.arrays["weight"] = np.array([experience.reward_scale(gamma) / max(span, 1.0)])
        return potential

    def _iterate(
        self,
        experience: Experience,
        won: np.ndarray,
        horizon: float,
        decay: float,
        updates: int,
        seed: int,
        progress: bool,
    ) -> dict[str, np.ndarray]:
        """The network's weights. Steps are discounted, so a dead end has a finite value."""
        import torch

        from marl_wm_envs.nn.optimiser import Adam, rate_on
        from marl_wm_envs.training.loop import Loop
        from marl_wm_envs.training.trainer import Trainer

        columns, chosen = (part.shape[1] for part in self._inputs(experience.vectors[:1])[:2])
        sizes = {
            "columns": (columns, WIDTH),
            "selected": (chosen, WIDTH),
            "joint": (2 * WIDTH, WIDTH),
            "out": (WIDTH, 1),
        }
        if self._targets is not None:
            sizes |= {"pair": (3, WIDTH), "target": (2 * WIDTH, WIDTH), "joint": (4 * WIDTH + 1, WIDTH)}
        steps, winning = np.flatnonzero(~experience.final), np.flatnonzero(won)
        rng, cpu = np.random.default_rng(seed), torch.device("cpu")
        with Trainer(seed=seed, device=cpu, progress=progress) as trainer:
            layers = torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in sizes.items()})
            weights, lagging = dict(layers.named_parameters()), dict[str, np.ndarray]()
            optimiser = Adam(layers.parameters(), rate_on(cpu))

            def snapshot() -> dict[str, np.ndarray]:
                return {name: weight.detach().numpy().copy() for name, weight in weights.items()}

            def step(index: int) -> None:
                if index % TARGET_EVERY == 0:
                    lagging.update(snapshot())
                rows = np.concatenate([rng.choice(steps, BATCH), rng.choice(winning, WINS_IN_BATCH)])
                later = _network(np, lagging, *self._inputs(experience.vectors[rows + 1])).clip(-WORST, 0)
                later = np.where(won[rows], 0, np.where(experience.ended[rows + 1], -WORST, later))
                targets = torch.from_numpy(later - (WORST + later) / horizon).float()
                inputs = map(torch.from_numpy, self._inputs(experience.vectors[rows]))
                errors = targets - _network(torch, weights, *inputs)
                layers.zero_grad()
                (torch.where(errors > 0, EXPECTILE, 1 - EXPECTILE) * errors.square()).mean().backward()
                optimiser.rate.fill_(rate := learning_rate(index / updates))
                optimiser.step()
                weights["columns.weight"].data.mul_(1 - rate * decay)

            trainer.train(Loop(name="potential", steps=updates, step=step, networks=layers))
        return snapshot()

    def _inputs(self, vectors: np.ndarray) -> list[np.ndarray]:
        """Scores and selected features [rows, _], and a Layout's distances and presence [rows, agents, targets, _]."""
        inputs = [scores(self.arrays, vectors).clip(-CLIP, CLIP)]
        left, apart = selected(self.arrays, vectors)
        inputs += [np.column_stack([left.clip(max=CLIP), _nearness(apart).reshape(len(left), -1), np.ones(len(left))])]
        if self._targets is not None:
            apart = self._targets.distances(vectors, self.arrays["zero_is_absent"])[0] / self.arrays["distance"]
            inputs += [_nearness(apart), np.isfinite(apart)[..., None]]
        return [part.astype(np.float32) for part in inputs]

    def _values(self, vectors: np.ndarray) -> np.ndarray:
        parts = [self._inputs(vectors[i : i + ROWS_AT_ONCE]) for i in range(0, len(vectors), ROWS_AT_ONCE)]
        outputs = np.concatenate([_network(np, self.arrays, *part) for part in parts])
        return self.arrays["units"][0] * outputs.astype(float).clip(-WORST, 0) - self.arrays["units"][1]


def _nearness(apart: np.ndarray) -> np.ndarray:
    """Distances [...] in units of their mean, at three scales [..., 3]."""
    far = apart.clip(max=CLIP)
    return np.stack([far, np.exp(-far), np.exp(-4 * far)], -1)


def _network(
    xp: Any, weights: Mapping[str, Any], columns: Any, chosen: Any, pairs: Any = None, present: Any = None
) -> Any:
    """[rows], computed by `xp`, which is NumPy or torch. All agents share weights, and so do all targets."""

    def linear(name: str, inputs: Any) -> Any:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def layer(name: str, inputs: Any) -> Any:
        return linear(name, inputs).clip(min=0)

    parts = [layer("columns", columns), layer("selected", chosen)]
    if pairs is not None:
        pairs, there = layer("pair", pairs) * present, xp.amax(present, 1)
        targets = layer("target", xp.concatenate([pairs.mean(1), xp.amax(pairs, 1)], 2)) * there
        parts += [targets.sum(1), xp.amax(targets, 1), there.sum(1)]
    return linear("out", layer("joint", xp.concatenate(parts, 1)))[:, 0]
