"""Durations, sizes, rates and zones, as people type them. Each parser raises ValueError with the fix."""

import re
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from batchd.errors import nearest

NUMBER = r"\d{1,12}(?:\.\d+)?"
SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
        "month": 31 * 86400,
    }.items()
    for name in names.split()
}
BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


class Rate(NamedTuple):
    requests: int
    seconds: float


def span(value: Any) -> float:
    """A duration that may be zero, in seconds."""
    typed = str(value).strip().lower()
    parts = re.findall(rf"({NUMBER})\s*([a-z]+)\s*", typed)
    if not re.fullmatch(rf"(?:{NUMBER}\s*[a-z]+\s*)+", typed) or any(unit not in SECONDS for _, unit in parts):
        raise ValueError(f'{value!r} is not a duration. Write it like "500ms", "30s", "5m", "2h" or "1d".')
    return sum(float(number) * SECONDS[unit] for number, unit in parts)


def duration(value: Any) -> float:
    if not (seconds := span(value)):
        raise ValueError('must be longer than zero, such as "30s".')
    return seconds


def size(value: Any) -> int:
    match = re.fullmatch(rf"({NUMBER})\s*([a-z]*)", str(value).strip().lower())
    if not match or not (count := int(float(match[1]) * BYTES.get(match[2] or "b", 0))):
        raise ValueError(f'{value!r} is not a size. Write it like "500kB", "10MB" or "4GiB".')
    return count


def rate(value: Any) -> Rate:
    match = re.fullmatch(rf"({NUMBER})\s*/\s*({NUMBER})?\s*([a-z]+)", str(value).strip().lower().replace("_", ""))
    if match and match[3] in SECONDS:
        requests, seconds = float(match[1]), float(match[2] or 1) * SECONDS[match[3]]
        if requests and seconds:
            whole = max(1, int(requests))  # "0.5/s" is one in two seconds
            return Rate(whole, seconds * whole / requests)
    raise ValueError(f'{value!r} is not a rate. Write it like "100/s", "100/10s", "600/min" or "250000/day".')


def zone(value: Any) -> ZoneInfo:
    try:
        return ZoneInfo(value)
    except (KeyError, ValueError, TypeError, OSError):
        names = available_timezones()
        in_city = [name for name in names if name.lower().endswith(f"/{value}".lower().replace(" ", "_"))]
        fix = f'Did you mean "{min(in_city)}"?' if in_city else nearest(str(value), names)
        if not fix.startswith("Did"):
            fix = 'Use an IANA name, such as "Europe/Berlin" or "UTC".'
        raise ValueError(f'there is no time zone "{value}". {fix}') from None


def spell(seconds: float) -> str:
    """A duration for people to read."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.001 else 0}f}ms"
    if seconds < 60:
        return f"{seconds:.3g}s"
    for (large, large_name), (small, small_name) in (((86400, "d"), (3600, "h")), ((3600, "h"), (60, "m"))):
        if seconds >= large:
            return f"{seconds // large:.0f}{large_name} {seconds % large // small:.0f}{small_name}"
    return f"{seconds // 60:.0f}m {seconds % 60 // 1:.0f}s"
