"""The multi-agent decision Transformer (Meng et al., 2021): one causal Transformer that all agents share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import SequenceConfig
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import ActionDistribution, Actors, Head, Optimiser, ReturnToGo, Scaling
from marl_wm_agents.networks.distribution import bounded_log_std
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.causal import CausalTransformer
from marl_wm_envs.nn.layers import EnsembleLinear


@dataclass(frozen=True, kw_only=True)
class MADTConfig(SequenceConfig):
    """Settings of MADT."""

    recurrent: bool = True
    """Read the last sequence_length steps. Otherwise it reads one, as the authors' released settings do."""
    optimism: float = 0.9
    """The expectile of the logged returns that it asks of itself in play. At 0.5 it plays about as the logs do."""
    blocks: int = 2
    """Layers of the Transformer over time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(blocks=self.blocks)
        check_range(0.5, 0.9999, optimism=self.optimism)


class MADT(Agent[MADTConfig]):
    """Predicts an agent's action from its observations, its earlier actions and the return to go."""

    def build(self, scaling: Scaling) -> None:
        config, size, width = self.config, 2 * self.config.width, scaling.actions().box.shape[1]
        self.context = config.sequence_length if config.recurrent else 1
        self.encoder = Actors(scaling, replace(config, recurrent=False))
        self.earlier_action = EnsembleLinear(1, width, size, gain=0.5 * config.recurrent)
        self.transformer = CausalTransformer(size, config.blocks, 2, self.context)
        self.returns, self.told = ReturnToGo(size, config.optimism), EnsembleLinear(1, 1, size)
        self.head = Head(size, 2 * size, 2 * width)

    def prepare(self, data: Dataset, updates: int) -> None:
        parts = [self.encoder, self.earlier_action, self.transformer, self.returns, self.told, self.head]
        self.optimiser = Optimiser(nn.ModuleList(parts), self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        seen = self.encoder.encode(batch.unrolled.observations)
        tokens = self._tokens(seen.features, nn.functional.pad(batch.actions, (0, 0, 0, 0, 1, 0)))
        features = self.transformer(tokens.transpose(1, 2)).transpose(1, 2)
        returns, return_loss = self.returns.logged(features, batch, self.gamma)
        policy = self._policy(features[:, :-1], returns, seen.scores[:, :-1], batch.now.masks)
        actor_loss = -mean_where(batch.acting, policy.log_prob(batch.actions))
        self.optimiser.minimise(actor_loss + return_loss)
        return {"actor_loss": actor_loss, "return_loss": return_loss}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The memory [batch, agents, context, ...] has each step's token, its action, and a one if it has happened."""
        seen, width = self.encoder.encode(observations), self.codec.box.shape[1]
        sizes = [seen.features.shape[2], width, 1]
        if memory is None:
            memory = seen.features.new_zeros(*observations.shape[:2], self.context, sum(sizes))
        earlier, actions, happened = memory.split(sizes, 3)
        token, one = self._tokens(seen.features, actions[:, :, -1]), torch.ones_like(happened[:, :, 0])
        tokens = torch.cat([earlier[:, :, 1:], token[:, :, None]], 2)
        features = self.transformer(tokens, torch.cat([happened[:, :, 1:, 0], one], 2) > 0)[:, :, -1]
        chosen = self._policy(features, self.returns(features), seen.scores, masks).sample(self.greedy)
        step = torch.cat([token, self.codec.clipped(chosen), one], 2)
        return chosen, torch.cat([memory[:, :, 1:], step[:, :, None]], 2)

    def _tokens(self, features: Tensor, earlier_actions: Tensor) -> Tensor:
        """One for each step, [..., agents, size]."""
        return features + self.earlier_action(earlier_actions[None] * self.config.recurrent)[0]

    def _policy(self, features: Tensor, returns: Tensor, aimed: Tensor, masks: Tensor) -> ActionDistribution:
        """The return joins last, since the layers before must not know it when they predict it."""
        scores, widths = self.head(features + self.told(returns[None])[0]).chunk(2, -1)
        log_std = bounded_log_std(widths) if self.encoder.has_boxes else None
        return ActionDistribution.of(scores + aimed, masks, log_std, self.codec.box)
