"""Times a model's step and an agent's action in eager torch, ONNX Runtime, torch.compile and our native code.

It needs `pip install onnx onnxruntime onnxscript` and a C++ compiler. All runs on one thread, in processor time.
"""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import tyro
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from marl_wm_agents import CQL
from marl_wm_envs import make, record
from marl_wm_envs._accelerate import Fused
from speed import TASK, in_turns, timed, untrained

RESULTS = Path(__file__).with_name("results") / "accelerators.json"

Call = Callable[[], object]
Runner = Callable[..., Sequence[Any]]


class Work(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    generator: torch.Generator | None = None

    def rows(self, start: int, count: int) -> "Work":
        return self._replace(inputs=tree_map_only(Tensor, lambda x: x[start : start + count], self.inputs))

    def eager(self) -> Any:
        return self.function(*self.inputs, *([] if self.generator is None else [self.generator]))


class Exportable(TorchFunctionMode):
    """Notes each draw's sampler and shape. With `noises`, it hands those out instead. It also works around two gaps."""

    def __init__(self, noises: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.noises, self.samplers = list(noises), list[Callable[[], Tensor]]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.rand, torch.randn):
            self.samplers.append(partial(function, *args))
            if self.noises:
                return self.noises.pop(0)
        if function is torch.where and all(isinstance(x, Tensor) and x.dtype == torch.bool for x in args):
            return args[0] & args[1] | ~args[0] & args[2]  # ONNX Runtime has no Where for booleans
        if function is nn.functional.pad and args[0].dtype == torch.bool:  # torch.compile would write invalid C++
            return function(args[0].float(), *args[1:], **kwargs or {}) > 0.5
        return function(*args, **kwargs or {})


def onnx_runner(graph: nn.Module, example: list[Tensor]) -> Runner:
    exported = torch.onnx.export(graph.eval(), tuple(example), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    names = [given.name for given in session.get_inputs()]
    return lambda *tensors: session.run(None, {name: x.numpy() for name, x in zip(names, tensors, strict=True)})


def compiled_runner(graph: nn.Module, example: list[Tensor]) -> Runner:
    """With the weights folded in, and C++ in place of Python between the kernels."""
    torch.compiler.reset()
    options = {"freezing": True, "cpp_wrapper": True, "compile_threads": 1}
    return torch.compile(graph, fullgraph=True, dynamic=False, options=options)


def rival(build: Callable[[nn.Module, list[Tensor]], Runner], work: Work, chunks: list[Work]) -> Call:
    """Each gets one flat graph with fixed shapes, constant weights and the noise as inputs, and is checked once."""
    with Exportable() as draws:
        chunks[0].eager()

    def flat(*tensors: Tensor) -> list[Tensor]:
        rest = iter(tensors)
        inputs = tree_map_only(Tensor, lambda x: next(rest) if x.numel() else x, chunks[0].inputs)
        with Exportable(list(rest)), sdpa_kernel(SDPBackend.MATH):
            return filled(work._replace(inputs=inputs).eager())

    given = [filled(chunk.inputs) for chunk in chunks]
    example = [*given[0], *(sample() for sample in draws.samplers)]
    run = build(make_fx(lambda *tensors: flat(*tensors))(*example), example)
    for found, wanted in zip(run(*example), flat(*example), strict=True):
        if np.isclose(np.asarray(found), wanted.numpy(), 1e-3, 1e-3).mean() < 0.98:  # rounding may break a tie
            raise ValueError("its results are not torch's")
    return lambda: [run(*tensors, *(sample() for sample in draws.samplers)) for tensors in given]


def filled(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None and leaf.numel()]


def eager(work: Work, chunks: list[Work]) -> Call:
    return lambda: [chunk.eager() for chunk in chunks]


def native(work: Work, chunks: list[Work]) -> Call:
    """As the library calls it, with the check of the weights at every call."""
    return partial(Fused(work.function), *work.inputs, generator=work.generator)


WAYS = {
    "native": native,
    "eager": eager,
    "onnxruntime": partial(rival, onnx_runner),
    "torch.compile": partial(rival, compiled_runner),
}


def processor_seconds() -> float:
    """With those of compilers."""
    return sum(os.times()[:4])


def measure(work: Work, rows: int, chunk: int, ways: Sequence[str]) -> dict[str, dict[str, float]]:
    work, calls, builds, repeats = work.rows(0, rows), [], {}, 10 if rows == 1 else 1
    chunks = [work.rows(start, chunk) for start in range(0, rows, chunk)]
    for way in ways:
        began = processor_seconds()
        try:
            (call := WAYS[way](work, chunks))()
        except Exception as error:  # the others took minutes to build, and still count
            print(f"{way} failed: {error}")
            continue
        calls.append(call)
        builds[way] = processor_seconds() - began

    def timer(call: Call) -> float:
        if repeats > 1:
            call()  # the others have emptied the cache
        return timed(lambda: [call() for _ in range(repeats)], repeats)

    seconds = in_turns(*(partial(timer, call) for call in calls), rounds=11)
    return {
        way: {"milliseconds": round(1e3 * each, 3), "build_seconds": round(build, 1)}
        for (way, build), each in zip(builds.items(), seconds.tolist(), strict=True)
    }


def main(
    functions: tuple[str, ...] = ("step", "act"),
    rows: tuple[int, ...] = (1, 1024),
    chunk: int = 128,
    ways: tuple[str, ...] = tuple(WAYS),
    out: Path = RESULTS,
) -> None:
    """Adds its figures to those in `out`.

    Args:
        functions: The step of a default model of cn/3, and the action of a default CQL agent.
        rows: Sizes of the batch.
        chunk: Rows that all but the native code take at once. A whole large batch falls out of the cache.
        ways: What to compare.
        out: A JSON file.
    """
    torch.set_num_threads(1)
    data, model = record(make(TASK), None, 1 + max(rows) // 20, seed=0), untrained(TASK, "default")
    agent, steps = CQL(device="cpu").learn(data, 1).policy(), np.arange(max(rows))
    state, actions = model.dynamics.logged_states(data, steps), torch.from_numpy(data.actions[steps])
    works = {
        "step": Work(model._stepper.step.function, (state, actions), torch.Generator()),
        "act": Work(agent.act, (torch.from_numpy(data.observations), torch.from_numpy(data.masks), None)),
    }
    results = json.loads(out.read_text()) if out.exists() else {}
    results["versions"] = {"torch": torch.__version__, "onnxruntime": onnxruntime.__version__}
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # or a second run would build nothing
        for name in functions:
            for count in rows:
                results[key := f"{name}, batch of {count}"] = measure(works[name], count, min(chunk, count), ways)
                print(key, results[key], flush=True)
                out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
