"""Which episodes are held out."""

import numpy as np

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.data.episodes import Episodes


def held_out_episodes(data: Episodes, share: float, seed: int) -> np.ndarray:
    """[episodes]: true for about `share` of them."""
    blocks = np.unique(data.blocks)
    if len(blocks) < 2:
        raise DataError("one episode cannot be split: log more, or cut it with from_arrays(..., horizon=...)")
    count = int(np.clip(round(share * len(blocks)), 1, len(blocks) - 1))
    return np.isin(data.blocks, np.random.default_rng(seed).choice(blocks, count, replace=False))
