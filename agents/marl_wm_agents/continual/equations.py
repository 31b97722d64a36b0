"""The equations of OMIGA (Wang et al., 2023) and COMAD (Xiao et al., 2026) as pure functions."""

import torch
from torch import Tensor

LARGEST_EXPONENT = 10.0
HARSHEST_ADVICE = -4.0  # or a head that is sure of a wrong action would silence the logs that could correct it


def mixed(weights: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """OMIGA's Q_tot or V_tot, from `weights` and `values` [batch, agents] and `bias` [batch]."""
    return (weights * values).sum(-1) + bias


def value_loss(weights: Tensor, q: Tensor, v: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """OMIGA's loss of V times beta, and the clipped advantage c, element by element.

    Past the clip the exponential goes on as its tangent. Clipping it flat, as OMIGA does, would push V down there.
    """
    advantage = weights * (q - v) / beta
    clipped = advantage.detach().clamp(max=LARGEST_EXPONENT)
    return beta * clipped.exp() * (1 + advantage - clipped) + weights * v, clipped


def skill_losses(posterior: Tensor, prior: Tensor, likelihoods: Tensor) -> tuple[Tensor, Tensor]:
    """COMAD eq. 5 before its weight, and eq. 6, summed over the skills. All three are logarithms, [..., skills]."""
    shares = posterior.exp()
    return -(shares * likelihoods).sum(-1), (shares * (posterior - prior)).sum(-1)


def advice(energies: Tensor, likelihoods: Tensor) -> Tensor:
    """The second term of COMAD's augmented advantage, [batch, agents].

    `energies` [heads, batch] are log densities, and `likelihoods` [heads, batch, agents] those of the logged actions.
    """
    return (energies.softmax(0)[..., None] * likelihoods.clamp(min=HARSHEST_ADVICE)).sum(0)


def contrastive_loss(logged: Tensor, noisy: Tensor) -> Tensor:
    """COMAD eq. 10, from the energies of logged and of noisy states, element by element."""
    return softplus(-logged) + softplus(noisy)


def softplus(x: Tensor) -> Tensor:
    return torch.stack([x, torch.zeros_like(x)]).logsumexp(0)


def pulled_share(rate: Tensor, stiffness: Tensor) -> Tensor:
    """How far towards its anchor the penalty stiffness * (weight - anchor)^2 takes a weight, in one implicit step.

    Apart from the loss, as AdamW's decay is, it holds equally hard whatever the loss's scale.
    """
    return 1 - 1 / (1 + 2 * rate * stiffness)
