"""MARIE's model (Zhang et al., 2024): each agent's Transformer over tokens, which also reads a summary of the team."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional

from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.nn.causal import Cache, CausalTransformer
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, normalised
from marl_wm_envs.world_model.dynamics.base import Dynamics, Prediction
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
from marl_wm_envs.world_model.dynamics.sequences import Sequences
from marl_wm_envs.world_model.frames import ModelState

DIGITS, LIMIT = 3, 8.0  # of a token, and in standard scores
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"tokens": 16, "levels": 8, "layers": 10, "width": 256, "heads": 4, "history": 15}
    | {"updates": 50_000, "batch_size": 30, "learning_rate": 3e-4},
}


@dataclass(frozen=True, kw_only=True)
class TokenDynamicsConfig(DynamicsConfig):
    """Settings of MARIE's model. The defaults are sized for a CPU."""

    updates: int = 3000
    """Gradient steps of the tokeniser, and then as many of the Transformer."""
    batch_size: int = 128
    """Sequences in each update."""
    history: int | None = 1
    """The steps that the Transformer reads."""
    tokens: int = 6
    """Tokens for one observation."""
    levels: int = 4
    """Values of each of a token's three digits. The codes are this number cubed."""
    width: int = 64
    """Features of a token."""
    layers: int = 2
    """Layers of the Transformer."""
    heads: int = 2
    """Attention heads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(tokens=self.tokens, width=self.width, layers=self.layers, heads=self.heads)
        check_counts(2, levels=self.levels)
        if self.width % self.heads:
            raise ConfigError(f"width must be a multiple of heads, but they are {self.width} and {self.heads}")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """`default`, or `paper` for 16 tokens from 512 codes and 10 layers of width 256, which wants a GPU."""
        if name not in PRESETS:
            raise ConfigError(f"unknown preset {name!r}: choose from {list(PRESETS)}")
        return replace(cls(**PRESETS[name]), **changes)


def _network(inputs: int, width: int, outputs: int) -> nn.Module:
    """From [1, ..., inputs] to [1, ..., outputs]."""
    blocks = [FeedForward(1, width, 2 * width) for _ in range(2)]
    return nn.Sequential(EnsembleLinear(1, inputs, width), *blocks, EnsembleLinear(1, width, outputs, gain=0.3))


def quantised(values: Tensor, levels: int) -> Tensor:
    """Finite scalar quantisation (Mentzer et al., 2024), to `levels` steps from -1 to 1. The gradient passes as is."""
    bounded = values.tanh()
    return bounded + (((bounded + 1) / 2 * (levels - 1)).round() * 2 / (levels - 1) - 1 - bounded).detach()


class Tokeniser(nn.Module):
    """Between each agent's columns of a frame, in standard scores, and its tokens. All tokens tell the state."""

    def __init__(self, columns: Tensor, frame_size: int, own_state: int, config: TokenDynamicsConfig) -> None:
        super().__init__()
        (agents, size), self.levels, digits = columns.shape, config.levels, DIGITS * config.tokens
        self.columns: Tensor = nn.Buffer(columns.clone(), persistent=False)
        places = torch.stack([columns.flatten() == column for column in range(own_state, frame_size)]).float().argmax(1)
        self.places: Tensor = nn.Buffer(places, persistent=False)
        self.encoder = _network(size + agents, config.width, digits)
        self.decoder = _network(digits + agents, config.width, size)
        self.state = _network(agents * digits, 2 * config.width, own_state) if own_state else None

    def forward(self, scores: Tensor) -> Tensor:
        """[..., frame_size] to digits [..., agents, tokens, DIGITS]."""
        own = functional.pad(scores, (0, 1))[..., self.columns]
        return quantised(self.encoder(self._named(own))[0], self.levels).unflatten(-1, (-1, DIGITS))

    def decode(self, digits: Tensor) -> Tensor:
        own = self.decoder(self._named(digits.flatten(-2)))[0].flatten(-2).index_select(-1, self.places)
        return own if self.state is None else torch.cat([self.state(digits.flatten(-3)[None])[0], own], -1)

    def _named(self, values: Tensor) -> Tensor:
        names = torch.eye(len(self.columns), device=values.device).expand(*values.shape[:-1], -1)
        return torch.cat([values, names], -1)[None]


