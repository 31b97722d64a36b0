"""Critics that read one agent's observations and its own action."""

import torch
from torch import Tensor, nn

from marl_wm_agents.config import NetworkConfig
from marl_wm_agents.networks.actor import Actors, Encoding
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.nn.layers import EnsembleLinear


class LocalCritics(nn.Module):
    """Q_i(o_i, a_i) of several `members` that share an encoder. It has a GRU if `config.recurrent`."""

    def __init__(self, scaling: Scaling, config: NetworkConfig, members: int = 2) -> None:
        super().__init__()
        self.encoder, width = Actors(scaling, config), 2 * config.width
        self.own = EnsembleLinear(members, width, width)
        self.action = EnsembleLinear(members, scaling.actions().box.shape[1], width)
        self.hidden, self.last = EnsembleLinear(members, width, width), EnsembleLinear(members, width, 1, gain=0.1)

    def encode(self, observations: Tensor, memory: Tensor | None = None) -> Encoding:
        """As `Actors.encode`. After that, any number of actions is cheap to value."""
        return self.encoder.encode(observations, memory)

    def forward(self, seen: Encoding, actions: Tensor) -> Tensor:
        """Encoded `actions` [..., agents, width] to [members, ..., agents]."""
        return self.each(seen, actions[..., None, :])[..., 0]

    def each(self, seen: Encoding, actions: Tensor) -> Tensor:
        """`actions` [..., agents, options, width] to [members, ..., agents, options]."""
        hidden = self.own(seen.features[None])[..., None, :] + self.action(actions[None])
        aimed = ((seen.scores * ~self.encoder.box)[..., None, :] * actions).sum(-1)
        return self.last(self.hidden(hidden.relu()).relu())[..., 0] + aimed


def own_or_teams(values: Tensor, alive: Tensor) -> Tensor:
    """Both are [..., agents]. One that has left gets the mean of the others, since the team's rewards go on."""
    return torch.where(alive, values, (values * alive).sum(-1, keepdim=True) / alive.sum(-1, True).clamp(min=1))
