"""The likelihood that fitting maximises."""

import math

import pytest
import torch

from marl_wm_envs.world_model.dynamics.ensemble.distribution import _log_total


def test_a_negligible_class_gets_no_gradient_rather_than_a_subnormal_one():
    logs = torch.tensor([[math.log(3), 0, -95], [1000, 900, 1000]], requires_grad=True)
    totals = _log_total(logs)
    totals.sum().backward()
    assert totals.tolist() == pytest.approx([math.log(4), 1000 + math.log(2)])
    assert logs.grad.flatten().tolist() == pytest.approx([0.75, 0.25, 0, 0.5, 0, 0.5], rel=1e-6, abs=0)
