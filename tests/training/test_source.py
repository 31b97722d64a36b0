"""A result names the commit that made it."""

import os
import subprocess

from marl_wm_envs.training import source


def test_the_commit_is_read_without_writing_to_the_checkout(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    (code := tmp_path / "code.py").write_text("1")
    git("init"), git("add", "."), git("commit", "-m", "Start")
    monkeypatch.setattr(source, "CHECKOUT", tmp_path)
    os.utime(code, (1, 1))  # git would like to refresh its index now
    head, index = git("rev-parse", "HEAD")[:12], (tmp_path / ".git/index").read_bytes()
    assert source.commit.__wrapped__() == head
    code.write_text("22")
    assert source.commit.__wrapped__() == f"{head}-dirty"
    assert (tmp_path / ".git/index").read_bytes() == index
