"""Conservative Q-learning with a central critic and decentralised actors (SOLAR, section 3.4)."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.checks import check_model, check_outcomes
from marl_wm_agents.config import CQLConfig
from marl_wm_agents.cql_training import RolloutModel, Training
from marl_wm_agents.networks.critic import Critic
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.run import Run
from marl_wm_envs.world_model.model import identity_of

TWINS = 2


class CQL(Agent[CQLConfig]):
    """Learns to play better than the logs, from the logs alone or mixed with a world model's rollouts.

    >>> from marl_wm_envs import make, record, scripted_policy
    >>> data = record(make("cn/2"), scripted_policy("cn/2", noise=0.5), episodes=4, seed=0)
    >>> CQL(seed=0).learn(data, updates=5)
    CQL(cn/2: 5 updates)
    """

    algorithm = "CQL"
    config_type = CQLConfig

    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        model: RolloutModel | None = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Take `updates` gradient steps, by default the config's. A later call goes on from the present weights.

        With a `model`, part of each batch comes from short rollouts of the actors that start at logged steps.
        `run` is a folder for metrics and checkpoints, from which the same call resumes. `after_update` is called with
        the number of this call's updates so far.
        """
        self._check_sources(dataset, model)

        def start(data: Dataset, count: int) -> Training:
            return Training(self.config, self._actors, self._critic, data, model, count)

        identity = None if run is None else identity_of(model)
        return self._train(dataset, updates, progress, run, start, after_update, model=identity)

    @property
    def _critic(self) -> Critic:
        critic = self._networks["critic"]
        assert isinstance(critic, Critic)
        return critic

    def _check_sources(self, dataset: Dataset, model: RolloutModel | None) -> None:
        self._check_dataset(dataset)
        check_model(dataset.spec, model, "branch")
        check_outcomes(dataset)

    def _fit_networks(self, data: Dataset, limits: np.ndarray) -> dict[str, nn.Module]:
        critic = Critic.fit(data, self.config.encoder_size(TWINS), self.config.discount(data.spec.horizon))
        return {**super()._fit_networks(data, limits), "critic": critic}

    def _read_networks(self, spec: TaskSpec, tensors: Mapping[str, Tensor]) -> dict[str, nn.Module]:
        critic = Critic.read(spec, tensors, "critic", self.config.encoder_size(TWINS))
        return {**super()._read_networks(spec, tensors), "critic": critic}
