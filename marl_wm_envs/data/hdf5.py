"""What the readers of HDF5 files share."""

from collections.abc import Sequence

import h5py

from marl_wm_envs.core.errors import FileFormatError


def open_arrays(file: h5py.File, names: Sequence[str]) -> dict[str, h5py.Dataset]:
    """Unread handles, once it is known that they are numbers and lie in the file."""
    return {name: _open_array(file, name) for name in names}


def _open_array(file: h5py.File, name: str) -> h5py.Dataset:
    array = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external:
        raise FileFormatError(f"{file.filename}: {name} is missing, or points outside the file")
    if array.dtype.kind not in "biuf" or not array.shape:
        raise FileFormatError(f"{file.filename}: {name} is not an array of numbers")
    return array