class Predictor(nn.Module):
    """A step is an agent's tokens, its action and then a Perceiver's summary of the team."""

    def __init__(self, agents: int, action_width: int, history: int, config: TokenDynamicsConfig) -> None:
        super().__init__()
        width, self.levels, self.stride = config.width, config.levels, config.tokens + 2
        steps = torch.linspace(-1, 1, config.levels)
        self.codes: Tensor = nn.Buffer(torch.cartesian_prod(*[steps] * DIGITS), persistent=False)
        self.digits = nn.Parameter(torch.randn(config.tokens, DIGITS, width) / DIGITS**0.5)
        self.roles, self.names = (nn.Parameter(0.5 * torch.randn(count, width)) for count in (self.stride, agents))
        self.action = EnsembleLinear(1, action_width, width)
        self.whole = _network(DIGITS * config.tokens + action_width, width, width)
        self.perceiver = nn.MultiheadAttention(width, config.heads, batch_first=True)
        self.transformer = CausalTransformer(width, config.layers, config.heads, (history + 1) * self.stride)
        self.next_token = nn.Parameter(0.01 * torch.randn(config.tokens, width, len(self.codes)))
        self.outcome = _network(width, width, 2)

    def index_of(self, digits: Tensor) -> Tensor:
        """[..., DIGITS] to the place [...] among the codes."""
        powers = self.levels ** torch.arange(DIGITS - 1, -1, -1, device=digits.device)
        return (((digits + 1) / 2 * (self.levels - 1)).round().long() * powers).sum(-1)

    def embedded(self, digits: Tensor, places: slice) -> Tensor:
        """The tokens at those `places`, from [..., agents, count, DIGITS] to [..., agents, count, width]."""
        tokens = torch.einsum("...kd,kdw->...kw", digits, self.digits[places])
        return tokens + self.roles[:-2][places] + self.names[:, None]

    def steps(self, digits: Tensor, actions: Tensor) -> Tensor:
        """From [batch, time, agents, ...], each agent's sequence [batch, agents, time * stride, width]."""
        own = self.whole(torch.cat([digits.flatten(-2), actions], -1)[None])[0] + self.names
        action = self.action(actions[None])[0] + self.roles[-2] + self.names
        tokens = torch.cat([self.embedded(digits, slice(None)), action[..., None, :]], 3)
        team = normalised(torch.cat([tokens.flatten(2, 3), own], 2)).flatten(0, 1)
        read = self.perceiver(normalised(own).flatten(0, 1), team, team, need_weights=False)[0]
        summary = own + read.view_as(own) + self.roles[-1]
        return torch.cat([tokens, summary[..., None, :]], 3).transpose(1, 2).flatten(2, 3)


