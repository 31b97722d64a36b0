"""The network blocks."""

import numpy as np
import pytest
import torch

from marl_wm_envs import make, record
from marl_wm_envs.core.entities import Entity, state_entities
from marl_wm_envs.core.scaling import few_values, nearest, sentinel
from marl_wm_envs.nn import layers
from marl_wm_envs.nn.encoder import EncoderSize, EntityEncoder, EntityInputs
from marl_wm_envs.nn.features import Features, Token
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.layers import EnsembleLinear, KindLinear, SelfAttention, normalised
from marl_wm_envs.nn.optimiser import Optimiser, orthogonalised
from marl_wm_envs.nn.tables import SparseLinear


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def navigation():
    """Entities, and rows of [state, observations]."""
    data = record(make("cn/3"), None, 4, seed=0)
    return state_entities(data.spec), np.hstack([data.states, data.spec.join(data.observations)])


def encoder(entities, rows):
    inputs = EntityInputs(
        features=Features.fit([Token(entity.kind, entity.columns) for entity in entities], rows),
        geometry=Geometry.fit(entities, rows),
        aims=SparseLinear.of([]),
        named=False,
    )
    return EntityEncoder(inputs, EncoderSize(3, 8, 2, 2, 16, 8))


def test_each_member_and_kind_has_its_own_map():
    layer, x = KindLinear(2, 3, 4, 5), torch.randn(1, 2, 6, 4)
    torch.testing.assert_close(layer(x, torch.tensor([2, 0]))[1, 0], x[0, 0] @ layer.weight[1, 2])
    shared = EnsembleLinear(2, 4, 5)
    torch.testing.assert_close(shared(x)[1], x[0] @ shared.weight[1])


def test_attention_reads_each_heads_query_key_and_value_from_neighbouring_columns(monkeypatch):
    monkeypatch.setattr(layers, "GPU_CHUNK", 4)
    layer, x = SelfAttention(2, 6, 2), torch.randn(2, 4, 5, 6)
    heads = []
    for columns in layer.project(normalised(x)).transpose(1, 2).split(9, -1):
        query, key, value = columns.split(3, -1)
        heads.append((query @ key.mT / 3**0.5).softmax(-1) @ value)
    torch.testing.assert_close(layer(x), x + layer.merge(torch.cat(heads, -1).transpose(1, 2)))


def test_attention_stays_within_cudas_grid(monkeypatch):
    shapes = []
    monkeypatch.setattr(
        layers.functional, "scaled_dot_product_attention", lambda q, k, v: shapes.append(q.shape[:2]) or v
    )
    SelfAttention(5, 8, 4).to("meta")(torch.empty(5, 3, 100_000, 8, device="meta"))
    assert sum(rows for rows, _ in shapes) == 500_000 and all(rows < 2**16 and heads == 4 for rows, heads in shapes)


def test_sparse_linear():
    layer = SparseLinear.of([{0: 2.0, 2: -1.0}, {}], [0.5, 7])
    assert layer(torch.tensor([[3.0], [100], [1]])).tolist() == [[5.5], [7]]


def test_swapping_two_entities_swaps_their_tokens(navigation):
    entities, rows = navigation
    network, swapped = encoder(entities, rows), rows.copy()
    swapped[:, :8] = np.roll(rows[:, :8], 4, axis=1)
    before, after = (network(torch.from_numpy(table).T) for table in (rows, swapped))
    torch.testing.assert_close(after, before[:, [1, 0, 2, 3, 4, 5, 6]], atol=1e-4, rtol=0)


def test_an_entity_hears_the_others_but_no_other_row(navigation):
    entities, rows = navigation
    network, moved = encoder(entities, rows), rows.copy()
    moved[0, 16] += 0.3  # the last landmark
    change = (network(torch.from_numpy(moved).T) - network(torch.from_numpy(rows).T)).abs().amax(-1)
    assert (change[:, :, 0] > 1e-4).all()
    assert not change[:, :, 1:].any()


def test_members_share_no_weights(navigation):
    network = encoder(*navigation)
    network(torch.from_numpy(navigation[1]).T)[0].square().sum().backward()
    assert all(parameter.grad[0].any() and not parameter.grad[1:].any() for parameter in network.parameters())


def test_geometry_does_not_change_when_everything_moves(navigation):
    entities, rows = navigation
    geometry, shifted = Geometry.fit(entities, rows), rows.copy()
    shifted[:, [entity.position[0] for entity in entities]] += 0.5
    torch.testing.assert_close(*(geometry(torch.from_numpy(table).T) for table in (rows, shifted)), atol=1e-3, rtol=0)


def test_rounding_does_not_choose_between_two_that_are_equally_near():
    entities = [Entity(name, kind, position=(i,)) for i, (name, kind) in enumerate(zip("abc", "xyy", strict=True))]
    cells = np.arange(1, 60, dtype=np.float32)
    geometry = Geometry.fit(entities, np.random.default_rng(0).integers(60, size=(200, 3)).astype(np.float32))
    nearest = geometry(torch.from_numpy(np.stack([cells, cells - 1, cells + 1])))[0, 1:, -4]
    assert nearest.all()


@pytest.mark.parametrize("shape", [(2, 8, 20), (2, 20, 8)])
def test_orthogonalised_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalised(100 * torch.randn(shape)))
    assert 0.6 < values.min() <= values.max() < 1.25


def minimise(optimiser, loss):
    for parameter in optimiser.parameters:
        parameter.grad = None
    loss.backward()
    optimiser.step()


def test_the_optimiser_solves_a_regression():
    layer, x, truth = EnsembleLinear(2, 8, 8), torch.randn(1, 64, 8), torch.randn(8, 8)
    optimiser = Optimiser(layer, 0.1, 400)
    for _ in range(400):
        minimise(optimiser, (layer(x) - (x @ truth + 1)).square().mean())
    torch.testing.assert_close(layer.weight, truth.expand(2, -1, -1), atol=0.02, rtol=0)


def test_few_values_ignores_rounding_and_refuses_a_small_continuous_sample():
    assert few_values(np.array([0.1, 0.1, 0.1 + 1e-8, 3, 3, -1, -1])).tolist() == [-1, 0.1, 3]
    assert few_values(np.random.default_rng(0).random(20)) is None
    assert few_values(np.arange(100.0).repeat(5)) is None


def test_sentinel_and_nearest():
    noise = np.random.default_rng(0).random(200)
    assert sentinel(noise) is None
    assert sentinel(np.where(noise < 0.2, -1, noise)) == -1
    assert nearest(np.array([0, 1, 5]), np.array([-3, 0.6, 2.9, 3.1])).tolist() == [0, 1, 1, 2]


def test_an_unused_weights_momentum_never_turns_subnormal():
    layer, x = EnsembleLinear(1, 8, 8), torch.randn(1, 4, 8)
    optimiser = Optimiser(layer, 0.01, 1000)
    for _ in range(1000):
        minimise(optimiser, layer(x).sum())
        x = x * (torch.arange(8) > 0)
    momentum = optimiser.matrices[0][1][0]
    assert not momentum[0].any() and momentum[1:].all()
