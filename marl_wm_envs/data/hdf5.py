"""What the readers of HDF5 files share."""

import math
from collections.abc import Sequence
from dataclasses import replace

import h5py

from marl_wm_envs.core.errors import DataError, FileFormatError
from marl_wm_envs.core.files import PathLike, check_fits_memory
from marl_wm_envs.core.spec import TaskSpec

COPIES_WHILE_READING = 3


def open_arrays(path: PathLike, files: Sequence[h5py.File], names: Sequence[str]) -> list[dict[str, h5py.Dataset]]:
    """Each file's unread handles, once it is known that they are numbers, lie in it and together fit in memory."""
    opened = [{name: _open_array(file, name) for name in names} for file in files]
    claimed = sum(math.prod(array.shape) * array.dtype.itemsize for arrays in opened for array in arrays.values())
    check_fits_memory(path, claimed, COPIES_WHILE_READING)
    return opened


def _open_array(file: h5py.File, name: str) -> h5py.Dataset:
    array = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external:
        raise FileFormatError(f"{file.filename}: {name} is missing, or points outside the file")
    if array.dtype.kind not in "biuf" or not array.shape:
        raise FileFormatError(f"{file.filename}: {name} is not an array of numbers")
    return array


def adopted(path: PathLike, found: TaskSpec, task: TaskSpec | None, longest: int) -> TaskSpec:
    """The `task` that the caller named in place of the spec `found` in the file, keeping what only the file knows."""
    if task is None:
        return found
    if task.describe_shapes() != found.describe_shapes():
        raise DataError(f"{path} has {found.describe_shapes()}, but {task.name} has {task.describe_shapes()}")
    return replace(task, horizon=max(task.horizon, longest), state_is_observations=found.state_is_observations)
