"""Where tensors live, and where their randomness comes from."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from marl_wm_envs.core.errors import ConfigError, check_counts

Device = str | torch.device | None
LEAST_BF16_WIDTH = 128  # narrower networks wait on memory and on launches, so rounding would buy them nothing
AMPERE = 8


def pick_device(device: Device) -> torch.device:
    """The named device; by default CUDA if there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ConfigError(f"unknown device {device!r}: use 'cpu' or 'cuda'") from error
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device {device!r} was asked for, but torch finds {torch.cuda.device_count()} GPUs here")
    return chosen


def halved_precision(device: torch.device, width: int) -> AbstractContextManager[object]:
    """bfloat16 products for a wide network on a GPU that has them."""
    if device.type != "cuda" or width < LEAST_BF16_WIDTH or torch.cuda.get_device_capability(device)[0] < AMPERE:
        return nullcontext()
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)  # a graph would replay stale cached weights


def own_streams(device: torch.device) -> AbstractContextManager[None]:
    """Whatever the block draws, the random streams go on after it as they were before."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run a block on its own random streams, and leave the caller's as they were."""
    check_counts(0, seed=seed)
    with own_streams(device):
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(int(seed))
        yield
