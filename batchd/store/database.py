"""The state file, and the thread that does its work.

SQLite gives up the GIL for every row it steps through, and winning it back from a busy event loop is slow. So calls
here pass many keys as one JSON text, and get one row back.
"""

import asyncio
import os
import pickle
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from batchd.errors import BatchdError
from batchd.store.directory import create_file
from batchd.store.schema import MIGRATIONS

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="Section")
CHECKPOINT_PAGES = 4000
SLICE = 5000
"""Rows that one call deletes, so that clearing up after a huge run holds up no other job."""


class Database:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "state.db"
        with self.explaining():
            if not self.path.exists():
                self._create()
            self.connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self.connection.close()
                raise
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._queued = self._finished = 0
        self._checkpoint_pages: int | None = None

    def close(self) -> None:
        self._thread.shutdown()
        self.connection.close()

    def queue(self, work: Callable[[], R]) -> Awaitable[R]:
        """Its place in the order is fixed at once, and it runs even if whoever awaits it is cancelled."""

        def call() -> R:
            try:
                return self._run(work, CHECKPOINT_PAGES)
            finally:
                self._finished += 1

        self._queued += 1
        return asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, call))

    async def soon(self, work: Callable[[], None]) -> None:
        """For one small write. If the thread is idle it is done on the spot, which costs far less than waking it."""
        if self._queued == self._finished:
            self._run(work, 0)  # a checkpoint waits for the disk, so it is left to the thread
        else:
            await self.queue(work)

    def _run(self, work: Callable[[], R], checkpoint_pages: int) -> R:
        with self.explaining():
            if checkpoint_pages != self._checkpoint_pages:
                self.connection.execute(f"PRAGMA wal_autocheckpoint = {checkpoint_pages}").close()
                self._checkpoint_pages = checkpoint_pages
            return work()

    def _create(self) -> None:
        """Built aside and renamed, so that a state file without a version is always damage, never a first start."""
        if os.path.exists(f"{self.path}-wal"):
            raise sqlite3.DatabaseError("it is missing, but its -wal file is here")
        draft = self.path.with_suffix(".new")
        draft.unlink(missing_ok=True)
        os.close(create_file(draft))
        with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
            connection.executescript("PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL")
            _migrate(connection, 0)
        draft.rename(self.path)

    def _prepare(self) -> None:
        [version] = self.connection.execute("PRAGMA user_version").fetchone()
        if version == 0:
            raise sqlite3.DatabaseError("it is empty, or not batchd's")
        if version > len(MIGRATIONS):
            raise BatchdError(f"{self.path}: was written by a newer batchd. Upgrade, or restore an older backup.")
        self.connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA secure_delete = OFF; PRAGMA cache_size = -4000; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_size_limit = 40000000"
        )
        _migrate(self.connection, version)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, pickle.UnpicklingError) as error:
            raise self.explain(error) from None

    def explain(self, error: Exception) -> BatchdError:
        if isinstance(error, OSError | sqlite3.OperationalError):
            fix = "Check that the disk is not full and that this user may write there. Nothing stored is lost."
        else:
            fix = "Restore it from a backup. To start afresh, and forget what it held, move the directory away."
        return BatchdError(f"{self.path}: the state file cannot be used: {error}. {fix}")


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    for number, step in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {step}; PRAGMA user_version = {number}; COMMIT")


class Section:
    """Some of the state file's tables."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.connection = database.connection
        self.execute = database.connection.execute

    @contextmanager
    def transaction(self, *, flushed: bool = False) -> Iterator[None]:
        """A commit survives `kill -9`. A `flushed` one also survives a power cut, and takes milliseconds."""
        if flushed:
            self.execute("PRAGMA synchronous = FULL")
        try:
            self.execute("BEGIN")
            with self.connection:
                yield
        finally:
            if flushed:
                self.execute("PRAGMA synchronous = NORMAL")

    def one(self, query: str, *values: Any) -> Any:
        row = self.execute(query, values).fetchone()
        return row[0] if row else None


def threaded(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], Awaitable[R]]:
    @wraps(method)
    def queue(self: S, /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[R]:
        return self.database.queue(lambda: method(self, *args, **kwargs))

    return queue


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
