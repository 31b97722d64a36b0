"""Makes tensor functions faster. The library uses two wrappers from here, and would only be slower without them."""

from marl_wm_envs._accelerate.cuda_graphs import Captured
from marl_wm_envs._accelerate.fusion.fused import Fused

__all__ = ["Captured", "Fused"]
