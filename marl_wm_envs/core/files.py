"""What dataset files and checkpoints share: atomic writes, versions, checksums and the memory limit."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from marl_wm_envs.core.errors import FileFormatError

PathLike = str | os.PathLike[str]


def expanded(path: PathLike) -> Path:
    """As in a shell, `~name` stays as it is where there is no such user."""
    return Path(os.path.expanduser(path))


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """A failure in the block names `path`. The system's own error names a scratch file, or none on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(path):
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(target)
    finally:
        with suppress(OSError):  # which would hide the cause
            scratch.unlink()


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` only if the block finishes. Nothing that is there is replaced."""
    if (target := Path(path).resolve()).exists():
        raise FileExistsError(f"{path} exists already: delete it, or choose another name")
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(path):
            scratch.mkdir(parents=True)
            yield scratch
            scratch.rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replace all the files, or none if one cannot be written."""
    with ExitStack() as stack:
        for path, content in contents.items():
            stack.enter_context(atomic_path(path)).write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from error


def existing_file(path: PathLike) -> Path:
    if Path(path).is_dir():
        raise FileFormatError(f"{path} is a folder, not a file")
    if not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist")
    return Path(path)


def check_version(path: PathLike, found: int, supported: int) -> None:
    if found > supported:
        raise FileFormatError(
            f"{path} has format version {found}, newer than the {supported} that this release reads: "
            "upgrade marl-wm-envs"
        )


def memory_bytes() -> int:
    """Physical memory, or the container's limit where that is lower."""
    if not hasattr(os, "sysconf"):  # Windows refuses an oversized allocation by itself
        return 2**63
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    files = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def check_fits_memory(path: PathLike, claimed: int, copies: float = 1) -> None:
    """Refuse a file whose `claimed` bytes do not fit, given how many `copies` of them reading holds at once."""
    if claimed * copies > memory_bytes():
        raise FileFormatError(
            f"{path} claims {claimed / 2**30:,.1f} GiB of arrays: reading them takes more than the "
            f"{memory_bytes() / 2**30:,.1f} GiB of memory here"
        )


def checksum(header: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
