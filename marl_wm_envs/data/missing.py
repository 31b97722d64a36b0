"""The steps from which a potential may learn."""

from marl_wm_envs.data.wild import tame_steps as usable_steps
from marl_wm_envs.data.wild import without_wild_steps as usable

__all__ = ["usable", "usable_steps"]
