"""Gathers what the model, its refits and the logs themselves say of each policy."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from marl_wm_envs.core.policy import NoisyPolicy, Policy
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.data.wild import tame_steps
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.clone import Clone
from marl_wm_envs.world_model.comparison.fitted_q import FittedQ, Frames, Opinion
from marl_wm_envs.world_model.comparison.refits import FEWEST_BLOCKS, Refit
from marl_wm_envs.world_model.comparison.reruns import LoggedActions, Reruns, allowed_steps, chains
from marl_wm_envs.world_model.dynamics.latent.hints import logged_hints
from marl_wm_envs.world_model.model import WorldModel, without_fading
from marl_wm_envs.world_model.rollout import actions_along
from marl_wm_envs.world_model.trust.logs_check import tame_returns
from marl_wm_envs.world_model.trust.policy_check import share_far

MOST_STEPS, MOST_CELLS, CLONE_UPDATES, CHUNK = 25_000, 20_000_000, 3000, 4096
CARELESS = 0.3  # of the actions are random
UNUSUAL = 0.003  # of the logged actions are less likely than one that has no support


class Evidence(NamedTuple):
    """On one policy."""

    returns: np.ndarray  # [the model and then each refit, episodes]
    opinion: Opinion | None
    distance: float  # from the logged actions: the share that differ, or for a Box standard deviations
    unsupported: float  # the share of its actions that the logs hardly ever show in such a situation
    far: float  # the share of its imagined steps that are far from any logged state
    departure: float  # from the usual action, in the logged actions' own deviations from that
    faded: float = 0.0  # what the model withholds of its return, for being earned beyond the logs
    rival: float | None = None  # its gain in a model of another kind, if that forecasts as well


class Study:
    """It plays at most MOST_STEPS of the logs again, in at least `episodes` episodes for each model."""

    def __init__(
        self,
        model: WorldModel,
        logs: Dataset,
        refits: list[Refit],
        rival: WorldModel | None,
        episodes: int,
        trainer: Trainer,
    ) -> None:
        seed, numbers = trainer.seed, chains(logs)
        order = np.random.default_rng(seed).permutation(numbers[-1] + 1)[numbers].argsort(kind="stable")
        most = min(MOST_STEPS, MOST_CELLS // int(max(logs.lengths.max(), model.dynamics.frame_size)))
        kept = np.sort(order[: max((logs.lengths[order].cumsum() <= most).sum(), FEWEST_BLOCKS)])
        self.data = data = logs.select(kept)
        self.seed, self.usable = seed, tame_steps(data)
        self.logged = tame_returns(data, self.usable | (False if data.filled is None else data.filled))
        repeats = -(-episodes // data.n_episodes)
        self.reruns = [Reruns(each, data, repeats, seed) for each in (model, *(refit.model for refit in refits))]
        self.unfaded = Reruns(without_fading(model), data, repeats, seed)
        self.clone = Clone(data, min(CLONE_UPDATES, model.config.updates), trainer, self.usable[:, None])
        self.acting = self.clone.acting & torch.from_numpy(self.usable)[:, None]
        likelihoods = self.clone.log_likelihood(self.clone.taken, self.clone.law)[self.acting]
        self.least_likely = np.quantile(likelihoods, UNUSUAL)
        self.references, self.others = (
            data.states[data.step_frames[side[data.step_episodes]]] for side in split_episodes(data, 0.1, seed)
        )
        found = logged_hints(data, model.config.updates, trainer) if model.dynamics.uses_hints else None
        hints = torch.zeros(data.n_transitions, 0) if found is None else found.columns
        self.fitted_q = FittedQ(data, self.usable, allowed_steps(data, model.spec.horizon), self.clone, hints, trainer)
        self.rival = None if rival is None else Reruns(rival, data, repeats, seed)
        self.imagined, self.paid = self._one_step_ahead([refit.unseen[kept] for refit in refits[:2]])

    def stand_ins(self) -> tuple[Evidence, np.ndarray, np.ndarray]:
        """For the logged controller, which we lack: a clone, and returns under its own actions and a noisy clone."""
        others = LoggedActions(self.data, self.clone), NoisyPolicy(self.clone, CARELESS)
        return self.evidence(self.clone), self._returns(others[0])[0], self._returns(others[1])[0]

    def evidence(self, policy: Policy) -> Evidence:
        data, clone, (returns, visited) = self.data, self.clone, self._returns(policy)
        actions = actions_along(policy, data, data.observations, data.masks, data.alive, self.seed)
        its_actions = actions_along(policy, data, *self.imagined[1:], self.seed)
        now = data.step_frames
        codes, acting = clone.codes(actions[now], data.alive[now]), self.acting
        unsupported = clone.log_likelihood(codes, clone.law)[acting] < self.least_likely
        scales = torch.where(clone.encoder.discrete[:, 0], 2, clone.box.sum(1))
        distance = ((codes - clone.taken).square().sum(2) / scales).sqrt()[acting].mean()
        spread = (clone.taken - clone.means)[self.usable].square().mean(0).sum(1).clamp(min=1e-6)
        departure = ((codes - clone.means).square().sum(2) / spread * acting).sum(1).sqrt()[self.usable].mean()
        return Evidence(
            returns,
            self.fitted_q.opinion(actions, self.imagined, its_actions, self.paid),
            float(distance),
            float(unsupported.float().mean()),
            share_far(visited, self.references, self.others, self.seed),
            float(departure),
            self.unfaded.mean_return(policy) - float(returns[0].mean()),
            None if self.rival is None else self.rival.mean_return(policy) - self._logged_in_rival,
        )

    @cached_property
    def _logged_in_rival(self) -> float:
        """No stand-in can beat the logged controller, so what one gains on it is the rival's bias."""
        assert self.rival is not None
        stand_ins = self.clone, LoggedActions(self.data, self.clone)
        return max(float(self.logged.mean()), *map(self.rival.mean_return, stand_ins))

    def _returns(self, policy: Policy) -> tuple[np.ndarray, np.ndarray]:
        """[models, episodes], and the states [rows, features] that the policy visits in the first model."""
        first = self.reruns[0].play(policy)
        visited = np.concatenate([rollout.states[:, :-1][rollout.taken] for rollout in first])
        others = [reruns.returns(reruns.play(policy)) for reruns in self.reruns[1:]]
        return np.stack([self.reruns[0].returns(first), *others]), visited

    def _one_step_ahead(self, unseen: list[np.ndarray]) -> tuple[Frames, np.ndarray]:
        """What follows each logged step, and the team's reward [steps], by a refit that has not seen its episode."""
        data, paid = self.data, self.data.team_rewards
        frames = Frames(*(part.copy() for part in (data.states, data.observations, data.masks, data.alive)))
        for reruns, episodes in zip(self.reruns[1:], unseen, strict=False):
            steps, format = np.flatnonzero(episodes[data.step_episodes] & self.usable), reruns.dynamics.format
            for rows in np.array_split(steps, len(steps) // CHUNK + 1) if len(steps) else ():
                state = reruns.imagination.logged(data, rows)
                step = reruns.after(state, torch.from_numpy(data.actions[rows]).to(state.frame.device), rows, rows >= 0)
                found = [read(step.state.frame) for read in (format.states, format.observations, format.masks)]
                for array, part in zip(frames, (*found, step.state.alive), strict=True):
                    array[data.step_frames[rows] + 1] = part.cpu().numpy()
                paid[rows] = (step.rewards.sum(1) / state.alive.sum(1)).cpu().numpy()
        return frames, paid
