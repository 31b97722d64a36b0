"""Which code made a result. The version alone does not say, between two releases."""

import hashlib
import json
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

from marl_wm_envs.core.registry import PACKAGES

CHECKOUT = Path(__file__).parents[2]


@cache
def source_hash() -> str:
    """Of both packages' code. Unlike a commit, it stays the same when only the manual or the tests change."""
    digest = hashlib.sha256()
    for spec in filter(None, map(find_spec, PACKAGES)):
        folder = Path(str(spec.origin)).parent
        for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*")):
            if name.endswith((".py", ".c")):
                digest.update(f"{name}\0{(folder / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:12]


@cache
def commit() -> str | None:
    """That of a checkout, with -dirty if it was edited, or of an install from a git URL. None for a wheel."""
    with suppress(OSError, subprocess.SubprocessError, PackageNotFoundError, KeyError):
        if (CHECKOUT / ".git").exists():
            edited = _git("status", "--porcelain", "--untracked-files=no")
            return _git("rev-parse", "--short=12", "HEAD") + "-dirty" * bool(edited)
        return json.loads(distribution("marl-wm-envs").read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"]
    return None


def _git(*arguments: str) -> str:
    """It takes no lock, since a run that is killed would leave the user's checkout locked."""
    command = ["git", "--no-optional-locks", "-C", str(CHECKOUT), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def stamp() -> dict[str, str | None]:
    return {"commit": commit(), "source": source_hash()}
