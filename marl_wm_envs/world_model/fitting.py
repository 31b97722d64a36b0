"""From logs to a fitted network."""

import numpy as np

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.wild import tame_steps
from marl_wm_envs.world_model.dynamics import build_dynamics
from marl_wm_envs.world_model.frames import FrameFormat
from marl_wm_envs.world_model.logged_range import LoggedRange
from marl_wm_envs.world_model.network import Network
from marl_wm_envs.world_model.outcome import build_outcome, outcome_examples
from marl_wm_envs.world_model.readout import build_readout, readout_examples
from marl_wm_envs.world_model.step_columns import StepColumns
from marl_wm_envs.world_model.structure import Structure
from marl_wm_envs.world_model.training import StageTrainer
from marl_wm_envs.world_model.transitions import Transitions

# Shares of the configured updates.
READOUT_SHARE = 0.4
OUTCOME_SHARE = 0.75
SIMPLE_OUTCOME_SHARE = 0.3


def usable_steps(data: Dataset, history: int) -> np.ndarray:
    """[steps]: false for one that has a wild cell in it, or in the `history` frames that a model sees of it."""
    usable, ages = tame_steps(data), np.arange(data.n_transitions) - data.first_steps[data.step_episodes]
    for _ in range(history - 1):
        usable = usable & (np.roll(usable, 1) | (ages == 0))
    return usable


def fit_network(data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: StageTrainer) -> Network:
    """From the steps `training` [rows] of the logs, calibrated on the steps `held_out` [rows]."""
    config, device = trainer.config, trainer.device
    columns, size = StepColumns(FrameFormat(data.spec), config.history), config.encoder_size
    size.check_trainable(config.batch_size, data.spec.n_agents, device)
    now = data.step_frames[training]
    agents_join = bool((data.alive[now + 1] > data.alive[now]).any())
    steps, held = (Transitions.of(data, columns, agents_join, rows) for rows in (training, held_out))
    structure, slack = Structure.fit(columns, steps)
    rounding = columns.rounding(slack)

    if dynamics := build_dynamics(columns, structure, steps, rounding, size):
        trainer.train("dynamics", dynamics, steps.next_frames, held.next_frames, untold=0.25)
    if readout := build_readout(columns, structure, steps, size):
        examples, checks = (readout_examples(columns, part) for part in (steps, held))
        trainer.train("observations", readout, examples, checks, READOUT_SHARE)
    outcome, facts = build_outcome(columns, steps, rounding, size)
    examples, checks = (outcome_examples(part, facts.blind) for part in (steps, held))
    share = OUTCOME_SHARE if facts.causes is None else SIMPLE_OUTCOME_SHARE
    trainer.train("rewards", outcome, examples, checks, share)
    logged = LoggedRange.fit(columns, [steps, held])
    network = Network(columns, structure, logged, dynamics, readout, outcome, facts, agents_join)
    return network.to(device).requires_grad_(False)
