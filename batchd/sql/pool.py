"""The connections that one run has to one database."""

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from batchd.config.settings import Database
from batchd.errors import BatchdError, Unavailable
from batchd.model import PATIENCE
from batchd.sql.driver import Connection
from batchd.sql.mysql import Mysql
from batchd.sql.sqlite import Sqlite

PING_EVERY = 1


class Pool:
    def __init__(self, settings: Database, directory: Path) -> None:
        self.settings, self._directory = settings, directory
        self._idle: list[Connection] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> Connection:
        while self._idle:
            if (idle := self._idle.pop()).usable:
                return idle
            idle.close()
        new = Sqlite(self.settings, self._directory) if self.settings.url.scheme == "sqlite" else Mysql(self.settings)
        try:
            await new.open()
        except BaseException:
            new.close()
            raise
        return new

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """After an error the connection is dropped, and whatever it had begun with it."""
        connection = await self._connect()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    @asynccontextmanager
    async def locked(self, job: str, on_loss: Callable[[BatchdError], None]) -> AsyncIterator[None]:
        """Hold off other hosts that have a job of this name on this database."""
        connection, place = await self._reserve(), self.settings.place

        async def keep_alive() -> None:
            try:
                while True:
                    await asyncio.sleep(PING_EVERY)
                    await connection.fetch("SELECT 1")
            except BatchdError as error:
                on_loss(
                    BatchdError(
                        f"{place}: the lock that holds off other hosts is lost. The run goes on later.\n{error}"
                    )
                )

        try:
            name = hashlib.sha256(f"{self.settings.url.path} {job}".encode()).hexdigest()[:40]
            if not await connection.take_lock(f"batchd:{name}"):
                raise BatchdError(
                    f"{place}: another batchd is already running {job} on this database. Try again later."
                )
            keeper = asyncio.create_task(keep_alive())
            try:
                yield
            finally:
                keeper.cancel()
                await asyncio.wait([keeper])
        finally:
            connection.close()

    async def _reserve(self) -> Connection:
        """The lock's connection, and one to work with. Both or neither, or many runs could starve one another."""
        deadline = asyncio.get_running_loop().time() + self.settings.timeout
        while True:
            try:
                async with self.connection():
                    return await self._connect()
            except Unavailable as error:
                if error.patience < PATIENCE or asyncio.get_running_loop().time() > deadline:
                    raise
            await asyncio.sleep(random.uniform(0.1, 1))
