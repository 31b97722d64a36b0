"""An ensemble of small networks that corrects a linear fit, and is kept only as far as held-out steps confirm it."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.best import BestWeights, is_checked
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.state import Attributes
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.regression import MOST_FEATURES, most_related

ROUNDS, FEWEST_UPDATES, FEWEST_EPOCHS, LEAST_GAIN = 5, 100, 2, 0.01  # the gain is in nats for each step
BATCHES_PER_UPDATE = 2  # a row costs far less here than in a Transformer
MOST_HELD_OUT = 4096
LOGISTIC_RIDGES, LOGISTIC_STEPS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6), 20
POOLED = 4  # ramps
LOG_STDS = (-7.0, 3.0)

Sides = Sequence[Sequence[Tensor]]
"""The examples to learn from, and the held-out ones."""
Loss = Callable[..., Tensor]
"""From the outputs [members, batch, outputs] and the other parts of some examples, to each one's loss [batch]."""


class Correction(nn.Module):
    """A linear fit, plus what each member adds. The inputs end with `ramps` of distances.

    The linear fit reads the last `direct` inputs. The members would overfit single ramps, so they read sums of several.
    """

    fitted: Tensor
    bounds: Tensor

    def __init__(self, members: int, plain: int, ramps: int, direct: int, width: int, outputs: int) -> None:
        super().__init__()
        self.plain, self.first_direct = plain, plain + ramps - direct
        self.muted = self.settled = slice(0)  # inputs that the members are fitted without, and the linear fit
        self.register_buffer("fitted", torch.zeros(direct + 1, outputs))
        self.register_buffer("bounds", torch.zeros(2, plain + ramps // POOLED))  # only the fit reaches beyond the logs
        self.earlier = self.bounds[:0].clone()  # the bounds of earlier logs, while it is adapted to newer ones
        self.hidden = nn.ModuleList(EnsembleLinear(members, size, width) for size in (self.bounds.shape[1], width))
        self.last = EnsembleLinear(members, width, outputs, gain=0.0)

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, inputs] to [members, batch, outputs]."""
        hidden = self._coarse(inputs).clamp(*self.bounds).expand(len(self.last.weight), -1, -1)
        for layer in cast(Sequence[EnsembleLinear], self.hidden):
            hidden = nn.functional.silu(torch.baddbmm(layer.bias, hidden, layer.weight))
        linear = torch.addmm(self.fitted[-1], inputs[:, self.first_direct :], self.fitted[:-1])
        return torch.baddbmm(self.last.bias, hidden, self.last.weight) + linear

    def _coarse(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] == self.plain:
            return inputs
        first, *rest = inputs[:, self.plain :].unflatten(1, (-1, POOLED)).unbind(2)
        return torch.cat([inputs[:, : self.plain], sum(rest, first)], 1)

    def fit_logits(self, columns: Tensor, loss: Loss, examples: Sequence[Tensor], held_out: Sequence[Tensor]) -> None:
        """Logistic regression for the outputs `columns`, with an ever weaker ridge while the held-out loss falls."""
        seen, held = (part[0][:, self.first_direct :] for part in (examples, held_out))
        kept, start = most_related(seen, examples[1].float(), MOST_FEATURES), self.fitted.clone()
        mean = seen[:, kept].mean(0)
        variances, axes = torch.linalg.eigh((seen[:, kept] - mean).T @ (seen[:, kept] - mean) / len(seen))
        designs = [nn.functional.pad((part[:, kept] - mean) @ axes, (0, 1), value=1) for part in (seen, held)]
        offsets = [torch.addmm(start[-1], part, start[:-1]) for part in (seen, held)]

        def mean_loss(weights: Tensor, side: int) -> Tensor:
            outputs = offsets[side].index_add(1, columns, designs[side] @ weights)
            return loss(outputs[None], *(examples, held_out)[side][1:]).mean()

        best = torch.zeros(len(kept) + 1, len(columns))
        for ridge in LOGISTIC_RIDGES:
            scales = nn.functional.pad((0.05 * variances.clamp(min=0) + ridge).rsqrt(), (0, 1), value=3)[:, None]
            weights = _minimised(lambda w, r=ridge: mean_loss(w, 0) + r / 2 * w[:-1].square().sum(), best, scales)
            if not mean_loss(weights, 1) < mean_loss(best, 1):
                break
            best = weights
        self.fitted[kept[:, None], columns] += axes @ best[:-1]
        self.fitted[-1, columns] += best[-1] - mean @ axes @ best[:-1]

    def learn(
        self,
        name: str,
        loss: Loss,
        examples_of: Callable[[], Sides],
        config: WorldModelConfig,
        share: float,
        trainer: Trainer,
    ) -> None:
        """Take up to `share` of the configured updates, in rounds that double for as long as the held-out loss falls.

        `examples_of` is called before each round. The first part of its examples is the inputs.
        """
        size, done = BATCHES_PER_UPDATE * config.batch_size, 0
        for number in range(ROUNDS):
            if not (updates := round(share * config.updates * 2**number / (2**ROUNDS - 1))):
                continue
            examples, held_out = examples_of()
            gain = self._round(f"{name}-{number + 1}", loss, examples, held_out, config, updates, trainer)
            done += updates
            if gain < LEAST_GAIN and done > max(FEWEST_UPDATES, FEWEST_EPOCHS * len(examples[0]) / size):
                return

    def _round(
        self,
        name: str,
        loss: Loss,
        examples: Sequence[Tensor],
        held_out: Sequence[Tensor],
        config: WorldModelConfig,
        updates: int,
        trainer: Trainer,
    ) -> float:
        """Ends on the CPU with the best weights, and gives what they gained on the held-out steps."""
        rows, size = len(examples[0]), BATCHES_PER_UPDATE * config.batch_size
        picks = torch.randperm(len(held_out[0]))[:MOST_HELD_OUT]
        data, held = [part.to(trainer.device) for part in examples], [p[picks].to(trainer.device) for p in held_out]
        self.bounds.copy_(torch.stack(torch.cat([self._coarse(examples[0]), self.earlier]).aminmax(dim=0)))
        self.bounds[:, self.muted] = 0
        self.to(trainer.device)
        optimiser = Optimiser(self, config.learning_rate, updates, config.weight_decay)
        best = BestWeights(self)

        def update() -> dict[str, Tensor]:
            drawn = torch.randint(rows, (size,), device=trainer.device)
            optimiser.minimise(value := loss(self(data[0][drawn]), *(part[drawn] for part in data[1:])).mean())
            return {"loss": value.detach()}

        @torch.no_grad()
        def check() -> float:
            best.offer(found := float(loss(self(held[0]).mean(0, keepdim=True), *held[1:]).mean()))
            return found

        captured = trainer.capture(update)

        def step(index: int) -> dict[str, Any]:
            return captured() | ({"held_out_loss": check()} if is_checked(index, updates) else {})

        before = check()
        state: dict[str, Any] = {"optimiser": optimiser, "best": Attributes(best, "kept", "lowest", "latest")}
        trainer.train(Loop(name=name, steps=updates, step=step, networks=self, state=state))
        self.load_state_dict(best.kept.state_dict())
        self.cpu()
        return before - (best.lowest or 0.0)


def _minimised(function: Callable[..., Tensor], start: Tensor, scales: Tensor) -> Tensor:
    """By L-BFGS, in steps that are stretched by `scales`."""
    change = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=LOGISTIC_STEPS, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        (value := function(start + scales * change)).backward()
        return value.detach()

    optimiser.step(evaluate)
    return start + scales * change.detach()


def gaussian_loss(mean: Tensor, log_std: Tensor, values: Tensor, unsure: Tensor | float = 0.0) -> Tensor:
    """Of `values` that are themselves uncertain by the variance `unsure`. All broadcast to one shape.

    The mean is fitted by an error that counts in proportion to 1 / std, not to its square, so that hard steps such as
    contacts are not given up as noise (Seitzer et al.). The tails are linear, so that one surprise cannot decide.
    That is its gradient. Its value is Student's, whose tails keep one odd held-out episode from stopping the fit.
    """
    log_std = log_std.clamp(*LOG_STDS)
    squares = ((values - mean).square() + unsure) * (-2 * log_std).exp()
    loss = torch.where(squares > 25, 5 * squares.clamp(min=25).sqrt() - 12.5, squares / 2) + log_std
    value = 3 * (squares / 5).log1p() + log_std
    return value.detach() + (loss - loss.detach()) * log_std.detach().exp().clamp(min=0.05)
