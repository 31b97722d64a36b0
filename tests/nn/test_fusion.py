"""Fused code gives what torch gives. Where it draws random numbers, both are handed the same ones."""

import os
import pickle
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from platform import machine

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map

from fitted import barely_fitted, logs, tiny
from marl_wm_agents import BC, CQL, BCConfig, CQLConfig
from marl_wm_envs import WorldModel, WorldModelEnv
from marl_wm_envs._accelerate.fusion import fused, graph, kernels
from marl_wm_envs._accelerate.fusion.fused import Fused, FusedLoss
from marl_wm_envs.nn.layers import SelfAttention
from marl_wm_envs.world_model.imagination import Stepper

aten = torch.ops.aten
pytestmark = [
    pytest.mark.skipif(kernels.build(many_rows=True) is None, reason="needs a C compiler"),
    pytest.mark.filterwarnings("error:.*more slowly"),
]
every_task = pytest.mark.parametrize("task", ["corridor", "mixed", "drift", "navigation", "foraging"])


class FixedNoise(TorchDispatchMode):
    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        value = {aten.rand: 0.4, aten.uniform_: 0.4, aten.randn: -0.7, aten.normal_: -0.7}.get(kernel.overloadpacket)
        result = kernel(*args, **kwargs or {})
        return result if value is None else result.fill_(value)


def assert_same(function, *inputs, **tolerances):
    """On many rows, and on one, which takes other code."""
    together = Fused(function)
    for rows in (inputs, tree_map(lambda tensor: tensor[-1:], inputs)):
        torch.testing.assert_close(together(*rows), function(*rows), equal_nan=True, **tolerances)


def is_fused(function):
    return any(filled.trace for filled in function._filled.values())


@pytest.fixture
def compiler(monkeypatch):
    def use(command):
        monkeypatch.setenv("CC", command)
        kernels.build.cache_clear()

    yield use
    kernels.build.cache_clear()


def test_exp_and_log_are_as_exact_as_floats_allow():
    x = torch.cat([torch.linspace(-86, 87, 4001), torch.tensor([0, -torch.inf, torch.inf, torch.nan, -200, 200])])
    assert_same(torch.exp, x, rtol=3e-7, atol=0)
    assert_same(torch.log, torch.cat([x, x.exp(), 1 + x / 1e5]), rtol=3e-7, atol=0)


def test_nan_gets_through_whatever_might_hide_it():
    x = torch.tensor([[1.0, -2.0], [torch.nan, 3.0], [3.0, torch.nan]])
    assert_same(lambda x: (x.relu(), x.clamp(-1, 1), x.amax(1), x.amin(1), x.softmax(1)), x)


def test_whole_numbers_and_flags_keep_their_types():
    def convert(x, n):
        return x.long(), x.round(), x.bool(), (n + 1) * 2, ~(n > 1) | (x[:, 0] != 0), x.argmax(1), x.sign()

    assert_same(convert, torch.tensor([[-1.5, 2.5, 2.5], [0.0, -0.9, 0.5], [3, 1, 2]]), torch.tensor([0, 2**22, 5]))


def test_changes_in_place_show_in_views():
    def shuffle(x):
        held = torch.ones(len(x), 6)
        view = held[:, ::2]
        view += x
        held[:, [1, 3]] = x[:, :2].clone().mul_(3)
        return held, view.flip(1)

    assert_same(shuffle, torch.randn(5, 3))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(*[st.integers(1, most) for most in (40, 14, 40, 70)])
def test_layers_of_any_size_and_their_gradients(rows, tokens, inputs, outputs):
    torch.manual_seed(0)
    layers = torch.nn.ParameterList([torch.randn(1, inputs, outputs), torch.randn(1, 1, outputs)])

    def losses(x):
        y = torch.baddbmm(layers[1], x.flatten(0, 1)[None], layers[0]).view(len(x), tokens, outputs).relu()
        return (y @ y.mT).mean((1, 2)) + y.cumsum(2).mean((1, 2)), y

    x = torch.randn(rows, tokens, inputs)
    with torch.no_grad():
        assert_same(losses, x, rtol=1e-4, atol=1e-4)
    wanted = torch.autograd.grad(losses(x)[0].sum(), list(layers))
    FusedLoss(losses, layers, updates=1000)(x)
    for layer, gradient in zip(layers, wanted, strict=True):
        assert (layer.grad - gradient).norm() <= 1e-5 * gradient.norm()


