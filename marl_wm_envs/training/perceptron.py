"""A plain network for regression on the CPU, for the checks that must not depend on the model that they check."""

from typing import Any

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.trainer import Trainer

WIDTH, BATCH_SIZE, MOST_EPOCHS, LEARNING_RATE, WEIGHT_DECAY = 96, 256, 20, 5e-3, 0.3


def fitted_perceptron(inputs: Tensor, targets: Tensor, most_updates: int, trainer: Trainer) -> nn.Sequential:
    """Two hidden layers, from `inputs` [rows, features] to `targets` [rows, outputs], both in standard scores."""
    hidden = [nn.Linear(inputs.shape[1], WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU()]
    layers = nn.Sequential(*hidden, nn.Linear(WIDTH, targets.shape[1]))
    updates = min(most_updates, MOST_EPOCHS * len(inputs) // BATCH_SIZE + 1)
    optimiser = Optimiser(layers, LEARNING_RATE, updates, WEIGHT_DECAY)

    def step(index: int) -> dict[str, Any]:
        rows = torch.randint(len(inputs), (BATCH_SIZE,))
        optimiser.minimise(loss := (layers(inputs[rows]) - targets[rows]).square().mean())
        return {"loss": loss}

    trainer.train(Loop(name="perceptron", steps=updates, step=step, networks=layers, state={"optimiser": optimiser}))
    return layers.requires_grad_(False)
