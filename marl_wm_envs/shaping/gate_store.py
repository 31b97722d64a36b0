"""What a gate knows, kept where copies in other processes can reach it."""

import atexit
import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from marl_wm_envs.core.errors import FileFormatError
from marl_wm_envs.core.files import PathLike

Entry = tuple[str, bytes]
RUN_STARTS = "run starts"


class GateStore:
    """A list of values for each key, in SQLite: in memory, or in a file once it is shared."""

    def __init__(self) -> None:
        self._open(None, [])

    def read(self, key: str) -> list[bytes]:
        """Oldest first."""
        return [value for (value,) in self._ask("SELECT value FROM ledger WHERE key = ? ORDER BY rowid", key)]

    def append(self, key: str, value: bytes) -> None:
        self._ask("INSERT INTO ledger VALUES (?, ?)", key, value)

    def replace(self, key: str, *values: bytes) -> None:
        with self.alone():
            self._ask("DELETE FROM ledger WHERE key = ?", key)
            for value in values:
                self.append(key, value)

    def keep_last(self, key: str, count: int) -> None:
        newest = "SELECT rowid FROM ledger WHERE key = ?1 ORDER BY rowid DESC LIMIT ?2"
        self._ask(f"DELETE FROM ledger WHERE key = ?1 AND rowid NOT IN ({newest})", key, count)

    def content(self) -> list[Entry]:
        """All but the starts of runs, in an order that does not depend on how it came about."""
        return self._ask("SELECT key, value FROM ledger WHERE key != ? ORDER BY key, rowid", RUN_STARTS)

    def restore(self, content: list[Entry]) -> None:
        with self.alone():
            self._ask("DELETE FROM ledger WHERE key != ?", RUN_STARTS)
            self._connection.executemany("INSERT INTO ledger VALUES (?, ?)", content)

    def start_of(self, run: str) -> str:
        """A hash of what it held when `run` first asked. A run changes a gate, and is resumed with the changed one."""
        with self.alone():
            starts = dict(map(json.loads, self.read(RUN_STARTS)))
            if run not in starts:
                content = b"".join(key.encode() + value for key, value in self.content())
                starts[run] = hashlib.sha256(content).hexdigest()[:16]
                self.append(RUN_STARTS, json.dumps([run, starts[run]]).encode())
        return starts[run]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """No other copy changes anything during the block, and an error undoes it."""
        with self._lock:
            self._ask("SAVEPOINT inner" if (nested := self._connection.in_transaction) else "BEGIN IMMEDIATE")
            try:
                yield
            except BaseException:
                self._ask("ROLLBACK TO inner" if nested else "ROLLBACK")
                raise
            self._ask("RELEASE inner" if nested else "COMMIT")

    def share(self, path: PathLike | None) -> None:
        """Move to a file, or join the store that it holds. With no `path`, the file lasts as long as this process."""
        if path is None and self.path is None:
            atexit.register(_remove, folder := tempfile.mkdtemp(prefix="marl-wm-gate-"), os.getpid())
            path = Path(folder, "gate.sqlite")
        if path is not None:
            (target := Path(path).expanduser().absolute()).parent.mkdir(parents=True, exist_ok=True)
            self._open(target, self._entries())

    def _open(self, path: Path | None, entries: list[Entry]) -> None:
        """`entries` are taken over only by an empty store."""
        try:
            connection = sqlite3.connect(path or ":memory:", 60, isolation_level=None, check_same_thread=False)
            if connection.execute("SELECT 1 FROM sqlite_master WHERE tbl_name != 'ledger'").fetchone():
                raise sqlite3.DatabaseError("it is another program's database")
            connection.executescript(
                "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS ledger (key TEXT, value BLOB);"
                "CREATE INDEX IF NOT EXISTS by_key ON ledger (key)"
            )
        except sqlite3.Error as error:
            raise FileFormatError(f"a gate cannot be shared through {path}: {error}") from error
        self.path, self._connection, self._process, self._lock = path, connection, os.getpid(), threading.RLock()
        with self.alone():
            if not self._ask("SELECT 1 FROM ledger LIMIT 1"):
                connection.executemany("INSERT INTO ledger VALUES (?, ?)", entries)

    def _ask(self, statement: str, *values: object) -> list[Any]:
        if self.path is not None and self._process != os.getpid():  # a connection does not survive a fork
            self._open(self.path, [])
        with self._lock:
            return self._connection.execute(statement, values).fetchall()

    def _entries(self) -> list[Entry]:
        return self._ask("SELECT key, value FROM ledger ORDER BY rowid")

    def __getstate__(self) -> tuple[Path | None, list[Entry]]:
        return self.path, self._entries()

    def __setstate__(self, state: tuple[Path | None, list[Entry]]) -> None:
        """Where the file has gone, the copy goes on alone from the moment at which it was made."""
        path, entries = state
        self._open(path if path is not None and path.exists() else None, entries)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked process inherits the call
        shutil.rmtree(folder, ignore_errors=True)