def test_noise_is_fresh_for_every_row_and_follows_the_generator():
    def draw(x, generator):
        return x + torch.rand(len(x), 2, generator=generator), x + torch.randn(len(x), 2, generator=generator)

    function, zeros = Fused(draw), torch.zeros(20_000, 2)
    first, again = (torch.cat(function(zeros, generator=torch.Generator().manual_seed(1)), 1) for _ in range(2))
    assert torch.equal(first, again)
    np.testing.assert_allclose(first.mean(0), [0.5, 0.5, 0, 0], atol=0.03)
    np.testing.assert_allclose(first.T.cov(), np.diag([1 / 12, 1 / 12, 1, 1]), atol=0.03)


def check_step(task):
    model, data, generator = barely_fitted(task), logs(task, 30), torch.Generator()
    stepper = Stepper(model._network, model._provenance)
    for rows in (np.arange(37), np.array([5])):
        inputs = model._network.columns.format.situations(data, rows, 1), torch.from_numpy(data.actions[rows])
        with FixedNoise():
            ours, theirs = stepper.fused(*inputs, generator=generator), stepper.predict(*inputs, generator)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert is_fused(stepper.fused)


@every_task
def test_an_imagined_step(task):
    check_step(task)


@pytest.mark.skipif(machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(("flag", "widest"), [("-mno-avx512f", 8), ("-mno-avx", 4)])
def test_processors_with_narrower_registers(flag, widest, compiler, monkeypatch):
    monkeypatch.setattr(kernels, "FLAGS", f"{kernels.FLAGS} {flag}")
    compiler("cc")
    assert kernels.build(many_rows=True).lanes <= widest
    check_step("navigation")
    test_layers_of_any_size_and_their_gradients()


@every_task
def test_every_gradient_of_the_model_and_the_agents(task, monkeypatch):
    call, compared = FusedLoss.__call__, []

    def both_ways(loss, *inputs):
        results = []
        for way in (FusedLoss(loss.function, loss.parameters, updates=1), loss):
            with FixedNoise():
                rest = call(way, *inputs)
            gradients = torch.cat([p.grad.flatten() for p in loss.parameters if p.grad is not None])
            results.append([gradients, *tree_leaves(rest)])
        for theirs, ours in zip(*results, strict=True):
            assert (ours.float() - theirs.float()).norm() <= 1e-3 * theirs.float().norm() + 1e-6
        compared.append(loss._trace)
        return rest

    monkeypatch.setattr(fused, "FEWEST_UPDATES", 2)
    monkeypatch.setattr(FusedLoss, "__call__", both_ways)
    data, sizes = logs(task, 30), {"width": 16, "batch_size": 21, "updates": 3}
    model = WorldModel.fit(data, tiny(**sizes), device="cpu")
    BC(BCConfig(**sizes), device="cpu").learn(data)
    CQL(CQLConfig(**sizes, rollout_every=1, rollout_episodes=9, pessimism=9.0), device="cpu").learn(data, model=model)
    assert len(compared) >= 9 and all(compared)


def test_threads_share_the_rows_and_callers_share_the_code():
    weight = torch.nn.Parameter(torch.randn(8))
    loss, x = FusedLoss(lambda x: ((x * weight).sum(1), x.exp()), [weight], 1000), torch.randn(333, 8)
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(loss(x), x.exp())
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(weight.grad, x.sum(0), rtol=1e-4, atol=1e-4)
    function, batches = Fused(lambda x: x.cumsum(1).softmax(1)), list(torch.randn(16, 2000, 8))
    expected = list(map(function, batches))
    with ThreadPoolExecutor(4) as callers:
        assert all(map(torch.equal, callers.map(function, batches), expected))


def test_copies_of_an_environment_play_alike():
    def play(env):
        env.reset(seed=3)
        return [env.step(dict.fromkeys(env.agents, 1))[1] for _ in range(5)]

    played = play(env := WorldModelEnv(barely_fitted("navigation")))
    assert play(deepcopy(env)) == played == play(pickle.loads(pickle.dumps(env)))


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "true", "cc 'unclosed", "cc -Drun=other"])
def test_without_a_compiler_torch_does_the_work_and_a_warning_says_so(command, compiler, monkeypatch):
    x = torch.randn(1200, 3)
    compiler(command)
    with pytest.warns(UserWarning, match="no working C compiler"):
        assert torch.equal(Fused(torch.exp)(x), x.exp())
    monkeypatch.setenv("MARL_WM_FUSION", "0")
    with warnings.catch_warnings(action="error"):
        assert torch.equal(Fused(torch.exp)(x), x.exp())


