"""Finds the column that says whether a row has been sent."""

import re
from typing import NamedTuple

from batchd.cli.writing import toml
from batchd.sql.driver import Column, Connection, Table, quote

ABOUT_SENDING = re.compile(r"sync|export|push|upload|(^|_)(sent|processed)($|_)", re.IGNORECASE)
A_STATUS = re.compile(r"(^|_)(status|state)$", re.IGNORECASE)
DUE = ("pending", "new", "queued", "todo", "ready", "waiting", "unsynced", "unsent")
DONE = ("synced", "sent", "exported", "processed", "done", "pushed")
SAMPLE = 10_000


class Status(NamedTuple):
    column: str
    due: str
    """What follows the column's name in the WHERE."""
    done: str
    """As TOML."""


async def status_column(connection: Connection, table: Table, key: tuple[str, ...]) -> Status | None:
    columns = [column for name, column in table.columns.items() if name not in key and not column.generated]
    likely = [column for column in columns if ABOUT_SENDING.search(column.name) or A_STATUS.search(column.name)]
    for column in sorted(likely, key=lambda column: (not ABOUT_SENDING.search(column.name), column.kind != "text")):
        if found := await _as_status(connection, table, column):
            return found
    return None


async def _as_status(connection: Connection, table: Table, column: Column) -> Status | None:
    name, dedicated = quote(column.name), bool(ABOUT_SENDING.search(column.name))
    if column.kind in ("datetime", "timestamp") or re.match("DATETIME|TIMESTAMP", column.declared):
        return Status(column.name, "IS NULL", '"{{ now }}"') if dedicated and column.default is None else None
    rows = await connection.fetch(
        f"SELECT DISTINCT value FROM (SELECT {name} AS value FROM {table.quoted} LIMIT {SAMPLE}) AS sample"
    )
    seen = {row["value"] for row in rows} | {*column.choices} | ({column.default} - {None})
    if column.kind == "integer":
        flag = dedicated and seen <= {0, 1, "0", "1", "b'0'"} and not column.name.lower().endswith("id")
        return Status(column.name, "= 0", "1") if flag else None
    words = {value.lower(): value for value in seen if isinstance(value, str)}
    due, done = (next((words[word] for word in known if word in words), None) for known in (DUE, DONE))
    # A plain "status" with other values, such as "paid", is the application's own, and must not be overwritten.
    if due and not done and not column.choices and (dedicated or len(words) == 1) and (column.length or 6) >= 6:
        done = "SYNCED" if due.isupper() else "synced"
    return Status(column.name, f"= {connection.literal(due)}", toml(done)) if due and done else None
