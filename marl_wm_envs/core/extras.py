"""Imports what only an extra installs."""

import io
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from marl_wm_envs.core.errors import MissingDependencyError


def missing_extra(package: str, extra: str) -> MissingDependencyError:
    return MissingDependencyError(f"this needs {package}: pip install 'marl-wm-envs[{extra}]'")


def require(module: str, extra: str) -> ModuleType:
    """The module. Simulators print notices on import, and jaxmarl would leave a notebook's output streams replaced."""
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return import_module(module)
    except ImportError as error:
        raise missing_extra(module.partition(".")[0], extra) from error


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
