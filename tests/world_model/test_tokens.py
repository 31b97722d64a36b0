"""MARIE's model."""

from math import log

import numpy as np
import pytest
import torch

from conformance import check_pettingzoo
from marl_wm_envs import WorldModel, WorldModelEnv, record, report
from marl_wm_envs.nn.causal import CausalTransformer
from marl_wm_envs.world_model.dynamics.sequences import LoggedSequences
from marl_wm_envs.world_model.dynamics.tokens import TokenDynamicsConfig, quantised
from toys import Corridor, Delayed, walk_right

SMALL = {"tokens": 2, "width": 32, "layers": 1, "batch_size": 64, "learning_rate": 0.01}


def fit(data, **settings):
    return WorldModel.fit(data, TokenDynamicsConfig(**SMALL | settings), dynamics="marie", device="cpu")


def test_digits_take_evenly_spaced_values():
    assert quantised(torch.tensor([-9, -0.5, 0.1, 0.9]), 4).tolist() == pytest.approx([-1, -1 / 3, 1 / 3, 1])


def test_a_transformer_reads_the_same_token_by_token_as_at_once():
    torch.manual_seed(0)
    network, tokens, cache = CausalTransformer(8, 2, 2, 4), torch.randn(3, 6, 8), []
    torch.nn.init.normal_(network.by_lag)
    in_parts = torch.cat([network(part, None, cache) for part in tokens.split([3, 1, 2], 1)], 1)
    torch.testing.assert_close(in_parts, network(tokens))
    torch.testing.assert_close(network(tokens, torch.arange(6).expand(3, 6) >= 2)[:, 2:], network(tokens[:, 2:]))


def test_its_loss_by_hand():
    data = record(Corridor(), walk_right, 10, seed=0)
    dynamics = fit(data, updates=1).dynamics
    for weight in dynamics.predictor.parameters():
        weight.data.zero_()
    dynamics.reward_scale.mean.fill_(0), dynamics.reward_scale.std.fill_(1)
    batch = LoggedSequences(data, data.first_steps[1:] - 1, dynamics.format, 1).sample(4)  # each pays 1
    assert dynamics.loss(batch).item() == pytest.approx(log(64) + 0.5 + log(2))


def test_it_learns_a_task_and_is_served_and_judged_as_any_model(tmp_path):
    data = record(Corridor(), None, 400, seed=0)
    fit(data, updates=300).save(tmp_path / "model")
    model = WorldModel.load(tmp_path / "model", "cpu")
    check_pettingzoo(lambda: WorldModelEnv(model))
    assert report(model, data).measures["exact_observations"] > 0.9
    assert model.rollout(None, walk_right, None, 50).returns.mean() == pytest.approx(1, abs=0.2)
    assert model.rollout(None, None, None, 300).returns.mean() == pytest.approx(data.returns.mean(), abs=0.1)


def test_its_history_holds_an_action_whose_effect_shows_later():
    model = fit(record(Delayed(), None, 60, seed=0), updates=150, history=2)
    played = model.rollout(None, None, 6, 50)
    assert np.mean(played.observations[:, 2:, :, 0] == played.actions[:, :-1]) > 0.95
