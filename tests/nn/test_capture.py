"""What a CUDA graph needs of an update or a step, as far as a CPU can show it."""

import gc
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from marl_wm_agents.continual.course import Course
from marl_wm_agents.cql_training import Training
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fitted import barely_fitted, logs, tiny
from marl_wm_agents import BC, COMAD, CQL, BCConfig, COMADConfig, CQLConfig
from marl_wm_agents.algorithms.bc import Cloning
from marl_wm_envs import VectorWorldModelEnv, WorldModel
from marl_wm_envs._accelerate.cuda_graphs import WARM_UP, Captured
from marl_wm_envs.core.policy import RandomPolicy
from marl_wm_envs.nn import capture, encoder
from marl_wm_envs.world_model.dynamics.ensemble.training import Batch, Fitting, Trainer
from marl_wm_envs.world_model.imagination import StepRules
from marl_wm_envs.world_model.model import imagination_of

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.multinomial}
SMALL = {"width": 8, "batch_size": 8, "updates": 6}
every_task = pytest.mark.parametrize("task", ["corridor", "mixed", "navigation"])


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    """As on a GPU. A model that other tests have used may hold fused code already."""
    monkeypatch.setenv("MARL_WM_FUSION", "0")
    barely_fitted.cache_clear()
    yield
    barely_fitted.cache_clear()


class Tape(TorchDispatchMode):
    """Notes each kernel with its arguments, and refuses those for which the host would wait on a GPU."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert kernel.overloadpacket not in WAITS, f"{kernel} waits for the device"
        if kernel.overloadpacket in (aten.index, aten.index_put_):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask waits for the device"
        self.kernels.append((kernel, args, kwargs or {}, result := kernel(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def replay(self, old_inputs, inputs, outputs):
        """As a graph does: the same kernels with the same numbers, and no Python between them."""
        fresh = {id(old): new for old, new in zip(tree_leaves(old_inputs), tree_leaves(inputs), strict=True)}

        def current(tree):
            return tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), tree)

        for kernel, args, kwargs, result in self.kernels:
            made = kernel(*current(args), **current(kwargs))
            fresh |= {id(old): new for old, new in zip(tree_leaves(result), tree_leaves(made), strict=True)}
        return current(outputs)


def replaying(captured, *inputs):
    """In place of Captured.__call__."""
    if not hasattr(captured, "tape"):
        captured.inputs = tree_map(torch.clone, inputs)
        with Tape() as captured.tape:
            captured.outputs = captured.function(*captured.inputs)
        return captured.outputs
    return captured.tape.replay(captured.inputs, inputs, captured.outputs)


@pytest.fixture
def graphs(monkeypatch):
    """Stands in for CUDA's streams and graphs, so that `Captured` itself runs. Gives the graphs that it makes."""
    made, stream = [], SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)

    class Graph(Tape):
        def register_generator_state(self, generator):
            pass

        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            # A graph knows tensors by their memory.
            args = tree_map_only(torch.nn.Parameter, torch.Tensor.detach, args) if self.by_address else args
            return super().__torch_dispatch__(kernel, types, args, kwargs)

        @torch.no_grad()
        def replay(self):
            if self.ran:  # unlike CUDA's, this capture has done the work once
                for kernel, args, kwargs, result in self.kernels:
                    for held, fresh in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                        if not kernel.is_view and isinstance(held, torch.Tensor) and held is not fresh:
                            held.copy_(fresh)
            self.ran = True

    @contextmanager
    def capturing(graph, **_):
        graph.ran, graph.collects, graph.by_address = False, gc.isenabled(), not torch.is_grad_enabled()
        made.append(graph)
        with graph:
            yield

    fakes = {"CUDAGraph": Graph, "graph": capturing, "device": nullcontext, "stream": nullcontext}
    for name, fake in (fakes | dict.fromkeys(("Stream", "current_stream"), lambda: stream)).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(capture, "captures", lambda device: True)
    return made


