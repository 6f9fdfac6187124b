"""MySQL and MariaDB."""

import asyncio
import re
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from urllib.parse import unquote

from pymysql.constants import FIELD_TYPE
from pymysql.err import MySQLError

from batchd import tls
from batchd.config.settings import Database
from batchd.errors import TimedOut, Unavailable, UsageError, nearest
from batchd.model import Record
from batchd.sql import mysql_errors, mysql_protocol, mysql_schema, rows, values
from batchd.sql.driver import Kind, Refused, Table, parts_of, quote

IDLE_TIMEOUT = 120
"""Seconds after which the server drops a silent connection of ours, and with it the locks of a host that has died."""
LOCK_TIMEOUT = 3
CONNECT_TIMEOUT = 10
BATCH_BYTES, BATCH_ROWS = 2**19, 2500


def _tls(settings: Database) -> ssl.SSLContext | None:
    local = (settings.socket or tls.is_local(settings.url.hostname)) and not settings.ca_file
    if (mode := settings.tls or ("off" if local else "verified")) == "required":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    return tls.context(settings.place, settings.ca_file) if mode == "verified" else None


def _fixed(zone: str) -> tzinfo | None:
    if match := re.fullmatch(r"([+-])(\d\d?):(\d\d)", zone):
        return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3])))
    return UTC if zone in ("UTC", "Etc/UTC") else None


