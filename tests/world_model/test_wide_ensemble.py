"""The cheap paths for wide logs give what the plain ones give."""

from functools import cache

import numpy as np
import pytest
import torch

from marl_wm_envs import Dataset, WorldModel, WorldModelConfig
from marl_wm_envs.nn.encoder import EntityEncoder
from marl_wm_envs.world_model.dynamics.ensemble.blocks import Blocks
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions
from marl_wm_envs.world_model.dynamics.ensemble.training import ExampleBatch

pytestmark = pytest.mark.usefixtures("unfused")

AGENTS, FEATURES, STEPS = 13, 20, 500


@cache
def logs():
    """An agent's action pushes all of its features up or down, and so does a gust that nobody foresees."""
    rng = np.random.default_rng(0)
    before, actions = rng.normal(size=(STEPS, AGENTS, FEATURES)), rng.integers(2, size=(STEPS, AGENTS))
    gusts = 0.5 * rng.normal(size=(STEPS, AGENTS, 1))
    after = before + 2 * actions[..., None] - 1 + gusts + 0.1 * rng.normal(size=before.shape)
    after[..., 1] = 0.5 * before[..., 1] + (np.arange(STEPS) % 5 == 0)[:, None] * rng.normal(size=(STEPS, AGENTS))
    return Dataset.from_arrays(
        observations=before.astype(np.float32),
        next_observations=after.astype(np.float32),
        actions=actions,
        rewards=np.zeros(STEPS),
        episode_ids=np.arange(STEPS),
    )


@cache
def fitted():
    sizes = {"members": 2, "width": 16, "feedforward": 16, "pair_width": 8}
    config = WorldModelConfig(updates=150, batch_size=16, learning_rate=0.02, **sizes)
    return WorldModel.fit(logs(), config, dynamics="ensemble", device="cpu")


def examples():
    dynamics = fitted().dynamics
    steps = Transitions.of(logs(), dynamics, dynamics.columns, np.arange(8))
    return dynamics.transition, ExampleBatch.of(steps.next_frames, dynamics.transition)


def test_blocks_stay_within_tokens_and_turns_reach_every_column():
    blocks = Blocks([0] * 4 + [1] * 188)
    assert blocks.sizes[:3].tolist() == [2, 2, 3] and blocks.first_of_token[:4].tolist() == [0, 0, 2, 2]
    assert blocks.picked(torch.tensor([2]))[:4].tolist() == [0, 2, 6, 9]
    assert torch.cat([blocks.picked(turn) for turn in torch.arange(3)]).unique().tolist() == list(range(192))


def test_a_turn_gives_its_columns_what_the_whole_head_gives_them():
    predictor, batch = examples()
    batch = batch._replace(given=torch.rand(batch.given.shape) < 0.7)
    some = batch.predicted(predictor, torch.randint(100, predictor.head.blocks.sizes.shape))
    whole = batch.predicted(predictor, None).distribution
    assert len(some.columns) < AGENTS * FEATURES / 3 and (some.weights.sum(0) == AGENTS * FEATURES).all()
    torch.testing.assert_close(some.distribution.logits, whole.logits[:, some.columns], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(some.distribution.mixture, whole.mixture[:, some.columns], atol=1e-4, rtol=1e-4)


def test_a_wide_head_samples_from_the_distribution_that_it_learned():
    predictor, batch = examples()
    head, (tokens, support) = predictor.head, predictor(batch.inputs.T)
    values = head.sample(tokens, support, batch.given.T, None)
    torch.testing.assert_close(head(tokens, support, values, batch.given.T).sample(None), values, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(head.marginal_means(tokens, support), head(tokens, support).expectations())


@pytest.mark.parametrize("training", [False, True])
def test_a_crowds_sum_over_pairs_is_the_plain_one(training, monkeypatch):
    encoder = fitted().dynamics.transition.encoder
    monkeypatch.setattr(encoder, "training", training)
    parts = torch.randn(2, 2, AGENTS, 4, 8, requires_grad=True)
    sums = [kind.sum_over_pairs(encoder, *parts, None) for kind in (type(encoder), EntityEncoder)]
    torch.testing.assert_close(*sums)
    torch.testing.assert_close(*(torch.autograd.grad(total.sin().sum(), parts) for total in sums), atol=1e-4, rtol=1e-4)


def test_every_agent_of_a_crowd_gets_a_constraint_that_the_first_have():
    targets = fitted().dynamics.transition.targets
    assert targets.constraint.weight[1::FEATURES, 0].tolist() == [0.5] * AGENTS


def test_a_wide_model_learns_the_push_and_samples_the_gust_for_all_features_together(tmp_path):
    fitted().save(tmp_path / "model.safetensors")
    played = WorldModel.load(tmp_path / "model.safetensors", "cpu").rollout(None, None, 1, 64)
    moves = (played.observations[:, 1] - played.observations[:, 0])[..., 2:]
    pushes = 2 * played.actions[:, 0].reshape(64, AGENTS, 1) - 1
    assert (moves * pushes).mean() == pytest.approx(1, abs=0.2)
    gusts = (moves - pushes).reshape(-1, FEATURES - 2)
    assert np.corrcoef(gusts[:, -1], gusts[:, -2])[0, 1] > 0.5