class OnlyMeta(TorchDispatchMode):
    """The meta device holds no values, so it stands in for one that the host cannot read."""

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        # The fused optimiser has no kernel for this device, and gives nothing back.
        result = None if kernel.overloadpacket is aten._fused_adamw_ else kernel(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{kernel} has a tensor on the host"
        return result


@contextmanager
def reading_meta_as_ones():
    """What comes before the updates may bring tensors to the host."""

    def on_host(x):
        return torch.ones(x.shape, dtype=x.dtype) if x.is_meta else x

    with patch.multiple(torch.Tensor, cpu=on_host, __float__=lambda x: float(on_host(x).item())):
        yield


def fit(task):
    return WorldModel.fit(logs(task, 30), tiny(**SMALL, members=2), device="cpu")._network.state_dict()


def cql(task):
    agent = CQL(CQLConfig(**SMALL, rollout_every=2, rollout_episodes=4, pessimism=9.0), device="cpu")
    return agent.learn(logs(task, 30), model=barely_fitted(task))._networks.state_dict()


def bc(task):
    return BC(BCConfig(**SMALL), device="cpu").learn(logs(task, 30))._networks.state_dict()


def comad(task):
    agent = COMAD(
        COMADConfig(**SMALL, first_stage=0.5, threshold=1.0, rehearsal_share=0.5, rehearsal_episodes=4), device="cpu"
    )
    agent.learn(logs(task, 30)).learn(logs(task, 30), old_models=[barely_fitted(task)])
    return agent._networks.state_dict()


def imagine(task):
    envs = VectorWorldModelEnv(barely_fitted(task), 3, horizon=2, pessimism=1.0, max_uncertainty=0.9)
    policy, (observations, info), seen = RandomPolicy(envs.task_spec), envs.reset(seed=0), []
    policy.reset(0)
    for _ in range(6):
        seen.append(step := envs.step(policy.act_batch(observations, info["action_mask"] > 0)))
        observations, info = step[0], step[-1]
    return seen


@every_task
@pytest.mark.parametrize("work", [fit, cql, bc, comad, imagine])
def test_replaying_the_first_calls_kernels_gives_the_same_bits(work, task, monkeypatch):
    plain = work(task)
    monkeypatch.setattr(Captured, "__call__", replaying)
    for ours, theirs in zip(tree_leaves(work(task)), tree_leaves(plain), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("inside", [range(9), range(WARM_UP + 1), [WARM_UP], range(WARM_UP + 1, 9), range(0, 9, 2)])
def test_a_graph_serves_calls_inside_and_outside_inference_mode(inside, graphs):
    captured = Captured(lambda x: 2 * x + 1, torch.device("cpu"))
    for call in range(9):
        with torch.inference_mode(call in inside):
            assert captured(torch.tensor([float(call)])).item() == 2 * call + 1
    assert len(graphs) == 1


def test_the_collector_rests_during_a_capture_even_one_that_fails(graphs):
    captured = Captured(lambda x: x / (len(graphs) - 1) + 1 / (len(graphs) - 1), torch.device("cpu"))
    for _ in range(WARM_UP):
        captured(torch.ones(1))
    with pytest.raises(ZeroDivisionError):
        captured(torch.ones(1))
    assert gc.isenabled() and not graphs[0].collects


@torch.no_grad()
def test_a_graph_follows_weights_that_are_changed_or_replaced(graphs):
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    captured = Captured(layer, torch.device("cpu"))
    for _ in range(WARM_UP + 1):
        captured(x)
    layer.weight.fill_(2)
    assert (captured(x).item(), len(graphs)) == (2, 1)
    layer.weight.data = 3 * x
    assert (captured(x).item(), len(graphs)) == (3, 2)
    layer.weight = torch.nn.Parameter(4 * x)
    assert (captured(x).item(), captured(-x).item(), len(graphs)) == (4, -4, 3)


@pytest.mark.parametrize("work", [fit, cql, bc, comad, imagine])
def test_no_loop_of_ours_is_captured_twice(work, graphs, monkeypatch):
    barely_fitted("corridor")
    monkeypatch.setattr(capture, "WARM_UP", 1)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    stale, is_stale = [], capture._Graph.is_stale
    monkeypatch.setattr(capture._Graph, "is_stale", lambda graph: stale.append(is_stale(graph)))
    work("corridor")
    assert stale and not any(stale)


def test_a_replay_does_miss_what_python_changes():
    scale = iter([1.0, 2.0])
    captured = Captured(lambda x: x * next(scale), torch.device("cpu"))
    assert [replaying(captured, torch.tensor(value)).item() for value in (3.0, 5.0)] == [3, 5]


@every_task
def test_an_agents_update_stays_on_its_device(task):
    data, config = logs(task, 30), CQLConfig(**SMALL)
    networks = CQL(config, device="cpu").learn(data, 1)._networks.to("meta")
    actors = networks["actors"]
    with reading_meta_as_ones():
        trainings = Training(config, actors, networks["critic"], data, None, 5), Cloning(config, actors, data, 5)
    for training in trainings:
        with OnlyMeta():
            assert training(0, None)["actor_loss"].is_meta


@every_task
def test_comads_update_stays_on_its_device(task):
    agent = (
        COMAD(COMADConfig(**SMALL, first_stage=0.0, threshold=1.0), device="cpu")
        .learn(data := logs(task, 30))
        .learn(data)
    )
    agent._networks.to("meta")
    agent.device = torch.device("meta")
    with reading_meta_as_ones():
        course = Course(agent._plan(data, {}), 5, None, None)
    with OnlyMeta():
        assert course(0, None)["actor_loss"].is_meta


@every_task
def test_a_models_update_stays_on_its_device(task, monkeypatch):
    losses = []

    def one_update(trainer, name, stage, examples, held_out, *_, **__):
        data = Batch(*(part.to("meta") for part in Batch.of(examples, stage)))
        fitting = Fitting(deepcopy(stage).to("meta"), data, trainer.config, 5, 0.25)
        with OnlyMeta():
            losses.append(fitting.update(*(part[0] for part in fitting.draw()))["loss"])

    monkeypatch.setattr(Trainer, "train", one_update)
    fit(task)
    assert losses and all(loss.is_meta for loss in losses)


def first_step(task, model=None):
    imagination = imagination_of(model or barely_fitted(task), StepRules(pessimism=1.0, max_uncertainty=0.9), 0)
    data = logs(task, 30)
    return imagination, (imagination.logged(data, np.arange(16)), torch.from_numpy(data.actions[:16]))


@every_task
def test_an_imagined_step_stays_on_its_device(task):
    imagination, inputs = first_step(task, barely_fitted(task).to("cpu"))
    imagination.network.to("meta"), imagination.provenance.to("meta")
    inputs = tree_map(lambda tensor: tensor.to("meta"), inputs)
    with OnlyMeta():
        assert imagination.step(*inputs).uncertainty.is_meta


def test_torchs_compiler_finds_no_graph_break_in_an_update_or_a_step():
    data, config = logs("mixed", 30), CQLConfig(**SMALL)
    agent = CQL(config, device="cpu").learn(data, 1)
    training = Training(config, agent._actors, agent._critic, data, None, 5)
    training._differentiate.function = torch.compile(training.losses, fullgraph=True, backend="eager")
    assert training(0, None)["actor_loss"].isfinite()
    imagination, inputs = first_step("mixed")
    step = torch.compile(imagination.network, fullgraph=True, backend="eager")
    torch.testing.assert_close(step(*inputs, None), imagination.network(*inputs, None))


def test_bfloat16_blocks_leave_float32_tokens_that_are_nearly_the_same(monkeypatch):
    config = replace(tiny(updates=3, members=2), width=128, layers=2)
    imagination, inputs = first_step("navigation", WorldModel.fit(logs("navigation", 30), config, device="cpu"))
    tokens = []
    imagination.network.outcome.encoder.register_forward_hook(lambda module, given, out: tokens.append((given, out)))
    imagination.step(*inputs)
    monkeypatch.setattr(encoder, "halved_precision", lambda device, width: torch.autocast("cpu", torch.bfloat16))
    rounded, exact = imagination.network.outcome.encoder(*tokens[0][0]), tokens[0][1]
    assert rounded.dtype == torch.float32 and 0 < (rounded - exact).norm() / exact.norm() < 0.01
