"""Where tensors live, and where their randomness comes from."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.nn.generators import generators
from marl_wm_envs.nn.generators import own_streams as own_streams
from marl_wm_envs.nn.settings import own_settings

Device = str | torch.device | None
LEAST_BF16_WIDTH = 128  # narrower networks wait on memory and on launches, so rounding would buy them nothing
AMPERE = 8


def pick_device(device: Device) -> torch.device:
    """The named device; by default CUDA if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        chosen = torch.device(("cuda" if gpus else "cpu") if device in (None, "") else device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"unknown device {device!r}: use 'cpu' or 'cuda'") from error
    if chosen.type not in ("cpu", "cuda"):
        reason = ", since it has no float64" if chosen.type == "mps" else ""
        raise ConfigError(f"device {device!r} is not supported{reason}: use 'cpu' or 'cuda'")
    if chosen.type == "cuda" and (chosen.index or 0) >= gpus:
        raise ConfigError(f"device {device!r} was asked for, but torch finds {gpus} GPUs here")
    return chosen


def halved_precision(device: torch.device, width: int) -> AbstractContextManager[object]:
    """bfloat16 products for a wide network on a GPU that has them."""
    if device.type != "cuda" or width < LEAST_BF16_WIDTH or torch.cuda.get_device_capability(device)[0] < AMPERE:
        return nullcontext()
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)  # a graph would replay stale cached weights


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run a block on its own random streams and settings, and leave the caller's as they were."""
    check_counts(0, seed=seed)
    with own_streams(device), own_settings(), memory_errors():
        for generator in generators(device).values():
            generator.manual_seed(int(seed))
        yield
