"""MySQL's text rows as records, exact by column type.

aiomysql awaits twice for each row, and builds objects that a record does not need. Cutting up a whole buffer here is
four times as fast, which is what lets the guard read every row a second time.
"""

from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from typing import Any, TypeAlias

from pymysql.constants import FIELD_TYPE as T

from batchd.codec import from_json
from batchd.model import Record, Time, Unreadable

Decoder: TypeAlias = Callable[[bytes], Any]
BINARY_CHARSET = 63
CONTINUED = 0xFFFFFF
"""The length of a packet whose row goes on in the next."""


def _date(raw: bytes) -> date | None:
    try:
        return date.fromisoformat(raw.decode())
    except ValueError:  # a zero date
        return None


def _datetime(raw: bytes) -> datetime | None:
    try:
        return datetime.fromisoformat(raw.decode())
    except ValueError:
        return None


def _time(raw: bytes) -> Time:
    hours, minutes, seconds = raw.lstrip(b"-").split(b":")
    microseconds = (int(hours) * 60 + int(minutes)) * 60_000_000 + int(Decimal(seconds.decode()) * 1_000_000)
    return Time(microseconds=-microseconds if raw.startswith(b"-") else microseconds)


DECODERS: dict[int, Decoder] = {
    **dict.fromkeys((T.TINY, T.SHORT, T.INT24, T.LONG, T.LONGLONG, T.YEAR), int),
    **dict.fromkeys((T.FLOAT, T.DOUBLE), float),
    **dict.fromkeys((T.DECIMAL, T.NEWDECIMAL), lambda raw: Decimal(raw.decode())),
    **dict.fromkeys((T.DATE, T.NEWDATE), _date),
    **dict.fromkeys((T.DATETIME, T.TIMESTAMP), _datetime),
    T.TIME: _time,
    T.JSON: from_json,
    T.BIT: int.from_bytes,
}


def decoder(field: Any, zone: tzinfo | None) -> Decoder:
    """`zone` is the session's, if that is a fixed offset. Otherwise a TIMESTAMP is left naive, for `zone.py`."""
    if field.type_code == T.TIMESTAMP and zone:
        return lambda raw: (at := _datetime(raw)) and at.replace(tzinfo=zone).astimezone(UTC)
    if field.type_code == T.BIT and field.length == 1:
        return lambda raw: raw not in (b"\0", b"0")  # out of a temporary table, MariaDB sends a digit
    return DECODERS.get(field.type_code, bytes if field.charsetnr == BINARY_CHARSET else bytes.decode)


def parse(data: bytes, columns: list[tuple[str, Decoder]], records: list[Record]) -> int:
    """Add the rows at the front of `data` to `records`. Returns where the first packet of any other kind starts."""
    at, end = 0, len(data)
    while at + 4 < end:
        size = data[at] | data[at + 1] << 8 | data[at + 2] << 16
        if at + 4 + size > end or data[at + 4] >= 0xFE or size == CONTINUED:
            break
        records.append(row(data, at + 4, columns))
        at += 4 + size
    return at


def row(data: bytes, at: int, columns: list[tuple[str, Decoder]]) -> Record:
    record: Record = {}
    for name, decode in columns:
        size = data[at]
        at += 1
        if size >= 0xFB:
            if size == 0xFB:
                record[name] = None
                continue
            width = 2 if size == 0xFC else 3 if size == 0xFD else 8
            size = int.from_bytes(data[at : at + width], "little")
            at += width
        raw = data[at : (at := at + size)]
        try:
            record[name] = decode(raw)
        except ValueError:
            record[name] = Unreadable(raw.decode(errors="replace"))
    return record
