"""What the rest of `sql` asks of a database, and the facts that it gives."""

from collections.abc import AsyncGenerator, Sequence
from datetime import datetime, tzinfo
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from batchd.errors import BatchdError, UsageError, nearest
from batchd.model import Record

Kind: TypeAlias = Literal[
    "integer", "decimal", "float", "text", "binary", "date", "datetime", "timestamp", "json", "other"
]


class Refused(BatchdError):
    """The server understood a statement, and will not run it."""

    def __init__(self, message: str, code: int = 0, *, by_data: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.by_data = by_data
        """The values of some row are to blame."""


class Column(Struct, frozen=True):
    name: str
    kind: Kind
    declared: str
    length: int | None = None
    """In characters; or in bytes, for binary columns and the TEXT types."""
    scale: int = 0
    charset: str = "utf8mb4"
    choices: tuple[str, ...] = ()
    default: str | None = None
    generated: bool = False
    required: bool = False
    """A new row must be given a value for it."""


class Table(Struct, frozen=True):
    name: str
    columns: dict[str, Column]
    """By lower-case name."""
    unique: dict[str, tuple[str, ...]]
    """The lower-case columns of each unique index, the primary key first."""

    @property
    def quoted(self) -> str:
        return ".".join(map(quote, parts_of(self.name)))

    def column(self, place: str, name: str) -> Column:
        if name.lower() not in self.columns:
            names = [column.name for column in self.columns.values()]
            raise UsageError(f'{place}: the table {self.name} has no column "{name}". {nearest(name, names)}')
        return self.columns[name.lower()]

    def index_within(self, place: str, key: Sequence[str], *, exactly: bool = False) -> str:
        """The name of a unique index that `key` covers."""
        names = {self.column(place, name).name.lower() for name in key}
        for index, columns in self.unique.items():
            if set(columns) == names or (set(columns) < names and not exactly):
                return index
        indexes = " or ".join(f"({', '.join(columns)})" for columns in self.unique.values())
        fix = f"Use {indexes}, or add" if indexes else "Add"
        raise UsageError(f"{place}: ({', '.join(key)}) is not a unique index of {self.name}. {fix} a unique index.")


def quote(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def parts_of(table: str) -> list[str]:
    return [part.strip("`") for part in table.split(".", 1)]


class Connection(Protocol):
    """In autocommit mode. Every call has a deadline, and raises `Unavailable` or `Refused`."""

    largest_statement: int
    zone: tzinfo | None
    """The session's, if it is a fixed offset. If not, TIMESTAMP values arrive naive."""

    @property
    def usable(self) -> bool: ...

    def close(self) -> None:
        """Returns at once, even in the middle of a stream. An open transaction is rolled back."""

    def literal(self, value: Any) -> str:
        """A value as SQL, from an allow-list of types. Raises `Rejected` for any other."""

    def upsert_clause(self, table: Table, key: Sequence[str], names: Sequence[str], version: str | None) -> str:
        """What follows INSERT ... VALUES to make it an update of the row with that key, and of no other."""

    def by_index(self, table: Table, index: str) -> str:
        """The table, for a statement that must find its rows through `index`, and so lock no others."""

    async def execute(self, statement: str) -> None: ...

    async def fetch(self, query: str) -> list[Record]: ...

    def stream(self, query: str) -> AsyncGenerator[tuple[list[Record], bool], None]:
        """Batches of rows, each with whether it is the last."""

    async def describe(self, query: str) -> dict[str, Kind]:
        """The columns of a query that gives no rows."""

    async def scans(self, query: str) -> list[tuple[str, int]]:
        """The tables that a query would read from end to end, with their estimated rows."""

    async def table(self, place: str, name: str) -> Table: ...

    async def now(self) -> datetime:
        """The server's time, with the session's offset."""

    async def set_clock(self, at: float | None) -> None:
        """Make NOW() give this instant; None lets it run."""

    async def begin(self) -> None: ...

    async def lock_rows(self, table: str, condition: str) -> None: ...

    async def take_lock(self, name: str) -> bool:
        """A lock that all hosts see, held for as long as the connection lives."""
