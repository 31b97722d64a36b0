"""Loads seeded corruptions of one file under a cap on memory and time, and prints what became of each.

Run as `corrupting.py FILE FOLDER CASES`. It is a process of its own, because a parser in C can crash or hang.
"""

import faulthandler
import hashlib
import json
import os
import pickle
import resource
import shutil
import sys
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from marl_wm_agents import load_agent
from marl_wm_envs import Dataset, MarlWmError, WorldModel
from marl_wm_envs.core.files import checksum

SPARE_BYTES, SECONDS = 2**30, 30
ODD_VALUES = [None, -1, 0, 2**31, 10**12, 1e308, 0.5, "", "__import__('os')", [], [[]], {}, True, ["a"] * 3]


def damaged(content, rng):
    """As a disk or a transfer does it."""
    content, kind, length = bytearray(content), rng.integers(8), int(rng.choice([1, 2, 4, 8, 64, 512]))
    at = int(rng.integers(min(len(content), rng.choice([256, 8192, len(content), len(content)]))))
    if kind < 2:
        for place in [at, *rng.integers(len(content), size=4 * kind)]:
            content[place] ^= 1 << rng.integers(8)
    elif kind < 5:
        content[at : at + length] = (rng.bytes(length), bytes(length), b"\xff" * length)[kind - 2]
    elif kind == 5:
        content[at : at + length] = content[(other := rng.integers(len(content))) : other + length]
    elif kind == 6:
        content[at : at + length * rng.integers(2)] = rng.bytes(length * rng.integers(2))
    else:
        del content[at:]
    return bytes(content)


def altered(value, rng):
    """JSON with one part dropped or replaced."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    key = (list(value) if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = altered(value[key], rng)
    return value


def forge(source, target, rng):
    """A well-formed file with a true checksum, whose parts do not fit together."""
    if source.suffix == ".h5":
        with h5py.File(source) as file:
            facts, arrays = dict(file.attrs), {name: file[name][()] for name in file}
        facts = {key: value.decode() if isinstance(value, bytes) else value for key, value in facts.items()}
    else:
        with safe_open(source, "np") as file:
            facts, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if rng.random() < 0.7:
        facts["header"] = json.dumps(altered(json.loads(facts["header"]), rng))
    else:
        array = arrays.pop(name := sorted(arrays)[rng.integers(len(arrays))])
        others = np.zeros(0), np.atleast_1d(array)[1:], array[None], array.astype(np.int8), np.full(array.shape, 2**40)
        if (choice := rng.integers(len(others) + 1)) < len(others):
            arrays[name] = np.ascontiguousarray(others[choice])
    facts["checksum"] = checksum(facts["header"], arrays)
    if source.suffix != ".h5":
        return save_file(arrays, target, facts)
    with h5py.File(target, "w") as file:
        file.attrs.update(facts)
        file.update(arrays)


def point_outside(source, target, other, rng):
    """Opening `other`, a pipe that nobody writes to, would hang."""
    shutil.copy(source, target)
    with h5py.File(target, "r+") as file:
        array, kind = file.pop(name := sorted(file)[rng.integers(len(file))]), rng.integers(4)
        if kind < 2:
            file["far"] = h5py.ExternalLink(str(other), "x")
            file[name] = h5py.SoftLink("/far") if kind else h5py.ExternalLink(str(other), "x")
        elif kind == 2:
            file.create_dataset(name, array.shape, array.dtype, external=[(str(other), 0, h5py.h5f.UNLIMITED)])
        else:
            (layout := h5py.VirtualLayout(array.shape, array.dtype))[:] = h5py.VirtualSource(
                str(other), "x", array.shape
            )
            file.create_virtual_dataset(name, layout)


class Payload:
    def __reduce__(self):
        return os._exit, (3,)


def fingerprint(loaded, scratch):
    if isinstance(loaded, Dataset):
        return checksum(json.dumps([loaded.spec.to_dict(), loaded.metadata]), loaded.arrays())
    loaded.save(scratch)
    with safe_open(scratch, "np") as file:
        return hashlib.sha256(file.metadata()["checksum"].encode()).hexdigest()


def main(source, folder, cases):
    load = Dataset.load if source.suffix == ".h5" else WorldModel.load if source.stem == "model" else load_agent
    target, pipe, scratch = folder / source.name, folder / "pipe", folder / "saved"
    os.mkfifo(pipe)
    original, content, outcomes, loading = fingerprint(load(source), scratch), source.read_bytes(), Counter(), []

    def watch(event, arguments):
        opens = event == "open" and not str(arguments[0]).startswith((str(target), "/sys/fs/cgroup", sys.prefix))
        runs = event.startswith(("pickle.", "subprocess.", "os.system", "os.exec", "socket."))
        if loading and (runs or (opens and not str(arguments[0]).endswith((".py", ".pyc")))):
            outcomes[f"case {loading[0]}: {event} {arguments[0]}"] += 1

    sys.addaudithook(watch)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for case in cases:
        rng, forged = np.random.default_rng(case), case % 5 == 1
        print(case, file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        target.unlink(missing_ok=True)
        if forged:
            forge(source, target, rng)
        elif case % 50 == 2 and source.suffix == ".h5":
            point_outside(source, target, pipe, rng)
        else:
            target.write_bytes(damaged(content, rng) if case else pickle.dumps(Payload()))
        try:
            loading.append(case)
            loaded = load(target)
            loading.clear()
            whole = forged or fingerprint(loaded, scratch) == original
            outcomes["loaded" if whole else f"case {case}: silently changed"] += 1
        except MarlWmError:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes[f"case {case}: {error!r:.150}"] += 1
        loading.clear()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), range(*map(int, sys.argv[3:])))
