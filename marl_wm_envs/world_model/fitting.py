"""From logs to a fitted network."""

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics import build_dynamics
from marl_wm_envs.world_model.frames import FrameFormat
from marl_wm_envs.world_model.network import Network
from marl_wm_envs.world_model.outcome import build_outcome, outcome_examples
from marl_wm_envs.world_model.readout import build_readout, readout_examples
from marl_wm_envs.world_model.step_columns import StepColumns
from marl_wm_envs.world_model.structure import Structure
from marl_wm_envs.world_model.training import Trainer
from marl_wm_envs.world_model.transitions import Transitions

# Shares of the configured updates.
READOUT_SHARE = 0.4
OUTCOME_SHARE = 0.75
SIMPLE_OUTCOME_SHARE = 0.3


def fit_network(data: Dataset, held_out: Dataset, trainer: Trainer) -> Network:
    config, device = trainer.config, trainer.device
    columns, size = StepColumns(FrameFormat(data.spec), config.history), config.encoder_size
    agents_join = bool((data.alive[data.step_frames + 1] > data.alive[data.step_frames]).any())
    steps, held = (Transitions.of(part, columns, agents_join) for part in (data, held_out))
    structure = Structure.fit(columns, steps)

    if dynamics := build_dynamics(columns, structure, steps, size):
        trainer.train("dynamics", dynamics, steps.next_frames, held.next_frames, untold=0.25)
    if readout := build_readout(columns, structure, steps, size):
        examples, checks = (readout_examples(columns, part) for part in (steps, held))
        trainer.train("observations", readout, examples, checks, READOUT_SHARE)
    outcome, facts = build_outcome(columns, steps, size)
    examples, checks = (outcome_examples(part, facts.blind) for part in (steps, held))
    share = OUTCOME_SHARE if facts.causes is None else SIMPLE_OUTCOME_SHARE
    trainer.train("rewards", outcome, examples, checks, share)
    return Network(columns, structure, dynamics, readout, outcome, facts, agents_join).to(device).requires_grad_(False)
