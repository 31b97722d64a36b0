"""Opens arrays in an HDF5 file that nobody has vouched for."""

import math
from collections.abc import Iterable

import h5py

from marl_wm_envs.core.errors import FileFormatError
from marl_wm_envs.core.files import PathLike, check_fits_memory


def open_arrays(path: PathLike, file: h5py.File, names: Iterable[str]) -> dict[str, h5py.Dataset]:
    """Unread handles, once it is known that they are numbers, lie in this file and fit in memory."""
    arrays = {}
    for name in names:
        array = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
        if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external:
            raise FileFormatError(f"{path}: {name} is missing, or points outside the file")
        if array.dtype.kind not in "biuf" or not array.shape:
            raise FileFormatError(f"{path}: {name} is not an array of numbers")
        arrays[name] = array
    check_fits_memory(path, sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values()))
    return arrays
