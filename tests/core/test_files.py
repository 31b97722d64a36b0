import errno

import numpy as np
import pytest

from marl_wm_envs import FileFormatError
from marl_wm_envs.core import files


def test_a_file_appears_only_when_its_block_finishes(tmp_path):
    target = tmp_path / "new" / "file"
    with files.atomic_path(target) as scratch:
        scratch.write_text("whole")
        assert not target.exists()
    assert target.read_text() == "whole" and list(target.parent.iterdir()) == [target]


def test_writing_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / "file")
    with files.atomic_path(tmp_path / "latest") as scratch:
        scratch.write_text("whole")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "file").read_text() == "whole"


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        files.existing_file(tmp_path / "nothing")
    with pytest.raises(FileFormatError, match="is a folder"):
        files.existing_file(tmp_path)


def test_the_memory_limit_counts_the_copies_that_reading_holds(monkeypatch):
    monkeypatch.setattr(files, "memory_bytes", lambda: 4 * 2**30)
    files.check_fits_memory("logs", 2 * 2**30, copies=2)
    with pytest.raises(FileFormatError, match=r"logs claims 2\.0 GiB .* the 4\.0 GiB of memory"):
        files.check_fits_memory("logs", 2 * 2**30, copies=3)


def test_a_checksum_covers_header_names_types_shapes_and_values_but_not_order():
    zeros = np.zeros(4, np.int32)
    variants = [{"a": zeros}, {"b": zeros}, {"a": zeros.view(np.float32)}, {"a": zeros.reshape(2, 2)}, {"a": zeros + 1}]
    assert len({files.checksum(header, arrays) for header in "xy" for arrays in variants}) == 10
    assert files.checksum("", {"a": zeros, "b": zeros}) == files.checksum("", {"b": zeros, "a": zeros})


def test_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path):
    files.write_text(target := tmp_path / "file", "old")
    with pytest.raises(OSError) as raised, files.atomic_path(target) as scratch:
        scratch.write_text("ne")
        raise OSError(errno.ENOSPC, "a library's long story")
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(target))
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]
