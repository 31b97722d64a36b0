"""One safetensors file with JSON metadata, for models and agents."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from marl_wm_envs.core.errors import FileFormatError, MarlWmError
from marl_wm_envs.core.files import PathLike, atomic_path, check_fits_memory, check_version, checksum, existing_file
from marl_wm_envs.core.memory import memory_errors
from marl_wm_envs.nn.generators import own_streams
from marl_wm_envs.nn.settings import own_settings

VERSION = 2


def write(path: PathLike, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps(header, default=lambda number: number.item())
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    metadata = {"format": kind, "format_version": str(VERSION), "header": text, "checksum": checksum(text, arrays)}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(arrays, metadata))


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Yield the header and the tensors, on the CPU. What does not fit together in the block is the file's fault."""
    check_fits_memory(path, existing_file(path).stat().st_size)
    try:
        with memory_errors(), safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("format")) != kind:
                known = str(found).startswith("marl-wm-envs")
                raise FileFormatError(f"{path} is not a {kind}" + (f" but a {found}" if known else ""))
            check_version(path, int(metadata["format_version"]), VERSION)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if checksum(metadata["header"], arrays) != metadata["checksum"]:
            raise FileFormatError(f"{path} is damaged: its content does not match its checksum")
        # Building a network draws weights that the file then replaces.
        with own_streams(torch.device("cpu")), own_settings(), memory_errors():
            yield json.loads(metadata["header"]), {name: torch.from_numpy(array) for name, array in arrays.items()}
    except MarlWmError:
        raise
    except (SafetensorError, LookupError, AttributeError, ValueError, TypeError, RuntimeError) as error:
        raise FileFormatError(f"{path} is cut off, damaged or not a {kind}: {error}") from error
