"""The return on which a policy is conditioned. An agent that acts sees no rewards, so it predicts one."""

import torch
from torch import Tensor, nn

from marl_wm_agents.batch import Batch
from marl_wm_agents.losses import expectile_loss, generalised_advantages, mean_where
from marl_wm_agents.networks.layers import Head
from marl_wm_agents.networks.local_critics import own_or_teams


class ReturnToGo(nn.Module):
    """It counts from the return that an agent expects. The goal is the expectile `optimism` of what it then gets."""

    def __init__(self, features: int, optimism: float) -> None:
        super().__init__()
        self.value, self.goal, self.optimism = Head(features, features, 1), Head(features, features, 1), optimism

    def forward(self, features: Tensor) -> Tensor:
        """`features` [..., agents, size] to the goal [..., agents, 1]."""
        return self.goal(features)

    def logged(self, features: Tensor, batch: Batch, gamma: float) -> tuple[Tensor, Tensor]:
        """The returns [batch, time, agents, 1] and its loss, from the `features` of `batch.unrolled`.

        The expected return stands in for the rewards beyond a sequence.
        """
        values = self.value(features)[..., 0]
        with torch.no_grad():
            later = own_or_teams(values[:, 1:], batch.next.alive) * batch.continues[..., None]
            earlier = own_or_teams(values[:, :-1], batch.now.alive)
            surplus = generalised_advantages(batch.rewards[..., None], earlier, later, batch.last[..., None], gamma, 1)
        errors = (earlier + surplus - values[:, :-1]).square()
        shortfalls = expectile_loss(surplus - self(features[:, :-1])[..., 0], self.optimism)
        return surplus[..., None], mean_where(batch.acting, errors + shortfalls)
