"""Marks rows, under the guard: lock them, ask the query about them, and update those that have not changed."""

import re
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from batchd.config import settings
from batchd.engine.protocols import Marked
from batchd.errors import BatchdError, Rejected, UsageError, one_line
from batchd.model import Outcome, Record, Scope, Vintage, scope_of
from batchd.sql import values
from batchd.sql.driver import Connection, Refused, Table, quote
from batchd.sql.mark_values import MarkValues
from batchd.sql.mysql_errors import DUPLICATE
from batchd.sql.pool import Pool
from batchd.sql.source import SqlSource
from batchd.sql.update import Update

SEVERAL_ROWS = 10


class SqlMarker:
    def __init__(
        self,
        mark: settings.Mark,
        table: Table,
        source: SqlSource,
        pool: Pool,
        scope: Scope,
        fields: tuple[str, ...] | None,
    ) -> None:
        """`fields` are those that the sink uses."""
        self._mark, self._table, self._source, self._pool, self._scope = mark, table, source, pool, scope
        self._fields = [name for name in fields or source.columns if name in source.columns]
        key, place, zone = mark.key or source.settings.key, f"{mark.place}.key", pool.settings.timezone
        self._index = table.index_within(place, key)
        self._key = [table.column(place, name).name for name in key]
        self._key_fields = key if all(name in source.columns for name in key) else source.settings.key
        if len(self._key_fields) != len(key):
            raise UsageError(f"{place}: must have as many columns as the source's key, or name columns of the query.")
        self._key_columns = [table.column(place, name) for name in key]
        self._values: dict[str, MarkValues] = {
            outcome: MarkValues(template, table, zone, rejected=outcome == Outcome.REJECTED)
            for outcome, template in ((Outcome.DELIVERED, mark.delivered), (Outcome.REJECTED, mark.rejected))
            if template and template.source
        }
        self.outcomes = tuple(map(Outcome, self._values))
        self.proven = source.settings.remembers
        """Marking is known to take rows out of the query, or the job does not rely on it."""

    async def check(self, connection: Connection, vintage: Vintage) -> None:
        """Find out, before anything is sent, whether rows can be marked."""
        if not set(self._source.settings.key) <= set(self._key_fields):
            body, fields = self._source.bind(connection, vintage).body, ", ".join(map(quote, self._key_fields))
            if await connection.fetch(f"SELECT 1 FROM ({body}\n) AS due GROUP BY {fields} HAVING COUNT(*) > 1 LIMIT 1"):
                raise UsageError(
                    f"{self._mark.place}.key: several records share a row, which the first to arrive would mark for"
                    " all. Make the query give one record for each row, or use only_changed in place of the mark."
                )
        names = {name for each in self._values.values() for name in each.columns}
        if marked_key := [name for name in names if name.lower() in map(str.lower, self._key)]:
            raise UsageError(f'{self._mark.place}: cannot set "{marked_key[0]}", which is the key.')
        try:
            nothing = ", ".join(f"{quote(name)} = NULL" for name in sorted(names))
            await connection.execute(
                f"UPDATE {self._table.quoted} SET {nothing} WHERE {quote(self._key[0])} IS NULL AND 0"
            )
        except Refused as error:
            raise BatchdError(f"{self._mark.place}: rows could not be marked, so none is sent: {error}") from None

    def captures(self, outcome: str) -> bool:
        return outcome in self._values and self._values[outcome].captured is not None

    def capture(self, outcome: str, record: Record, vintage: Vintage, reply: Scope) -> Record:
        scope = {**scope_of(self._scope, vintage), **reply, "record": record, "now": datetime.now(UTC)}
        return self._values[outcome].capture(scope)

    def _update(self, connection: Connection, records: list[Record]) -> Update:
        parts = [list(map(itemgetter(name), records)) for name in self._key_fields]
        for index, column in enumerate(self._key_columns):
            # A number compared with a VARCHAR key would match both '7' and '007'.
            if column.kind == "text" and set(map(type, parts[index])) != {str}:
                parts[index] = list(map(values.converter(column, None), parts[index]))
        keys: list[Any] = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
        return Update(connection, connection.by_index(self._table, self._index), self._key, keys)

    async def mark(self, outcome: str, records: list[Record], marks: dict[int, Record], vintage: Vintage) -> Marked:
        result, mine = Marked(), self._values[outcome]
        async with self._pool.connection() as connection:
            update, due = self._update(connection, records), list(range(len(records)))
            await connection.begin()
            if self._mark.guard:
                # FOR UPDATE on the wrapped query would lock nothing.
                await connection.lock_rows(connection.by_index(self._table, self._index), update.condition(due))
                due = self._compare(
                    records, await self._source.look_up(connection, records, vintage, self._fields), result
                )
            # The guard has stopped the clock, which would backdate ON UPDATE columns. They get the same time as `now`.
            now = await connection.now() if mine.uses_now else None
            await connection.set_clock(now.timestamp() if now else None)
            scope = {**scope_of(self._scope, vintage), "now": now}
            own = self._own_values(mine, records, marks, scope, result)
            try:
                shared = mine.converted(mine.shared.render(scope))
            except Rejected as error:
                raise UsageError(f"{self._mark.place}: {one_line(error)}") from None
            await update.write([at for at in due if at not in result.refused], shared, own)
            if outcome == Outcome.DELIVERED and (edited := (result.changed | result.left) & marks.keys() & own.keys()):
                from_reply = {at: {name: own[at][name] for name in marks[at] if name in own[at]} for at in edited}
                await self._store_on_edited(connection, update, records, from_reply, result, vintage)
            result.refused |= update.refused
            marked = [records[at] for at in due if at not in result.refused] if not self.proven else []
            still_due = (
                await self._source.look_up(connection, marked, vintage, ())
                if marked and outcome == Outcome.DELIVERED
                else []
            )
            if outcome == Outcome.REJECTED:
                result.after = await self._source.look_up(connection, records, vintage)
            await connection.execute("COMMIT")
        if outcome == Outcome.DELIVERED:
            self._judge(still_due, update, len(due), result)
        return result

    async def _store_on_edited(
        self,
        connection: Connection,
        update: Update,
        records: list[Record],
        given: dict[int, Record],
        result: Marked,
        vintage: Vintage,
    ) -> None:
        """What the reply gave, such as a remote id, is stored on an edited row too, but never over its state."""
        changed, left = sorted(result.changed & given.keys()), sorted(result.left & given.keys())
        if changed:
            await connection.execute("SAVEPOINT edited")
            await update.write(changed, {}, given)
            now_due = await self._source.look_up(connection, [records[at] for at in changed], vintage, ())
            await connection.set_clock(None)
            if not all(now_due):
                await connection.execute("ROLLBACK TO SAVEPOINT edited")
                left += changed
        # Among these columns is one that says whether the row is due. A blank is no state, unless it is a time's.
        columns = self._values[Outcome.DELIVERED].columns
        times = {name for name, column in columns.items() if re.search("DATE|TIME", column.declared.upper())}
        untimed = {at: {name: value for name, value in given[at].items() if name not in times} for at in left}
        await update.write(left, {}, untimed, blanks_only=True)

    def _compare(self, records: list[Record], fresh: list[Record | None], result: Marked) -> list[int]:
        pick = itemgetter(*[name for name in self._fields if name in records[0]] or self._source.settings.key)
        due = []
        for at, (then, now) in enumerate(zip(records, fresh, strict=True)):
            if now is None:
                result.left.add(at)
            elif pick(now) == pick(then):
                due.append(at)
            else:
                result.changed.add(at)
        return due

    def _own_values(
        self, mine: MarkValues, records: list[Record], marks: dict[int, Record], scope: Scope, result: Marked
    ) -> dict[int, Record]:
        own = {}
        for at in range(len(records)) if mine.own else marks:
            try:
                rendered = mine.own.render({**scope, "record": records[at]}) if mine.own else {}
                own[at] = mine.converted(rendered | marks.get(at, {}))
            except Rejected as error:
                result.refused[at] = one_line(error)
        return own

    def _judge(self, still_due: list[Record | None], update: Update, rows: int, result: Marked) -> None:
        place = f"{self._mark.place}.delivered"
        if len(update.refused) == rows >= SEVERAL_ROWS and DUPLICATE not in update.codes and not self.proven:
            reason = update.refused[min(update.refused)]
            result.stop = f"{place}: the table refuses it for every row. Mend it, and use `batchd retry`.\n{reason}"
        if still_due and (all if self.captures(Outcome.DELIVERED) else any)(still_due):
            raise BatchdError(
                f"{place}: leaves its rows in the query, so they would be sent again and again."
                " Make the query's WHERE exclude marked rows, or set only_changed = true."
            )
        self.proven |= bool(still_due)

    async def before(self, records: list[Record]) -> list[Record]:
        names = list(self._values[Outcome.REJECTED].columns)
        async with self._pool.connection() as connection:
            update = self._update(connection, records)
            columns = ", ".join(map(quote, [*self._key, *names]))
            rows = await connection.fetch(
                f"SELECT {columns} FROM {self._table.quoted} WHERE {update.condition(range(len(records)))}"
            )
        found = {itemgetter(*self._key)(row): {name: row[name] for name in names} for row in rows}
        return [found.get(key, {}) for key in update.keys]

    async def undo(self, rows: list[tuple[Record, Record, Record]]) -> None:
        mine = self._values.get(Outcome.REJECTED)
        async with self._pool.connection() as connection:
            update, literal = self._update(connection, [record for record, _, _ in rows]), connection.literal
            await connection.set_clock(None)
            await connection.begin()
            for at, (_, marks, before) in enumerate(rows):
                assignments = []
                for name in marks.keys() & before.keys():
                    column = self._table.column(self._mark.place, name)
                    try:
                        written = mine.converted(marks)[name] if mine and name in mine.columns else marks[name]
                        old = values.converter(column, None)(before[name])
                    except Rejected:  # then it was never written
                        continue
                    holds = f"{quote(name)} IS NULL" if written is None else f"{quote(name)} = {literal(written)}"
                    assignments.append(f"{quote(name)} = CASE WHEN {holds} THEN {literal(old)} ELSE {quote(name)} END")
                if assignments:
                    await connection.execute(
                        f"UPDATE {self._table.quoted} SET {', '.join(assignments)} WHERE {update.condition([at])}"
                    )
            await connection.execute("COMMIT")
