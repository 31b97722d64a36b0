"""For tests of what a run leaves on the disk."""

from pathlib import Path


def contents(folder):
    """The bytes of each file, by its path within `folder`."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
