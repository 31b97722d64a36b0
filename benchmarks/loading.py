"""Times the loading of a million transitions of SMAC 8m's size from each format, and measures its peak memory."""

import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorstore

from marl_wm_envs import Dataset

TASK, AGENTS, FEATURES, STATE, ACTIONS, LIMIT = "smac/8m", 8, 80, 168, 14, 120
PARTS, EPISODES, MEAN_LENGTH = 20, 1250, 40  # a third of the limit, so that most of a PyMARL file is padding


def part() -> dict[str, np.ndarray]:
    """PyMARL's padded arrays. A third of the features are noise, which compresses worse than real logs do."""
    rng = np.random.default_rng(0)
    lengths = MEAN_LENGTH + np.tile([-20, -10, 0, 10, 20], EPISODES // 5)
    filled = np.arange(LIMIT + 1) <= lengths[:, None]

    def noise(*shape: int) -> np.ndarray:
        values = np.zeros((*filled.shape, *shape), np.float32)
        values[filled, ..., ::3] = rng.random(values[filled, ..., ::3].shape, np.float32)
        return values

    return {
        "obs": noise(AGENTS, FEATURES),
        "state": noise(STATE),
        "actions": rng.integers(ACTIONS, size=(*filled.shape, AGENTS, 1)) * filled[..., None, None],
        "avail_actions": np.ones((AGENTS, ACTIONS), np.int32) * filled[..., None, None],
        "reward": noise(1),
        "terminated": (np.arange(LIMIT + 1) == lengths[:, None] - 1)[..., None].astype(np.uint8),
        "filled": filled[..., None].astype(np.int64),
    }


def write_files(folder: Path) -> None:
    (folder / "PyMARL parts").mkdir()
    with h5py.File(first := folder / "PyMARL parts/part_0.h5", "w") as file:
        for name, array in part().items():
            file.create_dataset(name, data=array, compression="gzip", compression_opts=1)
    for index in range(1, PARTS):
        first.with_name(f"part_{index}.h5").hardlink_to(first)
    data = Dataset.join([Dataset.load(first, TASK)] * PARTS)
    data.save(folder / "Ours")

    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/Vault/"}}
    frames = {"observations.": data.observations, "infos.state.": data.states, "infos.legals.": data.masks}
    steps = {"actions.": data.actions, "rewards.": data.rewards, "terminals.": data.terminated}
    for key, array in (frames | steps | {"truncations.": data.truncated}).items():
        chunks = (1, 2**20 // array[0].size, *array.shape[1:])
        metadata = {"chunks": chunks, "compressor": {"id": "gzip", "level": 1}}
        spec = {"driver": "zarr", "kvstore": base | {"path": key}, "metadata": metadata}
        store = tensorstore.open(spec, create=True, shape=(1, 10**13, *array.shape[1:]), dtype=np.float32).result()
        store[0, : data.n_transitions] = (array[data.step_frames] if key in frames else array).astype("f", copy=False)
    index = {"driver": "zarr", "kvstore": base | {"path": "vault_index"}}
    tensorstore.open(index, create=True, shape=(1,), dtype=np.int32).result()[0] = data.n_transitions


def load(path: Path) -> str:
    began = time.perf_counter()
    data = Dataset.load(path, TASK)
    seconds, size = time.perf_counter() - began, sum(array.nbytes for array in data.arrays().values())
    # Linux's high-water mark of this process. getrusage would also count the parent's.
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / size
    met = "yes" if seconds < 60 and peak <= 1.5 else "**no**"
    return f"| {path.name} | {data.n_transitions:,} | {size / 1e9:.2f} | {seconds:.0f} | {peak:.2f} | {met} |"


def in_a_fresh_process(function: Callable[[Path], Any], path: Path) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, path).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        in_a_fresh_process(write_files, Path(folder))
        print("| Format | Transitions | Arrays, GB | Seconds | Peak memory over the arrays | Under 60 s and 1.5 |")
        print("| --- " * 6 + "|")
        for path in sorted(Path(folder).iterdir()):
            print(in_a_fresh_process(load, path), flush=True)


if __name__ == "__main__":
    main()
