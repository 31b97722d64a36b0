"""Random generators for each thread. All threads share torch's own, so only the main thread uses those."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

DRAWS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli, torch.multinomial),
    *(torch.rand_like, torch.randn_like, torch.randint_like, Tensor.bernoulli, Tensor.multinomial),
    *(Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_),
    *(nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_),
}


class _Generators(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int | None, torch.Generator] = {}


_OWN = _Generators()


def generators(device: torch.device) -> dict[str, torch.Generator]:
    """What this thread draws from within `own_streams(device)`, by the type of device."""
    indices = {"cpu": None} | ({"cuda": _gpu_index(device)} if device.type == "cuda" else {})
    if threading.current_thread() is threading.main_thread():
        return {
            k: torch.default_generator if i is None else torch.cuda.default_generators[i] for k, i in indices.items()
        }
    for kind, index in indices.items():
        if index not in _OWN.by_device:
            _OWN.by_device[index] = torch.Generator(kind if index is None else f"{kind}:{index}")
    return {kind: _OWN.by_device[index] for kind, index in indices.items()}


@contextmanager
def own_streams(device: torch.device) -> Iterator[None]:
    """Whatever the block draws, the random streams go on after it as they were before."""
    used = generators(device)
    states = [(generator, generator.get_state()) for generator in used.values()]
    try:
        with nullcontext() if used["cpu"] is torch.default_generator else _DrawFromOwn():
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)


class _DrawFromOwn(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in DRAWS and kwargs.get("generator") is None:
            like = next((value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
            device = torch.device(kwargs.get("device") or like or torch.get_default_device())
            if device.type in ("cpu", "cuda"):
                kwargs = kwargs | {"generator": _OWN.by_device.get(_gpu_index(device))}
        return function(*args, **kwargs)


def _gpu_index(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    current = torch.cuda.current_device()  # also starts CUDA, before which it has no generators
    return current if device.index is None else device.index
