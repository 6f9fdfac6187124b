"""A rolling count of requests that survives restarts."""

import math
from collections import deque

from batchd.config.units import Rate
from batchd.store.notes import Notes


class Quota:
    """Requests are counted in a thousand slices of the shortest period, each as if it came at its slice's end."""

    def __init__(self, api: str, notes: Notes, rates: tuple[Rate, ...]) -> None:
        self._api, self._notes = api, notes
        self._slices: dict[Rate, deque[list[float]]] = {rate: deque() for rate in rates}
        self._used = dict.fromkeys(rates, 0.0)
        self._width = min((rate.seconds for rate in rates), default=0) / 1000

    async def load(self, now: float) -> None:
        if self._slices:
            for at, requests in await self._notes.usage(self._api, now - max(rate.seconds for rate in self._slices)):
                self._add(at, requests)

    def wait(self, now: float) -> float:
        seconds = 0.0
        for rate, slices in self._slices.items():
            while slices and slices[0][0] + rate.seconds <= now:
                self._used[rate] -= slices.popleft()[1]
            excess = self._used[rate] - rate.requests
            for at, requests in slices:
                if excess < 0:
                    break
                excess -= requests
                seconds = max(seconds, at + rate.seconds - now)
        return seconds

    async def spend(self, now: float) -> None:
        """Stored before the request goes, so that a crash cannot lose count."""
        if self._slices:
            at = math.ceil((now + 0.1) / self._width) * self._width
            self._add(at, 1)
            await self._notes.use(self._api, at)

    def _add(self, at: float, requests: int) -> None:
        for rate, slices in self._slices.items():
            self._used[rate] += requests
            if slices and slices[-1][0] == at:
                slices[-1][1] += requests
            else:
                slices.append([at, requests])