class TokenDynamics(Dynamics[TokenDynamicsConfig]):
    """Its memory is the digits and the actions of the steps before, each with a one if that step has happened."""

    config_type = TokenDynamicsConfig

    def build(self) -> None:
        columns = torch.cat([self.format.observation_columns, self.format.mask_columns], 1).cpu()
        self.tokeniser = Tokeniser(columns, self.frame_size, self.format.observation_offsets[0], self.config)
        self.predictor = Predictor(self.spec.n_agents, self.action_width, self.history, self.config)

    def stages(self) -> dict[str, tuple[nn.Module, Callable[[Sequences], Tensor]]]:
        return {"tokeniser": (self.tokeniser, self.reconstruction_loss), "dynamics": (self.predictor, self.loss)}

    def reconstruction_loss(self, batch: Sequences) -> Tensor:
        scores, known = self._scores(batch.frames), torch.cat([batch.valid[:, :1], batch.next_logged], 1)
        return (self.tokeniser.decode(self.tokeniser(scores)) - scores).abs().mean(2)[known].mean()

    def loss(self, batch: Sequences) -> Tensor:
        """The next tokens, which hold the masks too, and then the reward and the ending."""
        predictor, count, acting = self.predictor, self.config.tokens, batch.alive[:, :-1] & batch.valid[..., None]
        with torch.no_grad():
            digits = self.tokeniser(self._scores(batch.frames))
        steps = predictor.steps(digits[:, :-1], self.action_scale(batch.actions))
        hidden = predictor.transformer(torch.cat([steps, predictor.embedded(digits[:, -1], slice(None))], 2))
        # From each summary on, the outputs that predict the next tokens.
        hidden = hidden[:, :, count + 1 :].unfold(2, count, predictor.stride).permute(0, 2, 1, 4, 3)
        logits = torch.einsum("btakw,kwc->btakc", hidden, predictor.next_token)
        of_tokens = -Categorical(logits=logits, validate_args=False).log_prob(predictor.index_of(digits[:, 1:])).mean(3)
        rewards, goes_on = predictor.outcome(hidden[None, ..., 0, :])[0].unbind(3)
        of_rewards = functional.smooth_l1_loss(rewards, self.reward_scale(batch.rewards), reduction="none")
        of_endings = functional.binary_cross_entropy_with_logits(goes_on, batch.alive[:, 1:].float(), reduction="none")
        shown = (acting | batch.alive[:, 1:]) & batch.next_logged[..., None]
        asked = (acting | self.agents_join) & batch.valid[..., None]
        return (of_tokens * shown + of_rewards * acting + of_endings)[asked].mean()

    def initial(self, frame: Tensor) -> Tensor:
        size = DIGITS * self.config.tokens + self.action_width + 1
        return torch.zeros(len(frame), self.history - 1, self.spec.n_agents, size, device=frame.device)

    def observe(self, state: ModelState, actions: Tensor, frame: Tensor) -> Tensor:
        return self._with_step(state, actions)[:, 1:]

    def step(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        """With no `generator`, it takes what is likeliest."""
        predictor, count, past, cache = self.predictor, self.config.tokens, self._with_step(state, actions), Cache()
        digits, taken, happened = past.split([DIGITS * count, self.action_width, 1], 3)
        present = happened[..., 0].transpose(1, 2).repeat_interleave(predictor.stride, 2) > 0
        tokens, drawn, entropies, outputs = predictor.steps(digits.unflatten(3, (count, DIGITS)), taken), [], [], []
        for place in range(count):
            outputs.append(predictor.transformer(tokens, present, cache)[:, :, -1])
            law = Categorical(logits=outputs[-1] @ predictor.next_token[place], validate_args=False)
            drawn.append(predictor.codes[law.mode if generator is None else law.sample()][:, :, None])
            tokens = predictor.embedded(drawn[-1], slice(place, place + 1))
            present = functional.pad(present, (0, 1), value=True)
            entropies.append(law.entropy())
        rewards, logits = predictor.outcome(outputs[0][None])[0].unbind(2)
        # One number decides for all agents, since a team mostly ends together.
        lot = 0.5 if generator is None else torch.rand(len(logits), 1, device=logits.device)
        return Prediction(
            frame=self.frame_scale.inverse(self.tokeniser.decode(torch.cat(drawn, 2))),
            rewards=self.reward_scale.mean + self.reward_scale.std * rewards,
            alive=logits.sigmoid().where(state.alive | self.agents_join, 0) > lot,
            memory=past[:, 1:],
            disagreement=torch.stack(entropies).mean((0, 2)),
        )

    def _scores(self, frames: Tensor) -> Tensor:
        return self.frame_scale(frames).clamp(-LIMIT, LIMIT)

    def _with_step(self, state: ModelState, actions: Tensor) -> Tensor:
        """[batch, history, agents, size]"""
        own = torch.cat([self.tokeniser(self._scores(state.frame)).flatten(2), self.action_scale(actions)], 2)
        return torch.cat([state.memory, functional.pad(own, (0, 1), value=1)[:, None]], 1)
