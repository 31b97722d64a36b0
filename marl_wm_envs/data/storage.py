"""Our HDF5 format, and the choice of reader for a file."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from marl_wm_envs.core.errors import FileFormatError, MarlWmError, is_out_of_memory
from marl_wm_envs.core.files import PathLike, atomic_path, check_fits_memory, check_version, checksum, existing_file
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data import minari_reading, pymarl, vault
from marl_wm_envs.data.episodes import MARKS, PER_EPISODE, PER_FRAME, PER_STEP, Episodes
from marl_wm_envs.data.hdf5 import QuietFile, open_arrays
from marl_wm_envs.data.headers import header_of, parsed_header
from marl_wm_envs.data.reading import PEAK_WHILE_READING, adopted, block_rows, blocks, row_bytes

FORMAT = "marl-wm-envs dataset"
VERSION = 2
CHUNK_BYTES = 2**19
TABLES = (".csv", ".tsv", ".txt", ".parquet", ".pq")


def write(path: PathLike, episodes: Episodes, metadata: Mapping[str, Any]) -> None:
    header = header_of(episodes.spec, metadata)
    texts = {"format": FORMAT, "header": header, "checksum": checksum(header, episodes.arrays())}
    with atomic_path(path) as scratch, QuietFile(scratch) as target:
        # HDF5 checks its structures from 1.10 on, but not the heap of variable-length strings: damage there hangs it.
        with h5py.File(target, "w", libver=("v110", "v110")) as file:
            file.attrs.update({name: np.bytes_(text) for name, text in texts.items()}, format_version=VERSION)
            for name, array in episodes.arrays().items():
                _write_array(file, name, array, target)
        target.check()


def _write_array(file: h5py.File, name: str, array: np.ndarray, target: QuietFile) -> None:
    # Whole rows in a chunk, so that reading needs no reshuffling. Higher levels save little and take long.
    chunk = int(np.clip(CHUNK_BYTES // max(1, array[0].nbytes), 1, len(array)))
    packing = {"compression": "gzip", "compression_opts": 1, "chunks": (chunk, *array.shape[1:])}
    stored = file.create_dataset(name, shape=array.shape, dtype=array.dtype, **(packing if array.size else {}))
    for rows in blocks(len(array) if array.size else 0, block_rows(array[0].nbytes, chunk)):
        stored[rows] = array[rows]
        target.check()


def is_table(path: PathLike) -> bool:
    return Path(path).suffix.lower() in TABLES and not h5py.is_hdf5(path)


def read(path: PathLike, task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset."""
    if is_table(path) and existing_file(path):
        raise FileFormatError(f"{path} is a table: read it with Dataset.from_table")
    if (folder := vault.find(Path(path))) is not None:
        return vault.read(folder, task)
    if (folder := minari_reading.find(Path(path))) is not None:
        return minari_reading.read(folder, task)
    with ExitStack() as opened:
        files = []
        for part in _parts(Path(path)):
            with _blaming(part):
                files.append(opened.enter_context(h5py.File(part, "r")))
        with _blaming(path):
            if len(files) == 1 and _text(files[0], "format") == FORMAT:
                return _read_ours(path, files[0], task)
            for file in files:
                if not set(pymarl.REQUIRED) <= set(file):
                    raise FileFormatError(
                        f"{file.filename} is neither one of our datasets nor PyMARL's: it holds {list(file)[:12]}, "
                        f"and PyMARL's hold {list(pymarl.REQUIRED)}"
                    )
            return pymarl.read(path, files, task)


def _text(file: h5py.File, name: str) -> str:
    return np.asarray(file.attrs.get(name, "")).astype(str).item()


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [existing_file(path)]
    if not (parts := sorted(path.glob("part_*.h5"), key=lambda part: (len(part.name), part.name))):
        raise FileFormatError(
            f"{path} is a folder without PyMARL's part_<number>.h5, a Vault or Minari's data: name a file"
        )
    return parts


@contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (MarlWmError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        if is_out_of_memory(error) or "memory allocation failed" in str(error):
            raise MemoryError from error
        raise FileFormatError(f"{path} is cut off, damaged or not an HDF5 dataset: {error}") from error


def _read_ours(path: PathLike, file: h5py.File, task: TaskSpec | None) -> dict[str, Any]:
    check_version(path, int(file.attrs["format_version"]), VERSION)
    handles = open_arrays(file, PER_FRAME + PER_STEP + PER_EPISODE + tuple(name for name in MARKS if name in file))
    check_fits_memory(path, sum(row_bytes(array.shape, array.dtype) for array in handles.values()), PEAK_WHILE_READING)
    arrays = {name: handle[()] for name, handle in handles.items()}
    if checksum(text := _text(file, "header"), arrays) != _text(file, "checksum"):
        raise FileFormatError(f"{path} is damaged: its content does not match its checksum")
    spec, metadata = parsed_header(text)
    return {"spec": adopted(path, spec, task, int(arrays["lengths"].max())), "metadata": metadata, **arrays}
