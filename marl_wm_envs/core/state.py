"""Reads the `state()` of other people's environments, where it is optional and little tested."""

import warnings
from typing import Any

from pettingzoo import ParallelEnv

from marl_wm_envs.core.errors import MarlWmError, StateWarning

JOINED = "the observations joined stand in for the state"


def state_or_none(env: ParallelEnv, remedy: str = JOINED, optional: bool = True) -> Any:
    """None if asking for it fails. That goes unremarked only if the state is `optional`, and `env` has none."""
    try:
        return env.state()
    except (MarlWmError, MemoryError):
        raise
    except Exception as error:
        if not (optional and isinstance(error, NotImplementedError | AttributeError)):
            warnings.warn(f"state() raised {error!r}, so {remedy}", StateWarning, stacklevel=1)
        return None


class HeldState:
    """The state of a running `env` that has one. While `state()` fails, this is the last that it gave."""

    def __init__(self, env: ParallelEnv) -> None:
        self.env, self._last = env, None
        self._exists: bool | None = None

    def begin(self) -> bool:
        """Call it after each reset. The first decides whether there is a state, so that its reader keeps one form."""
        if self._exists is None:
            self._last = state_or_none(self.env)
            self._exists = self._last is not None
        elif self._exists:
            self()
        return self._exists

    def __call__(self) -> Any:
        if (state := state_or_none(self.env, "the last state that it gave stands in", optional=False)) is not None:
            self._last = state
        return self.env.state() if self._last is None else self._last
