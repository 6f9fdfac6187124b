"""A table as a sink: multi-row upserts."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from itertools import groupby
from typing import Any, TypeAlias

from batchd.codec import text
from batchd.config import settings
from batchd.config.templates import fields_used
from batchd.engine.protocols import DELIVERED, Answer, Send, Verdict
from batchd.errors import Rejected, Unavailable, UsageError
from batchd.model import Record, Scope, Vintage, scope_of
from batchd.sql import values
from batchd.sql.driver import Connection, Refused, Table, quote
from batchd.sql.mysql_errors import OUT_OF_RANGE, Deadlock
from batchd.sql.pool import Pool

Shape: TypeAlias = tuple[tuple[str, str], ...]
"""The columns that a record gives, each with its field."""

CONCURRENCY = 3
DEADLOCKS = 5
UNION_ROWS = 200
STATEMENT_BYTES = 4 * 2**20


class SqlSink:
    attempts, repeatable, max_bytes = 5, True, 32_000_000

    def __init__(
        self, job: settings.Job, sink: settings.SqlSink, table: Table, pool: Pool, scope: Scope, dialect: Connection
    ) -> None:
        """`dialect` is any connection of the pool. It is only asked how to write things."""
        self._settings, self._table, self._pool, self._scope, self._dialect = sink, table, pool, scope, dialect
        self.concurrency = job.concurrency or CONCURRENCY
        table.index_within(f"{sink.place}.key", sink.key, exactly=True)
        self._key = [table.column(sink.place, name).name for name in sink.key]
        self._version = sink.version and table.column(f"{sink.place}.version", sink.version).name
        self._required = [*self._key, self._version] if self._version else self._key
        self._columns = {name: column for name, column in table.columns.items() if not column.generated}
        self._converters = {
            each.name: values.converter(each, pool.settings.timezone) for each in self._columns.values()
        }
        self.fields = fields_used([sink.columns]) if sink.columns else None
        if sink.columns:
            named = {table.column(f"{sink.columns.place}.{name}", name).name for name in sink.columns.source}
            if missing := [name for name in self._required if name not in named]:
                raise UsageError(
                    f'{sink.columns.place}: must set "{missing[0]}", as it must every key and version column.'
                )

    async def check_grants(self, connection: Connection) -> None:
        names = ", ".join(map(quote, self._key))
        nothing = f"SELECT {', '.join(['NULL'] * len(self._key))} FROM (SELECT 1) AS empty_set WHERE 0"
        clause = connection.upsert_clause(self._table, self._key, self._key, None)
        try:
            await connection.execute(f"INSERT INTO {self._table.quoted} ({names}) {nothing} {clause}")
        except Refused as error:
            if not error.by_data:
                raise

    def prepare(self, records: list[Record], origins: Callable[[int], str], vintage: Vintage) -> list[str]:
        columns = self._settings.columns
        rows = columns.render_each(scope_of(self._scope, vintage), records) if columns else records
        # A field that a record lacks leaves its column untouched, so each set of columns has its own statement.
        shapes = {fields: self._columns_of(fields) for fields in set(map(tuple, rows))}
        if len(set(shapes.values())) > 1 and self._has_distinct_keys(rows, shapes):
            rows = sorted(rows, key=lambda row: shapes[tuple(row)])
        groups = groupby(rows, lambda row: shapes[tuple(row)])
        return [statement for shape, group in groups for statement in self._statements(dict(shape), list(group))]

    def _columns_of(self, fields: tuple[str, ...]) -> Shape:
        columns = self._columns
        return tuple(sorted((columns[field.lower()].name, field) for field in fields if field.lower() in columns))

    def _has_distinct_keys(self, rows: list[Record], shapes: dict[tuple[str, ...], Shape]) -> bool:
        """If they may not be, by the table's collation, then their order matters."""
        keys = {
            ",".join(
                text(self._converters[name](row[field])).rstrip()
                for name, field in shapes[tuple(row)]
                if name in self._key
            ).lower()
            for row in rows
        }
        return len(keys) == len(rows) and all(map(str.isascii, keys))

    def _statements(self, fields: dict[str, str], rows: list[Record]) -> list[str]:
        """`fields`: for each column, the field that gives it."""
        given = {name: [row[field] for row in rows] for name, field in fields.items()}
        for name in self._required:
            if None in given.get(name, [None]):
                raise Rejected(f"{self._settings.place}: the record has no value for the column {name}")
        cells = [map(self._dialect.literal, map(self._converters[name], column)) for name, column in given.items()]
        lacking = [each.name for each in self._columns.values() if each.required and each.name not in given]
        head = f"INSERT INTO {self._table.quoted} ({', '.join(map(quote, [*given, *lacking]))})"
        tail = self._dialect.upsert_clause(self._table, self._key, list(given), self._version)
        if not lacking:
            tuples = [f"({','.join(row)})" for row in zip(*cells, strict=True)]
            return self._pack(f"{head} VALUES ", ",", tuples, f" {tail}")
        # An INSERT must give these columns even for a row that exists, so it takes them from that row.
        selects = [self._with_current(dict(zip(given, row, strict=True)), lacking) for row in zip(*cells, strict=True)]
        head, tail, statements = f"{head} SELECT * FROM (", f") AS given WHERE 1 {tail}", []
        for start in range(0, len(selects), UNION_ROWS):
            statements += self._pack(head, " UNION ALL ", selects[start : start + UNION_ROWS], tail)
        return statements

    def _with_current(self, row: dict[str, str], lacking: list[str]) -> str:
        where = " AND ".join(f"{quote(name)} = {row[name]}" for name in self._key)
        current = [f"(SELECT {quote(name)} FROM {self._table.quoted} WHERE {where})" for name in lacking]
        return f"SELECT {', '.join(f'{value} AS batchd_{n}' for n, value in enumerate([*row.values(), *current]))}"

    def _pack(self, head: str, between: str, rows: list[str], tail: str) -> list[str]:
        statement = f"{head}{between.join(rows)}{tail}"
        try:
            size, largest = len(statement.encode()), self._dialect.largest_statement
        except UnicodeEncodeError:
            raise Rejected(f"{self._settings.place}: a text is not valid Unicode") from None
        if len(rows) > 1 and size > min(largest, STATEMENT_BYTES):
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            return [each for half in halves for each in self._pack(head, between, half, tail)]
        if size > largest:
            raise Rejected(f"{self._settings.place}: the record takes {size} bytes, which is over max_allowed_packet")
        return [statement]

    def preview(self, statements: list[str]) -> dict[str, Any]:
        return {"sql": ";\n".join(statements)}

    def turn(self) -> AbstractAsyncContextManager[Send]:
        return nullcontext(self._send)

    async def _send(self, statements: list[str], _doubt: bool, deadlocks: int = 0) -> Answer:
        try:
            async with self._pool.connection() as connection:
                refusal = await self._execute(connection, statements)
        except Unavailable as error:
            if isinstance(error, Deadlock) and deadlocks < DEADLOCKS:
                return await self._send(statements, _doubt, deadlocks + 1)
            return Answer(Verdict("retry", str(error)), unreachable=True)
        except Refused as error:
            return Answer(Verdict("stop", f"{self._settings.place}: {error}"))
        return Answer(Verdict("rejected", refusal), divisible=True) if refusal else Answer(DELIVERED)

    async def _execute(self, connection: Connection, statements: list[str]) -> str | None:
        """All or nothing. Returns the reason, if a record's values are refused."""
        several = len(statements) > 1
        if several:
            await connection.begin()
        try:
            for statement in statements:
                await connection.execute(statement)
        except Refused as error:
            if not error.by_data:
                raise
            if several:
                await connection.execute("ROLLBACK")
            return "another row has its value in a unique index" if error.code == OUT_OF_RANGE else str(error)
        if several:
            await connection.execute("COMMIT")
        return None
