"""Plays without the task's index, by holding what happens against the steps that were kept of each task."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_wm_agents.continual.kept import OPENING
from marl_wm_agents.continual.recognition import Neighbours, Outcomes
from marl_wm_agents.replay import steps_with_outcome
from marl_wm_envs.core.arrays import pack_actions, pack_observations
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.policy import BatchPolicy, Policy, reset_policy
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.actions import ActionEncoder

# The most that each kind of evidence counts against a task, in nats. A head steers towards the states of its own task,
# so the next state favours whichever head is playing, and must weigh less than the reward.
REWARD, NEXT_STATE, START = 2.0, 0.25, 60.0
DOUBT = 20.0  # a task is never less likely than this, so that a change of task is noticed
LONGEST_WAIT = 16  # steps. Judging them together is much faster.
KNOWN_STEPS = 512
PATIENCE = 1.5  # of the longest logged wait for pay. A head that takes over may start far from its way.


def frame_rows(data: Dataset, with_state: bool) -> np.ndarray:
    """[frames, columns]"""
    seen = data.spec.join(data.observations)
    return np.hstack([data.states, seen]) if with_state else seen


def starts_of(kept: Dataset, with_state: bool) -> Neighbours:
    rows = frame_rows(kept, with_state)[kept.first_frames[kept.blocks == OPENING]]
    return Neighbours(rows, np.arange(len(rows)))


def start_strangeness(starts: Sequence[Neighbours], row: np.ndarray) -> np.ndarray:
    """[tasks]"""
    return np.array([known.strangeness(row[None])[0] for known in starts])


def _situations(spec: TaskSpec, rows: np.ndarray, actions: np.ndarray, acting: np.ndarray) -> np.ndarray:
    return np.hstack([rows, ActionEncoder(spec)(torch.tensor(actions), torch.tensor(acting)).flatten(1).numpy()])


def _examples(kept: Dataset, with_state: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each step's state and actions, and its reward and change of state."""
    steps = np.random.default_rng(0).permutation(np.flatnonzero(steps_with_outcome(kept)))[:KNOWN_STEPS]
    rows, now = frame_rows(kept, with_state).astype(float), kept.step_frames[steps]
    changes = (rows[now + 1] - rows[now]) * ~kept.team_ended[steps, None]
    situations = _situations(kept.spec, rows[now], kept.actions[steps], kept.alive[now])
    return situations, np.column_stack([kept.team_rewards[steps], changes])


class Wait(NamedTuple):
    """Of a task whose steps mostly earn the `usual` reward, and now and then more."""

    usual: float
    steps: float
    """After which its pay is overdue."""
    surprise: float
    """At that, or at a whole episode without pay, in nats."""


def wait_for_pay(kept: Dataset) -> Wait | None:
    rewards, usual = kept.team_rewards, float(np.median(kept.team_rewards))
    paid = [np.flatnonzero(piece > usual) for piece in np.split(rewards, kept.first_steps[1:])]
    if (rewards == usual).mean() < 0.5 or not (rewards > usual).any():
        return None
    longest = max(np.diff(steps, prepend=-1).max(initial=0) for steps in paid)
    unpaid = (sum(not len(steps) for steps in paid) + 1) / (len(paid) + 2)
    return Wait(usual, PATIENCE * longest, -np.log(unpaid))


