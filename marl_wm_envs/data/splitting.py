"""Which episodes are held out."""

import numpy as np
import scipy

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.data.repeats import copy_groups, shared_parts


def split_episodes(data: Episodes, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Two masks [episodes]: those to train on, and about `share` to hold out. Blocks and copies stay together.

    Windows that overlap in one long chain cannot be parted cleanly. Those across the cut are on neither side.
    """
    blocks = np.unique(data.blocks, return_inverse=True)[1]
    if (count := int(blocks.max()) + 1) < 2:
        raise DataError("one episode cannot be split: log more, or pass a shorter horizon when you read it")
    wanted, rng = int(np.clip(round(share * count), 1, count - 1)), np.random.default_rng(seed)
    episodes, parts = shared_parts(data)
    nodes = count + parts.max(initial=-1) + 1
    links = scipy.sparse.csr_matrix((np.ones(len(parts)), (blocks[episodes], count + parts)), (nodes, nodes))
    groups = scipy.sparse.csgraph.connected_components(links, directed=False)[1][:count]
    held = _whole_groups(groups, wanted, rng)
    if held.sum() >= 0.7 * wanted:
        return ~held[blocks], held[blocks]

    start = rng.choice(np.flatnonzero(~held))
    near = scipy.sparse.csgraph.breadth_first_order(links, start, directed=False, return_predecessors=False)
    held[near[near < count][: wanted - held.sum()]] = True
    held, copies = held[blocks], copy_groups(data)[0]
    touching = np.isin(parts, parts[np.isin(copies[episodes], copies[held])])
    training = ~held & ~np.isin(copies, copies[episodes[touching]])
    # Where little would be left to learn from, the episodes are all alike by their nature.
    return (training if 4 * training.sum() > (~held).sum() else ~held), held


def _whole_groups(groups: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """[blocks]: true for about `wanted`, in random whole `groups` [blocks]. Too large ones are passed over."""
    sizes = np.bincount(groups)
    drawn = rng.choice(len(sizes), max(1, round(wanted * len(sizes) / len(groups))), replace=False)
    most, total, taken = min(wanted + max(wanted // 4, 2), len(groups) - 1), 0, []
    for group in np.append(drawn, rng.permutation(np.setdiff1d(np.arange(len(sizes)), drawn))):
        if total < wanted and total + sizes[group] <= most:
            taken.append(group)
            total += sizes[group]
    return np.isin(groups, taken)
