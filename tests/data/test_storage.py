import errno
import pickle
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

from marl_wm_envs import ConfigError, DataError, Dataset, FileFormatError, make, record
from toys import TOYS, Drift


@pytest.fixture
def saved(tmp_path):
    record(Drift(), episodes=3).save(path := tmp_path / "logs.h5")
    return path


def shift():
    return Dataset.from_arrays(observations=np.ones((50, 2, 1)), actions=np.ones((50, 2)), rewards=np.arange(50))


def wide_battle():
    """Its header is far over the 64 KiB that an attribute can hold in HDF5's oldest format."""
    arrays = {"observations": np.zeros((1, 27, 285)), "actions": np.zeros((1, 27)), "states": np.zeros((1, 1170))}
    return Dataset.from_arrays(**arrays, rewards=[0], task="smac/27m_vs_30m")


@pytest.mark.parametrize("source", [*TOYS, lambda: make("lbf/6x6-2p-1f-coop"), shift, wide_battle])
def test_everything_survives_a_file(source, tmp_path):
    data = made if isinstance(made := source(), Dataset) else record(made, episodes=4)
    replace(data, metadata={"noise": np.float32(0.5), "by": ["ü"]}).save(path := str(tmp_path / "new" / "logs.h5"))
    again = Dataset.load(path)
    assert again.spec == data.spec and again.metadata == {"noise": 0.5, "by": ["ü"]}
    for name, array in data.arrays().items():
        np.testing.assert_array_equal(again.arrays()[name], array, strict=True)


def test_the_file_is_plain_hdf5_with_a_version_and_final_observations(saved):
    with h5py.File(saved) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == (b"marl-wm-envs dataset", 2)
        assert file["observations"].shape == (33, 2, 2) and file["terminated"].shape == file["truncated"].shape == (
            30,
            2,
        )


def test_a_named_task_replaces_the_spec_but_not_what_only_the_file_knows(saved):
    spec = Dataset.load(saved).spec
    other = replace(spec, name="mine", horizon=5, state_is_observations=False)
    assert Dataset.load(saved, task=other).spec == replace(spec, name="mine")
    with pytest.raises(DataError, match=r"has observations \[2, 2\].* but cn/2 has observations \[12, 12\]"):
        Dataset.load(saved, task="cn/2")


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, OSError])
def test_an_interrupted_save_leaves_the_old_file_whole(saved, monkeypatch, interruption):
    old, create = saved.read_bytes(), h5py.Group.create_dataset

    def fail_halfway(group, name, **options):
        if name == "rewards":
            raise interruption
        return create(group, name, **options)

    monkeypatch.setattr(h5py.Group, "create_dataset", fail_halfway)
    with pytest.raises(interruption):
        shift().save(saved)
    assert saved.read_bytes() == old and list(saved.parent.iterdir()) == [saved]


def test_metadata_that_json_cannot_hold_is_refused(saved):
    with pytest.raises(ConfigError, match=r"metadata must be plain data .* not set"):
        replace(shift(), metadata={"tags": {1}}).save(saved)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cut_off_file_is_refused(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with pytest.raises(FileFormatError, match=r"logs\.h5 is cut off"):
        Dataset.load(saved)


@pytest.mark.parametrize("content", [b"step,reward\n0,1\n", pickle.dumps({"observations": [1]})], ids=["csv", "pickle"])
def test_a_file_of_another_kind_is_refused(saved, content):
    saved.write_bytes(content)
    with pytest.raises(FileFormatError, match="not an HDF5 dataset"):
        Dataset.load(saved)


def test_a_foreign_hdf5_file_is_refused_with_what_it_holds(saved):
    with h5py.File(saved, "w") as file:
        file["temperatures"] = [1, 2]
    with pytest.raises(FileFormatError, match=r"neither one of our datasets nor PyMARL's: it holds \['temperatures'\]"):
        Dataset.load(saved)


def test_a_missing_file_and_a_folder_are_named(saved):
    with pytest.raises(FileNotFoundError, match=r"other\.h5 does not exist"):
        Dataset.load(saved.with_name("other.h5"))
    with pytest.raises(FileFormatError, match="is a folder without"):
        Dataset.load(saved.parent)


def test_a_newer_version_is_refused_before_its_arrays_are_looked_for(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 3
        del file["observations"]
    with pytest.raises(FileFormatError, match=r"format version 3, newer than the 2 .* upgrade"):
        Dataset.load(saved)


def test_changed_content_is_refused(saved):
    with h5py.File(saved, "r+") as file:
        file["rewards"][0, 0] = 5
    with pytest.raises(FileFormatError, match="does not match its checksum"):
        Dataset.load(saved)


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [(None, "is missing"), (h5py.ExternalLink("other.h5", "states"), "points outside"), (["text"], "not an array of")],
)
def test_an_array_that_is_not_there_is_named(saved, replacement, cause):
    with h5py.File(saved, "r+") as file:
        del file["states"]
        file.update({"states": replacement} if replacement else {})
    with pytest.raises(FileFormatError, match=f"states .*{cause}"):
        Dataset.load(saved)


def test_a_claim_beyond_the_memory_is_refused_before_anything_is_read(saved, monkeypatch):
    with h5py.File(saved, "r+") as file:
        del file["states"]
        file.create_dataset("states", (2**46, 4), np.float32, chunks=(8, 4))
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *_: pytest.fail("an array was read"))
    with pytest.raises(FileFormatError, match=r"claims 1,048,576\.0 GiB"):
        Dataset.load(saved)


FULL_DISK = """
import resource, sys, numpy as np
from marl_wm_envs import Dataset
seen = np.random.default_rng(0).normal(size=(20_000, 2, 10))
data = Dataset.from_arrays(observations=seen, actions=np.zeros((20_000, 2)), rewards=np.zeros(20_000))
for room in (0, 3000, 700_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
    try:
        data.save(sys.argv[1])
    except OSError as error:
        print(error.errno, error.filename)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on a file's size is Linux's")
def test_a_full_disk_gives_one_error_and_leaves_the_old_file_whole(saved):
    old = saved.read_bytes()
    done = subprocess.run([sys.executable, "-c", FULL_DISK, saved], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{errno.EFBIG} {saved}\n" * 3, "")
    assert saved.read_bytes() == old and list(saved.parent.iterdir()) == [saved]


def test_an_allocation_that_fails_names_the_file(saved, monkeypatch):
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(FileFormatError, match=r"logs\.h5 is too large"):
        Dataset.load(saved)


def test_a_task_with_the_same_agents_in_another_order_is_refused(saved):
    with pytest.raises(DataError, match=r"in the order \('a', 'b'\), but drift has \('b', 'a'\)"):
        Dataset.load(saved, task=replace(Dataset.load(saved).spec, agents=("b", "a")))
