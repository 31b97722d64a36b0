"""Shields our networks from the settings that a caller has given torch. No other thread notices."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from marl_wm_envs.core.registry import PACKAGES


@contextmanager
def own_settings() -> Iterator[None]:
    """No autocast and no inference tensors, and our new tensors are float32 and on the CPU unless they say otherwise.

    Gradients stay on or off as they were.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():  # its tensors could never be trained or changed outside it
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_dtype() != torch.float32 or torch.get_default_device().type != "cpu":
            stack.enter_context(_UsualDefaults())
        yield


class _UsualDefaults(TorchFunctionMode):
    """`torch.set_default_dtype` would reach all threads, and also a user's environment or policy that we call."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, constructs = dict(kwargs or {}), function in _device_constructors()
        if not _is_ours(sys._getframe(1)):
            return function(*args, **kwargs)
        if constructs and kwargs.get("device") is None:
            kwargs["device"] = args[0].device if args and isinstance(args[0], Tensor) else "cpu"
        if function in (torch.rand, torch.randn):  # a second draw would move the generator on
            kwargs["dtype"] = kwargs.get("dtype") or torch.float32
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype != torch.get_default_dtype() or function is Tensor.double:
            return result
        if any(_fixes_dtype(value, constructs) for value in tree_leaves((args, kwargs))):
            return result
        return function(*args, **kwargs | {"dtype": torch.float32}) if constructs else result.float()


def _is_ours(frame: FrameType | None) -> bool:
    """Whether the nearest caller outside torch is this library."""
    while frame is not None and (package := frame.f_globals.get("__name__", "").partition(".")[0]) == "torch":
        frame = frame.f_back
    return frame is not None and package in PACKAGES


def _fixes_dtype(argument: object, constructs: bool) -> bool:
    if isinstance(argument, Tensor):
        return argument.is_floating_point()
    return isinstance(argument, torch.dtype | np.ndarray) or (constructs and isinstance(argument, np.floating))
