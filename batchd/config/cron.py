"""Cron lines, and the times they name."""

import heapq
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from batchd.errors import nearest

NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def line(value: Any) -> str:
    typed = " ".join(str(value).split())
    if typed.startswith("@") and typed.lower() not in NAMED:
        raise ValueError(f'"{typed}" is not a schedule. {nearest(typed, NAMED)}')
    expression = NAMED.get(typed.lower(), typed)
    # With a seconds field, cronsim gives up its care at clock changes.
    if len(expression.split()) != 5:
        raise ValueError(f'"{typed}" needs five fields: minute, hour, day, month and weekday, as in "0 9 * * 1-5".')
    try:
        next(CronSim(expression, datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(f'"{typed}": {str(error).lower()}. A line reads like "0 9 * * 1-5".') from None
    except StopIteration:
        raise ValueError(f'"{typed}" never comes. Check its day and month.') from None
    return expression


def times(lines: Sequence[str], zone: ZoneInfo, after: float) -> Iterator[float]:
    """The instants after `after`, each once and in order.

    They are epoch seconds because datetimes of one zone compare by wall time, which repeats when clocks go back.
    """
    start = datetime.fromtimestamp(after, zone)
    for instant in heapq.merge(*(map(datetime.timestamp, CronSim(each, start)) for each in lines)):
        if instant > after:
            yield (after := instant)
