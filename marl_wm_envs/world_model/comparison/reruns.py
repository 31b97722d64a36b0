"""Plays the logged episodes again in a model, under another policy: same starts, lengths and exogenous features."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.policy import BatchPolicy, Memory, Policy
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.frames import ModelState
from marl_wm_envs.world_model.imagination import Step, StepRules
from marl_wm_envs.world_model.model import WorldModel, imagination_of
from marl_wm_envs.world_model.rollout import Rollout, play

LONGEST_CHAIN = 250  # steps


def allowed_steps(data: Dataset, horizon: int) -> np.ndarray:
    """[episodes]: as long as each was logged, unless it ended the task, which another policy may do later."""
    return np.where(
        data.team_ended[data.first_steps + data.lengths - 1], np.maximum(horizon, data.lengths), data.lengths
    )


def chains(data: Dataset) -> np.ndarray:
    """[episodes]: those with one number go on from each other, as the days of a plant that never stops do.

    They are played in one go, or a policy could empty a store each night and find it full again each morning.
    """
    finals = data.first_frames[1:] - 1
    goes_on = data.has_final[:-1] & (data.states[finals] == data.states[finals + 1]).all(1) & data.alive[finals].any(1)
    goes_on &= goes_on.mean() > 0.5 if len(goes_on) else False  # in a small task, a few meet by chance
    numbers, steps = np.zeros(data.n_episodes, int), data.lengths[0]
    for episode, length in enumerate(data.lengths[1:], 1):
        joins = goes_on[episode - 1] and steps + length <= LONGEST_CHAIN
        numbers[episode], steps = numbers[episode - 1] + (not joins), length + steps * joins
    return numbers


class Reruns:
    """Each chain of episodes in `data` is played `repeats` times. All policies get the same random numbers."""

    def __init__(self, model: WorldModel, data: Dataset, repeats: int, seed: int) -> None:
        self.data, self.seed, self.imagination = data, seed, imagination_of(model, StepRules(), seed)
        self.dynamics, self.repeats, numbers = model.dynamics, repeats, chains(data)
        self.episodes, self.allowed = (
            np.tile(np.arange(data.n_episodes), repeats),
            allowed_steps(data, model.spec.horizon),
        )
        self.places = (np.arange(data.n_episodes) - np.searchsorted(numbers, numbers))[self.episodes]
        self.starts, later = self.imagination.logged(data, data.first_steps[self.episodes]), data.step_frames + 1
        self.columns = self.dynamics.exogenous_columns
        format, acting = self.dynamics.format, torch.from_numpy(data.alive[later] & data.logged_frames[later, None])
        self.readings = torch.from_numpy(format.logged(data, later)[:, self.columns]).to(model.device)
        self.has_readings = (format.shown(acting := acting.to(model.device)) & acting.any(1, True))[:, self.columns]
        self.hidden = self.dynamics.exogenous_states(data)

    def play(self, policy: Policy) -> list[Rollout]:
        """The first episode of each chain, then the second, and so on. The plant goes on, and the policy is reset."""
        self.imagination.seed(self.seed)
        starts, played = ModelState(*map(torch.clone, self.starts)), []
        for place in range(self.places.max() + 1):
            own = np.flatnonzero(self.places == place)
            first, lengths = self.data.first_steps[self.episodes[own]], self.data.lengths[self.episodes[own]]
            memory = np.stack([first, first + lengths], 1) if isinstance(policy, LoggedActions) else None
            begun, advance = starts.take(torch.from_numpy(own)), partial(self._step, own, starts)
            played.append(
                play(self.imagination, begun, policy, int(self.allowed.max()), self.seed + place, memory, advance)
            )
        return played

    def returns(self, played: list[Rollout]) -> np.ndarray:
        """[episodes]: the mean over the repeats."""
        episodes = self.episodes[self.places.argsort(kind="stable")]
        return np.bincount(episodes, np.concatenate([rollout.returns for rollout in played])) / self.repeats

    def mean_return(self, policy: Policy) -> float:
        return float(self.returns(self.play(policy)).mean())

    def after(self, state: ModelState, actions: Tensor, rows: np.ndarray, is_logged: np.ndarray) -> Step:
        """A step in which the exogenous features move as in the steps `rows` [batch], where that `is_logged`."""
        given = torch.from_numpy(is_logged).to(actions.device)
        if self.hidden is not None:
            state = self.dynamics.told_exogenous(state, self.hidden[rows], given)
        step = self.imagination.step(state, actions, timed=False)
        frame, shown = step.state.frame, self.dynamics.format.shown(step.state.alive)[:, self.columns]
        given = given[:, None] & self.has_readings[rows] & shown
        frame[:, self.columns] = torch.where(given, self.readings[rows].to(frame), frame[:, self.columns])
        return step

    def _step(
        self, own: np.ndarray, starts: ModelState, state: ModelState, actions: Tensor, samples: np.ndarray, age: int
    ) -> Step:
        """`own` are the episodes that are played, among the `starts`. One that is cut leaves its state to the next."""
        episodes, nexts = self.episodes[own[samples]], (own[samples] + 1) % len(self.places)
        first, lengths = self.data.first_steps[episodes], self.data.lengths[episodes]
        step = self.after(state, actions, first + np.minimum(age, lengths - 1), age < lengths)
        cut = step.cut | torch.from_numpy(age + 1 >= self.allowed[episodes]).to(actions.device)
        handed = (cut & step.state.alive.any(1)).cpu() & torch.from_numpy(self.places[nexts] > 0)
        for start, end in zip(starts, step.state._replace(steps=0 * step.state.steps), strict=True):
            start[torch.from_numpy(nexts)[handed]] = end[handed].to(start)
        return step._replace(cut=cut)


class LoggedActions(BatchPolicy):
    """Repeats an episode's logged actions whatever it sees. The `clone` acts where they run out or are illegal.

    Its memory [batch, 2] is the next logged step, and the one after the last.
    """

    def __init__(self, data: Dataset, clone: BatchPolicy) -> None:
        super().__init__(data.spec)
        self.data, self.clone = data, clone

    def reset(self, seed: int | None = None) -> None:
        self.clone.reset(seed)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.clone.act_batch(observations, masks)

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        assert memory is not None
        data, spec, rows = self.data, self.spec, np.minimum(memory[:, 0], memory[:, 1] - 1)
        logged = data.actions[rows].reshape(len(rows), spec.n_agents, -1)
        chosen = np.arange(masks.shape[2]) == logged[..., :1] - spec.action_bounds[0, :, :1]
        fits = ((chosen & masks).any(2) | ~spec.full_masks.any(1)) & data.alive[data.step_frames[rows]]
        fits &= (memory[:, 0] < memory[:, 1])[:, None]
        others = self.act_batch(observations, masks).reshape(logged.shape)
        actions = np.where(fits[..., None], logged.clip(*spec.action_bounds), others)
        return actions.reshape(-1, *spec.action_shape), memory + np.array([1, 0])
