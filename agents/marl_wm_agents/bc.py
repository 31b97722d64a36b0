"""Behaviour cloning."""

from typing import Self

from torch import Tensor

from marl_wm_agents.agent import Agent, Update
from marl_wm_agents.config import BCConfig
from marl_wm_agents.replay import Replay
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.optimiser import Optimiser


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

    def learn(self, dataset: Dataset, updates: int | None = None, *, progress: bool = False) -> Self:
        """Take `updates` gradient steps, by default the config's. A later call goes on from the present weights."""
        self._check_dataset(dataset)
        return self._train(dataset, updates, progress, lambda count: self._start(dataset, count))

    def _start(self, dataset: Dataset, updates: int) -> Update:
        actors, config = self._actors, self.config
        logs = Replay.of(dataset, actors.codes)
        optimiser = Optimiser(actors, config.learning_rate, updates, config.weight_decay)

        def update() -> dict[str, Tensor]:
            now, actions, _, _ = logs.sample(config.batch_size)
            choices = actors(now.observations, now.masks)
            likelihood = actors.log_likelihood(choices, actions.transpose(0, 1)[:, :, None])[..., 0]
            loss = -(likelihood * now.alive.T).sum() / now.alive.sum()
            optimiser.minimise(loss)
            return {"actor_loss": loss.detach()}

        return update
