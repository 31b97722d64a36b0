"""What reading and writing HDF5 files needs beyond h5py."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py

from marl_wm_envs.core.errors import FileFormatError


class QuietFile(io.FileIO):
    """A new file that keeps a failure to write for `check`.

    HDF5 cannot close a file after a write has failed. It tries again for every object, with a traceback each time.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return 0

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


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
