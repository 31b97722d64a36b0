"""Behaviour cloning."""

from collections.abc import Callable
from typing import Self

from torch import Tensor

from marl_wm_agents.networks.actor import Actors
from marl_wm_agents.agent import Agent
from marl_wm_agents.config import BCConfig
from marl_wm_agents.replay import Frames, Replay
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs._accelerate.cuda_graphs import Captured
from marl_wm_envs._accelerate.fusion.fused import FusedLoss
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.trainer import Journal
from marl_wm_envs.training.run import Run


class BC(Agent[BCConfig]):
    """Fits each agent's logged actions by maximum likelihood, so that it plays as the logs do, noise included.

    >>> from marl_wm_envs import evaluate, make, record, scripted_policy
    >>> data = record(make("cn/2"), scripted_policy("cn/2"), episodes=4, seed=0)
    >>> agent = BC(seed=0).learn(data, updates=5)
    >>> evaluate(make("cn/2"), agent, episodes=2).returns.shape
    (2,)
    """

    algorithm = "BC"
    config_type = BCConfig

    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Take `updates` gradient steps, by default the config's. A later call goes on from the present weights.

        `run` is a folder for metrics and checkpoints, from which the same call resumes. `after_update` is called with
        the number of this call's updates so far.
        """
        self._check_dataset(dataset)

        def start(data: Dataset, count: int) -> Cloning:
            return Cloning(self.config, self._actors, data, count)

        return self._train(dataset, updates, progress, run, start, after_update)


class Cloning:
    def __init__(self, config: BCConfig, actors: Actors, data: Dataset, updates: int) -> None:
        self.actors, self.batch_size, self.logs = actors, config.batch_size, Replay.of(data, actors.codes)
        self.optimiser = Optimiser(actors, config.learning_rate, updates, config.weight_decay)
        self._differentiate = FusedLoss(self._losses, actors.parameters(), updates)
        self.parts = {"optimiser": self.optimiser}
        self._captured = Captured(self.update, actors.codes.box.device)

    def __call__(self, turn: int, journal: Journal) -> dict[str, Tensor]:
        return self._captured()

    def update(self) -> dict[str, Tensor]:
        now, actions, _, _ = self.logs.sample(self.batch_size)
        losses = self._differentiate(now, actions, now.alive / now.alive.sum())
        self.optimiser.step()
        return {"actor_loss": losses.sum()}

    def _losses(self, now: Frames, actions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """[batch], twice, given `weights` [batch, agents]."""
        choices = self.actors(now.observations, now.masks)
        likelihood = self.actors.log_likelihood(choices, actions.transpose(0, 1)[:, :, None])[..., 0]
        return (losses := -(likelihood.T * weights).sum(1)), losses