class Mysql:
    def __init__(self, settings: Database) -> None:
        url, self._settings = settings.url, settings
        password = settings.password if settings.password is not None else unquote(url.password or "")
        self._raw = mysql_protocol.Connection(
            host=url.hostname or "localhost",
            port=url.port or 3306,
            unix_socket=settings.socket and str(settings.socket),
            user=unquote(url.username or "") or None,
            password=password.encode().decode("latin-1"),  # aiomysql encodes it back as latin-1
            db=unquote(url.path.lstrip("/")) or None,
            charset="utf8mb4",
            autocommit=None,
            ssl=_tls(settings),
            program_name="batchd",
        )
        self.largest_statement = 0
        self.zone: tzinfo | None = None
        self._backslashes = self._clock_settable = True
        self._clock: float | None = None
        self._fields: list[Any] = []
        self._used_at = time.monotonic()

    async def open(self) -> None:
        try:
            async with self._call(min(self._settings.timeout, CONNECT_TIMEOUT)):
                await self._raw.open()
        except TimedOut as error:
            message = f"{self._settings.place}: the server has not answered in time. Check the url, and that it is up."
            raise Unavailable(message, patience=error.patience) from None
        if zone := self._settings.timezone:
            try:
                await self.execute(f"SET time_zone = {self.literal(zone.key)}")
            except Refused:  # the server has no zone tables
                await self.execute(f"SET time_zone = '{datetime.now(zone).isoformat()[-6:]}'")
        [facts] = await self.fetch(
            "SELECT IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone) AS zone, @@sql_mode AS mode,"
            " @@max_allowed_packet AS packet, @@log_bin AND @@binlog_format = 'STATEMENT' AS logs_statements,"
            " VERSION() AS version LIMIT 1"
        )
        self.zone, self.largest_statement = _fixed(facts["zone"]), facts["packet"] - 1024
        self._backslashes = "NO_BACKSLASH_ESCAPES" not in facts["mode"]
        # Past these thresholds, a long list of keys is no longer looked up through the index.
        lists = "in_predicate_conversion_threshold" if "MariaDB" in facts["version"] else "range_optimizer_max_mem_size"
        await self.execute(
            f"SET autocommit = 1, wait_timeout = {IDLE_TIMEOUT}, net_write_timeout = 3600, sql_safe_updates = 0,"
            f" lock_wait_timeout = {LOCK_TIMEOUT}, innodb_lock_wait_timeout = {LOCK_TIMEOUT}, {lists} = 0,"
            " sql_select_limit = 18446744073709551615,"
            " sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')"
        )
        # REPEATABLE READ takes gap locks, which would block the application's inserts.
        if not facts["logs_statements"]:
            await self.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    @asynccontextmanager
    async def _call(self, seconds: float | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds or self._settings.timeout):
                yield
        except (MySQLError, OSError) as error:
            failure = mysql_errors.explain(self._settings.place, error, self._settings.timeout)
            if not isinstance(failure, Refused):
                self.close()
            raise failure from None
        except BaseException:
            self.close()
            raise
        self._used_at = time.monotonic()

    @property
    def usable(self) -> bool:
        return self._raw.is_open and time.monotonic() - self._used_at < IDLE_TIMEOUT / 2

    def close(self) -> None:
        self._raw.close()

    def literal(self, value: Any) -> str:
        if type(value) is str:
            return values.quoted(value.replace("\\", "\\\\") if self._backslashes else value)
        if type(value) is int:
            return str(value)
        if isinstance(value, datetime) and value.tzinfo:
            if not self.zone:
                return f"CONVERT_TZ({values.literal(values.wall_time(value, UTC))}, '+00:00', @@time_zone)"
            value = values.wall_time(value, self.zone)
        return values.literal(value)

    def upsert_clause(self, table: Table, key: Sequence[str], names: Sequence[str], version: str | None) -> str:
        first, newer = (
            quote(key[0]),
            version and f"{quote(version)} IS NULL OR VALUES({quote(version)}) >= {quote(version)}",
        )
        assignments = [f"{first} = {first}"]
        if len(table.unique) > 1:
            # A clash on another unique index would update some other row. The overflow makes that an error instead.
            same = " AND ".join(f"{quote(name)} <=> VALUES({quote(name)})" for name in key)
            assignments = [f"{first} = IF(~0 + IF({same}, 0, 1), {first}, {first})"]
        for name in map(quote, sorted((name for name in names if name not in key), key=lambda name: name == version)):
            assignments.append(f"{name} = IF({newer}, VALUES({name}), {name})" if newer else f"{name} = VALUES({name})")
        return f"ON DUPLICATE KEY UPDATE {', '.join(assignments)}"

    def by_index(self, table: Table, index: str) -> str:
        return f"{table.quoted} FORCE INDEX ({quote(index)})"

    async def execute(self, statement: str) -> None:
        async with self._call():
            await self._raw.query(statement)

    async def fetch(self, query: str) -> list[Record]:
        return [record async for batch, _ in self.stream(query) for record in batch]

    async def stream(self, query: str) -> AsyncGenerator[tuple[list[Record], bool], None]:
        async with self._call():
            cursor = await self._raw.cursor(mysql_protocol.Cursor)
            await cursor.execute(query)
        columns = [(field.name, rows.decoder(field, self.zone)) for field in cursor.fields]
        self._fields = cursor.fields
        try:
            while not cursor.exhausted:
                batch, size = list[Record](), 0
                async with self._call():
                    while not cursor.exhausted and size < BATCH_BYTES and len(batch) < BATCH_ROWS:
                        size += await cursor.fetch_into(batch, columns)
                yield batch, cursor.exhausted
        finally:
            if not cursor.exhausted:  # after an error, another fetch would look like a clean end
                self.close()

    async def describe(self, query: str) -> dict[str, Kind]:
        await self.fetch(query)
        values.refuse_repeats([field.name for field in self._fields])
        return {
            field.name: "timestamp" if field.type_code == FIELD_TYPE.TIMESTAMP else "other" for field in self._fields
        }

    async def scans(self, query: str) -> list[tuple[str, int]]:
        steps = await self.fetch(f"EXPLAIN {query}")
        return [(step["table"], int(step["rows"] or 0)) for step in steps if step.get("type") in ("ALL", "index")]

    async def table(self, place: str, name: str) -> Table:
        quoted = ".".join(map(quote, parts_of(name)))
        try:
            columns = await self.fetch(f"SHOW FULL COLUMNS FROM {quoted}")
        except Refused as error:
            if error.code != mysql_errors.NO_TABLE:
                raise
            tables = await self.fetch(f"SHOW TABLES {''.join(f'FROM {quote(part)}' for part in parts_of(name)[:-1])}")
            names = [mysql_schema.words(value) for table in tables for value in table.values()]
            raise UsageError(f'{place}: there is no table "{name}". {nearest(parts_of(name)[-1], names)}') from None
        return mysql_schema.table(name, columns, await self.fetch(f"SHOW INDEX FROM {quoted}"))

    async def now(self) -> datetime:
        await self.set_clock(None)
        [row] = await self.fetch("SELECT NOW(6) AS wall, UTC_TIMESTAMP(6) AS utc")
        wall: datetime = row["wall"]
        return wall.replace(tzinfo=timezone(wall - row["utc"]))

    async def set_clock(self, at: float | None) -> None:
        if at != self._clock and self._clock_settable:
            try:
                await self.execute(f"SET timestamp = {'DEFAULT' if at is None else f'{at:.6f}'}")
                self._clock = at
            except Refused:  # MariaDB's secure_timestamp
                self._clock_settable = False

    async def begin(self) -> None:
        await self.execute("BEGIN")

    async def lock_rows(self, table: str, condition: str) -> None:
        await self.fetch(f"SELECT COUNT(*) FROM {table} WHERE {condition} FOR UPDATE")

    async def take_lock(self, name: str) -> bool:
        # The wait lets the server notice that a holder has just died.
        [row] = await self.fetch(
            f"SELECT GET_LOCK({self.literal(name)}, {min(1, int(self._settings.timeout / 2))}) AS taken"
        )
        return bool(row["taken"])