def test_without_a_temporary_folder_torch_does_the_work(compiler, monkeypatch, tmp_path):
    compiler("cc")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.warns(UserWarning, match="no temporary folder"):
        assert Fused(torch.square)(torch.tensor([3.0])).item() == 9


def test_a_compiler_that_rejects_march_native_and_a_library_that_cannot_be_deleted(compiler, monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise PermissionError("in use")

    (script := tmp_path / "old clang").write_text('#!/bin/sh\ncase "$*" in *-march=*) exit 1;; esac\nexec cc "$@" -O0')
    script.chmod(0o755)
    compiler(str(script))
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        patch.setattr(os, "unlink", refuse)
        assert (function := Fused(torch.square))(torch.tensor([1.0, 2, 3])).tolist() == [1, 4, 9]
    assert is_fused(function) and list(tmp_path.glob("*/kernels.so"))


def test_any_failure_of_the_tracer_leaves_the_work_to_torch(monkeypatch):
    monkeypatch.setattr(graph.Graph, "pruned", lambda *_: np.empty(2**60, np.int8))
    with pytest.warns(UserWarning, match="Unable to allocate"):
        assert Fused(torch.square)(torch.tensor([3.0])).item() == 9


def test_double_precision_is_never_rounded():
    origin, clock = torch.tensor([1.7e9 + 1], dtype=torch.float64), 1.7e9 + torch.arange(4.0, dtype=torch.float64)
    since = Fused(lambda x: (x - 1.7e9).float())
    assert since(clock.float()).tolist() == [0, 0, 0, 0] and is_fused(since)
    assert since(clock).tolist() == [0, 1, 2, 3]
    assert Fused(lambda x: x + origin)(torch.ones(1)).item() == 1.7e9 + 2
    assert Fused(lambda x: x < origin)(torch.tensor([1.7e9])).item()
    assert Fused(lambda x: (x.double() + 1e9 - 1e9).float())(torch.ones(1)).item() == 1


def test_tracing_in_threads_leaves_torchs_switches_and_generator_alone():
    def attend(x, generator):
        seen.append(torch.backends.cuda.flash_sdp_enabled())
        return layer(x.transpose(0, 1)[None])[0].transpose(0, 1) + 0 * torch.rand(x.shape, generator=generator)

    layer, x, seen = SelfAttention(1, 8, 2), torch.randn(5, 3, 8), []
    functions, state = [Fused(attend) for _ in range(3)], torch.get_rng_state()
    with ThreadPoolExecutor(6) as callers:
        results = list(callers.map(lambda function: function(x, generator=torch.Generator()), functions * 2))
    assert seen == [True] * 3 and all(map(is_fused, functions))
    assert torch.equal(torch.get_rng_state(), state) and not is_in_torch_dispatch_mode()
    torch.testing.assert_close(results, [attend(x, torch.Generator()).detach()] * 6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.layer_norm(x, [3], torch.arange(3.0)),
        lambda x: torch.layer_norm(x, [3], None, torch.arange(3.0)),
        lambda x: torch.layer_norm(x, [2, 3]),
        lambda x: x**3,
    ],
)
def test_a_rewrite_declines_arguments_that_it_would_get_wrong(function):
    x = torch.randn(4, 2, 3)
    with pytest.warns(UserWarning, match="cannot be fused"):
        assert torch.equal(Fused(function)(x), function(x))


def test_what_cannot_be_fused_is_left_to_torch(monkeypatch):
    x = torch.randn(9, 30)
    with pytest.warns(UserWarning, match="aten.sin.default cannot be fused"):
        assert torch.equal(Fused(torch.sin)(x), x.sin())
    monkeypatch.setattr(graph, "MOST_ENTRIES", 10)
    assert torch.equal(Fused(torch.exp)(x), x.exp())