class TaskFinder:
    """A policy that plays as for the task that it thinks likeliest. `COMAD.policy_without_index` makes one.

    It remembers across episodes. `evaluate` and `record` tell it the rewards, and a loop of your own must call
    `note_reward` after each step.
    """

    def __init__(self, tasks: Mapping[int, tuple[BatchPolicy, Dataset]], state: Callable[[], Any] | None) -> None:
        self._tasks, self._state = list(tasks), state
        self._policies, kept = zip(*tasks.values(), strict=True)
        self._starts = [starts_of(data, state is not None) for data in kept]
        self._waits = [wait_for_pay(data) for data in kept]
        self._outcomes = Outcomes([_examples(data, state is not None) for data in kept]) if len(kept) > 1 else None
        self.forget()

    @property
    def task(self) -> int:
        """The index of the task that it thinks it is in."""
        return self._tasks[self._likeliest()]

    def forget(self) -> None:
        """Start again, with all tasks equally likely."""
        self._belief, self._start = np.zeros((2, len(self._tasks)))
        self._pending: list[dict[str, Any]] = []
        self._begin(0)

    def _begin(self, seed: int | None) -> None:
        self._rng, self._age, self._playing = np.random.default_rng(seed), 0, -1
        self._waited = 0  # unpaid steps of the playing head
        for policy in self._policies:
            policy.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        self._judge()
        if 0 < self._waited == self._age and (wait := self._waits[self._playing]):
            self._belief[self._playing] -= wait.surprise
        self._begin(seed)

    def note_reward(self, reward: float) -> None:
        """The team's reward for the last step."""
        if self._pending:
            self._pending[-1]["reward"] = reward

    def __call__(self, observations: dict[str, Any], infos: dict[str, Any] | None = None) -> dict[str, Any]:
        if self._outcomes is None:
            return self._policies[0](observations, infos)
        spec = self._policies[0].spec
        packed, masks = pack_observations(spec, observations, infos or {})
        state = np.zeros(0) if self._state is None else flatten(spec.state_space, self._state(), spec.dtype)
        if not np.isfinite(row := np.concatenate([state, spec.join(packed)], dtype=float)).all():
            raise DataError("the state or an observation holds NaN or an infinite value")
        if not self._age:
            self._start = (START / 2 * (start_strangeness(self._starts, row) - 1)).clip(0, START)
        else:
            self._pending[-1]["change"] = row - self._pending[-1]["row"]
            if len(self._pending) >= min(self._age // 8, LONGEST_WAIT):
                self._judge()
        if (likeliest := self._likeliest()) != self._playing and self._age:  # its history is of an earlier turn
            self._policies[likeliest].reset(int(self._rng.integers(2**32)))
            self._waited = 0
        actions = self._policies[likeliest](observations, infos)
        acting = np.array([agent in observations for agent in spec.agents])
        taken = pack_actions(spec, actions, acting, masks, "the task finder")
        self._pending.append({"row": row, "actions": taken, "acting": acting, "reward": np.nan, "change": np.nan * row})
        self._age, self._playing = self._age + 1, likeliest
        return actions

    def _likeliest(self) -> int:
        return int((self._belief - self._start).argmax())

    def _judge(self) -> None:
        if self._outcomes is None or not self._pending:
            return
        rows, actions, acting, rewards, changes = (
            np.array([step[name] for step in self._pending])
            for name in ("row", "actions", "acting", "reward", "change")
        )
        situations = _situations(self._policies[0].spec, rows, actions, acting)
        fits = self._outcomes.log_likelihoods(situations, np.column_stack([rewards, changes]))
        channels = (fits[..., 0], REWARD), (fits[..., 1:].mean(-1), NEXT_STATE)
        by_step = np.sum([np.maximum(fit - fit.max(0), -most) for fit, most in channels], 0).T
        wait = self._waits[self._playing]
        for evidence, reward in zip(by_step, rewards, strict=True):
            # Models of good play misjudge a head that is lost. So while it waits for pay, only the wait counts.
            if wait and math.isclose(reward, wait.usual, rel_tol=1e-5):
                evidence, self._waited = np.zeros_like(evidence), self._waited + 1
                if self._waited >= wait.steps:
                    evidence[self._playing], self._waited = -wait.surprise, 0
            else:
                self._waited = 0
            self._belief = np.maximum(self._belief + evidence - (self._belief + evidence).max(), -DOUBT)
        self._pending = []


class FirstStatePolicy:
    """At each episode's first step, `identify` names the task from the state. It then plays as for that task."""

    def __init__(
        self, identify: Callable[..., int], policy_for: Callable[[int], Policy], state: Callable[[], Any] | None
    ) -> None:
        self.identify, self.policy_for, self.state = identify, policy_for, state
        self.reset(0)

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._chosen: Policy | None = None

    def __call__(self, observations: dict[str, Any], infos: dict[str, Any]) -> dict[str, Any]:
        if self._chosen is None:
            self._chosen = self.policy_for(self.identify(self.state and self.state(), observations))
            reset_policy(self._chosen, self._seed)
        return self._chosen(observations, infos)
