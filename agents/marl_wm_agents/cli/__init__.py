"""The `marl-wm` command: a thin layer over the library's calls."""

from marl_wm_agents.cli.parsing import main

__all__ = ["main"]
