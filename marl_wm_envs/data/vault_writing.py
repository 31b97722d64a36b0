"""Writes a Vault with OG-MARL's fields, which flashbax reads. It needs tensorstore and no JAX."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import PathLike, expanded, new_folder
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.data.headers import HEADER_KEY, header_of
from marl_wm_envs.data.vault import ALIVE, MARK_KEYS, MASKS, METADATA, STATE, key_value_store

VERSION, TIME_AXIS = 1.2, 10**13  # flashbax's. It appends along an axis that is declared this long.
CHUNK_BYTES = 2**20


def write(path: PathLike, data: Episodes, metadata: Mapping[str, Any]) -> None:
    tensorstore, fields = require("tensorstore", "vault"), _fields(data)
    notes = {
        "version": VERSION,
        "structure_shape": _nested({name: str((1, *array.shape)) for name, array in fields.items()}),
        "structure_dtype": _nested({name: array.dtype.name for name, array in fields.items()}),
        HEADER_KEY: header_of(data.spec, metadata),
    }
    with new_folder(expanded(path)) as folder:

        def created(key: str, dtype: np.dtype, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Any:
            layout = {"chunks": chunk, "compressor": {"id": "gzip", "level": 1}}
            spec: dict[str, Any] = {
                "driver": "zarr",
                "kvstore": key_value_store(folder) | {"path": key},
                "metadata": layout,
            }
            spec["store_data_equal_to_fill_value"] = True  # a reader takes a missing chunk for damage
            return tensorstore.open(spec, create=True, dtype=dtype, shape=shape).result()

        for name, array in fields.items():
            rows, rest = int(np.clip(CHUNK_BYTES // array[0].nbytes, 1, len(array))), array.shape[1:]
            created(f"{name}.", array.dtype, (1, TIME_AXIS, *rest), (1, rows, *rest))[0, : len(array)] = array
        created("vault_index", np.dtype(np.int32), (1,), (1,))[0] = data.n_transitions
        (folder / METADATA).write_text(json.dumps(notes), encoding="utf-8")


def _fields(data: Episodes) -> dict[str, np.ndarray]:
    """[steps, ...]. An agent that has left keeps its flag, so that all have one at an episode's end."""
    now, steps = data.step_frames, np.arange(data.n_transitions)[:, None]
    acting, first = data.alive[now], data.first_steps[data.step_episodes, None]
    last_acted = np.maximum.accumulate(np.where(acting, steps, -1), 0)
    terminals, truncations = (
        np.take_along_axis(flags, last_acted.clip(0), 0) & (last_acted >= first)
        for flags in (data.terminated, data.truncated & ~data.terminated)
    )
    ends = data.first_steps + data.lengths - 1
    terminals[ends] |= data.team_ended[ends, None] & ~truncations[ends]
    truncations[ends] |= ~terminals[ends]
    return {
        "observations": data.observations[now],
        "actions": data.actions.astype(np.int32) if data.actions.ndim == 2 else data.actions,
        "rewards": data.rewards,
        "terminals": terminals.astype(np.float32),
        "truncations": truncations.astype(np.float32),
        STATE: data.states[now],
        ALIVE: acting,
        **({MASKS: data.masks[now].astype(np.float32)} if data.masks.size else {}),
        **{key: marks for mark, key in MARK_KEYS.items() if (marks := getattr(data, mark)) is not None},
    }


def _nested(by_name: Mapping[str, str]) -> dict[str, Any]:
    infos = {name.removeprefix("infos."): value for name, value in by_name.items() if name.startswith("infos.")}
    return {name: value for name, value in by_name.items() if "." not in name} | {"infos": infos}
