"""The sliding window as the server sees it: a log of when requests arrived."""

import math
from array import array
from bisect import bisect_left, insort

from batchd.config.units import Rate

CREDIT = 0.015
"""The share of the limit that may be spent on allowing for late arrivals."""
UNKNOWN_DELAY = 0.03


def guarded(rate: Rate) -> float:
    """A limit's period, with a margin for jitter and for clocks that drift."""
    return rate.seconds * 1.002 + min(0.008, rate.seconds * 0.008)


class Window:
    """A token bucket paces what we send, but a server counts what arrives, and a delay bunches requests up.

    A request is logged when it is written. If its reply is slower than the fastest seen, it may have arrived that
    much later, and its entry is moved. Moves draw on a credit, so an API that is merely slow costs little.
    """

    def __init__(self) -> None:
        self.rates: tuple[Rate, ...] = ()
        self.reserved = 0
        """Requests that have leave to go, but are not yet written."""
        self.fastest: float | None = None
        self._arrivals = array("d")
        self._credit = math.inf

    def wait(self, now: float) -> float:
        seconds = 0.0
        for rate in self.rates:
            if (room := rate.requests - self.reserved) <= 0:
                seconds = max(seconds, 0.005)
            elif len(self._arrivals) >= room:
                seconds = max(seconds, self._arrivals[-room] + guarded(rate) - now)
        return seconds

    def written(self, now: float) -> None:
        if self.rates:
            self._arrivals.append(now)
            if len(self._arrivals) > 2 * (most := max(self.rates).requests):
                del self._arrivals[:-most]

    def answered(self, written_at: float, now: float, fastest_then: float | None) -> None:
        latency = now - written_at
        self.fastest = latency if self.fastest is None else min(self.fastest, latency)
        if not self.rates:
            return
        rate = min(self.rates, key=lambda each: each.requests / each.seconds)
        allowance = CREDIT * rate.seconds
        self._credit = min(self._credit + allowance, 4 * allowance * rate.requests)
        late = min(latency, UNKNOWN_DELAY) if fastest_then is None else latency - self.fastest
        if (late := min(late, self._credit)) > 0.002:
            index = bisect_left(self._arrivals, written_at)
            if index < len(self._arrivals) and self._arrivals[index] == written_at:
                del self._arrivals[index]
                insort(self._arrivals, written_at + late)
                self._credit -= late
