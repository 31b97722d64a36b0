"""Fused code follows its weights, however they change."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from fitted import barely_fitted, logs
from marl_wm_agents import BC, CQL, BCConfig, CQLConfig
from marl_wm_envs._accelerate import Fused
from marl_wm_envs._accelerate.fusion import fused, kernels, snapshot
from marl_wm_envs.nn.layers import EnsembleLinear

pytestmark = [
    pytest.mark.skipif(kernels.build(many_rows=True) is None, reason="needs a C compiler"),
    pytest.mark.filterwarnings("error:.*more slowly"),
]
X = torch.tensor([[1.0, 2.0], [-3.0, 5.0], [0.5, 0.0]])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(EnsembleLinear(1, 2, 2), nn.Identity())
        self.layers[0].weight.data = torch.tensor([[[1.0, 2.0], [3.0, 4.0]]])
        self.register_buffer("scale", torch.ones(2))
        self.register_buffer("order", torch.tensor([0, 1]))
        self.register_buffer("unread", torch.zeros(2))
        self.shift = torch.zeros(2)

    @property
    def weight(self):
        return self.layers[0].weight

    def forward(self, x):
        return self.layers((x.to(self.scale.dtype)[:, self.order] * self.scale + self.shift)[None])[0]


def descend(network):
    network(X).sum().backward()
    torch.optim.SGD(network.parameters(), 0.1, fused=True).step()


def doubled(network):
    return {name: 2 * t if t.is_floating_point() else t for name, t in network.state_dict().items()}


CHANGES = {
    "loaded": lambda n: n.load_state_dict(doubled(n)),
    "assigned": lambda n: n.load_state_dict(doubled(n), assign=True),
    "optimised": descend,
    "in place": lambda n: n.weight.detach().neg_(),
    "through data": lambda n: n.weight.data[0, 1, 1].add_(1),
    "through NumPy": lambda n: n.layers[0].bias.detach().numpy().fill(7),
    "new data": lambda n: setattr(n.weight, "data", 2 * n.weight.data),
    "transposed": lambda n: setattr(n.weight, "data", n.weight.data.mT),
    "one row for all": lambda n: setattr(n.weight, "data", n.weight.data[:, :1].expand(1, 2, 2)),
    "from a vector": lambda n: nn.utils.vector_to_parameters(torch.arange(6.0), n.parameters()),
    "swapped": lambda n: torch.utils.swap_tensors(n.scale, torch.full((2,), 3.0)),
    "new parameter": lambda n: setattr(n.layers[0], "weight", nn.Parameter(torch.ones(1, 2, 2))),
    "new layer": lambda n: n.layers.__setitem__(0, EnsembleLinear(1, 2, 2)),
    "new activation": lambda n: n.layers.__setitem__(1, nn.Sigmoid()),
    "further layer": lambda n: n.layers.append(nn.Sigmoid()),
    "buffer edited": lambda n: n.scale.data.mul_(2),
    "new buffer": lambda n: setattr(n, "scale", torch.tensor([0.0, 2.0])),
    "indices edited": lambda n: n.order.data.copy_(torch.tensor([1, 0])),
    "attribute edited": lambda n: n.shift.add_(1),
    "shared, then edited": lambda n: n.share_memory().weight.data.add_(1),
    "converted, then edited": lambda n: n.double().float().weight.data.add_(1),
    "left in double precision": lambda n: n.double().weight.data.add_(1),
}


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], fused.Trace
    monkeypatch.setattr(fused, "Trace", lambda *given: made.append(trace(*given)) or made[-1])
    return made


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("copied", [None, deepcopy, lambda function: pickle.loads(pickle.dumps(function))])
def test_a_change_shows_at_once_and_in_no_other_copy(change, copied):
    original = Fused(Network())
    before = original(X)
    assert before.tolist() == [[7, 10], [12, 14], [0.5, 1]] and original(X[:1]).tolist() == [[7, 10]]
    function = copied(original) if copied else original
    CHANGES[change](function.function)
    wanted = function.function(X).detach()
    assert not torch.allclose(wanted.float(), before)
    torch.testing.assert_close((function(X), function(X[:1])), (wanted, wanted[:1]))
    assert not copied or torch.equal(original(X), before)


def test_copies_and_new_parameters_need_no_new_trace(traces):
    function = Fused(Network())
    for each in (pickle.loads(pickle.dumps(function)), function, deepcopy(function)):
        each(X), descend(each.function), each.function.unread.add_(1), each(X)
    assert len(traces) == 1 and traces[0]


def test_acting_watches_the_actors_and_not_the_critic():
    data = logs("corridor", 30)
    policy = CQL(CQLConfig(width=8, batch_size=8), device="cpu").learn(data, 1).policy()
    policy.act_batch(data.observations[:1], data.masks[:1])
    (filled,) = policy._acting._filled.values()
    policy.critic.base.weight.data.add_(1)
    policy.critic.own = deepcopy(policy.critic.own)
    assert not filled.is_stale()
    policy.actors.groups[0].head.weight.data.add_(1)
    assert filled.is_stale()


def test_a_layer_whose_tensors_are_not_read_is_still_seen_to_be_replaced():
    function = Fused(network := Network())
    network.layers[1].register_buffer("unread", torch.zeros(1))
    before = function(X)
    network.layers[1] = nn.Sigmoid()
    torch.testing.assert_close(function(X), before.sigmoid())


def test_weights_that_change_during_a_check_are_no_mismatch():
    weight = nn.Parameter(torch.ones(2))

    def scale(x):
        if len(x) > 1:  # as another thread might, and not during the trace
            weight.detach().numpy().fill(2)
        return x * weight

    function = Fused(scale)
    assert torch.equal(function(X), 2 * X) and torch.equal(function(X), 2 * X)
    assert all(filled.native.trace.passed for filled in function._filled.values())


def test_parameters_that_shared_their_memory_may_part():
    pair = nn.ParameterList([torch.ones(2), torch.ones(2)])
    pair[1].data, function = pair[0].data, Fused(lambda x: x * pair[0] + pair[1])
    function(X)
    pair[1].data = torch.zeros(2)
    assert torch.equal(function(X), X)


@pytest.mark.parametrize("size", [1, 15, 16, 129, 1000])
def test_the_checksum_notices_any_one_number_and_any_two_signs(size):
    values = torch.arange(1.0, size + 1)
    known = snapshot.Snapshot([values], kernels.build(many_rows=True))
    for places in ([first, second] for first in {0, size // 2} for second in range(size)):
        values.numpy()[places] *= -1
        assert known.changed()
        values.numpy()[places] *= -1
        assert not known.changed()


def test_torch_does_the_work_if_it_keeps_a_tensors_fields_elsewhere(monkeypatch):
    monkeypatch.setattr(snapshot, "TENSOR", (16, 8))
    with pytest.warns(UserWarning, match="cannot be seen"):
        assert Fused(Network())(X[:1]).tolist() == [[7, 10]]


def test_threads_get_whole_results_while_the_weights_change():
    function = Fused(network := Network())
    with ThreadPoolExecutor(3) as callers:
        results = callers.map(function, [X] * 200)
        for bias in range(1, 30):
            network.layers[0].bias.data = torch.full((1, 1, 2), float(bias))
            assert function(X)[0].tolist() == [7 + bias, 10 + bias]
        assert all(result[0, 1] - result[0, 0] == 3 for result in results)


def test_a_parameter_that_is_replaced_during_the_trace_is_not_built_into_it():
    weight, fresh = nn.Parameter(torch.ones(2)), iter([np.full(2, 2, np.float32)])

    def scale(x):
        for values in fresh:  # as another thread might
            weight.data = torch.from_numpy(values)
        return x * weight

    assert torch.equal((function := Fused(scale))(X), 2 * X)
    weight.data.fill_(3)
    assert torch.equal(function(X), 3 * X)


def test_a_policy_and_a_model_play_as_the_weights_that_they_were_given():
    data = logs("navigation", 30)
    ours, theirs = (BC(BCConfig(width=8), seed=s, device="cpu").learn(data, 1).policy(greedy=True) for s in (0, 1))
    wanted = theirs.act_batch(data.observations, data.masks)
    assert (ours.act_batch(data.observations, data.masks) != wanted).any()
    ours.actors.load_state_dict(theirs.actors.state_dict())
    np.testing.assert_array_equal(ours.act_batch(data.observations, data.masks), wanted)

    model = deepcopy(barely_fitted("navigation"))
    before = model.rollout(None, None, 2, 4).states
    for parameter in model.dynamics.parameters():
        parameter.data.mul_(0.5)
    after = model.rollout(None, None, 2, 4).states
    np.testing.assert_array_equal(after, model.to("cpu").rollout(None, None, 2, 4).states)
    assert (after != before).any()
