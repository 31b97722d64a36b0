"""Our HDF5 format, and the choice of reader for a file."""

import json
from collections.abc import Mapping
from typing import Any

import h5py

from marl_wm_envs.core.errors import DataError, FileFormatError, MarlWmError
from marl_wm_envs.core.files import PathLike, atomic_path, check_version, checksum, existing_file
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data import pymarl
from marl_wm_envs.data.episodes import PER_EPISODE, PER_FRAME, PER_STEP, Episodes
from marl_wm_envs.data.hdf5 import open_arrays

FORMAT = "marl-wm-envs dataset"
VERSION = 1


def write(path: PathLike, episodes: Episodes, metadata: Mapping[str, Any]) -> None:
    header = json.dumps({"spec": episodes.spec.to_dict(), "metadata": dict(metadata)})
    with atomic_path(path) as scratch, h5py.File(scratch, "w") as file:
        file.attrs.update(
            format=FORMAT, format_version=VERSION, header=header, checksum=checksum(header, episodes.arrays())
        )
        for name, array in episodes.arrays().items():
            file.create_dataset(name, data=array, compression="gzip" if array.size else None)


def read(path: PathLike, task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset."""
    existing_file(path)
    try:
        with h5py.File(path, "r") as file:
            if file.attrs.get("format") == FORMAT:
                return _read_ours(path, file, task)
            if all(name in list(file) for name in pymarl.REQUIRED):
                return pymarl.read(path, file, task)
            raise FileFormatError(
                f"{path} is neither one of our datasets nor PyMARL's: it holds {list(file)[:12]}, "
                f"and PyMARL's hold {list(pymarl.REQUIRED)}"
            )
    except (MarlWmError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise FileFormatError(f"{path} is cut off, damaged or not an HDF5 dataset: {error}") from error


def _read_ours(path: PathLike, file: h5py.File, task: TaskSpec | None) -> dict[str, Any]:
    check_version(path, int(file.attrs["format_version"]), VERSION)
    arrays = {name: array[()] for name, array in open_arrays(path, file, PER_FRAME + PER_STEP + PER_EPISODE).items()}
    if checksum(str(file.attrs["header"]), arrays) != file.attrs["checksum"]:
        raise FileFormatError(f"{path} is damaged: its content does not match its checksum")
    header = json.loads(file.attrs["header"])
    spec = TaskSpec.from_dict(header["spec"])
    if task is not None and task.describe_shapes() != spec.describe_shapes():
        raise DataError(f"{path} has {spec.describe_shapes()}, but {task.name} has {task.describe_shapes()}")
    return {"spec": task or spec, "metadata": header["metadata"], **arrays}
