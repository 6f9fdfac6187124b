"""Finds a pace that a throttling server accepts. The caller supplies the time, and does the waiting."""

import math

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
"""Seconds, when the server gives no hint. Most limits count by the second."""
BELOW = 0.93
"""The share of a refused pace to go on with."""
FIRST_GUESS = 20.0
"""Requests a second. One refusal is too little evidence to go slower than this."""
FORGET_AFTER = 300


class Pace:
    """After a refusal, go a little slower than what got through; then speed up, slowly at first.

    The pace doubles over `_scale` accepted requests, along a cubic: a long stretch just under a real limit, and a
    quick recovery from a refusal that had nothing to do with our speed.
    """

    def __init__(self) -> None:
        self._base = math.inf
        self._scale = 1.0
        self._accepted = 0
        self._refused_at = self._active_at = -math.inf
        self._burst_began, self._burst = 0.0, 0
        """The latest unbroken stretch of sending: when it began, and how many got through."""
        self._paused = 0.0
        self._refusals_in_a_row = self._useless_cuts = 0

    @property
    def rate(self) -> float:
        """Requests a second; infinite if nothing is known."""
        growth = (self._accepted / self._scale) ** 3
        return self._base * 2.0**growth if growth < 12 else math.inf

    def accepted(self, sent_at: float, now: float) -> None:
        if sent_at < self._refused_at:
            return
        if sent_at - self._active_at > FORGET_AFTER + self._paused:
            self._base = math.inf
        if self._refusals_in_a_row or sent_at - self._active_at > 2 + 2 / self._base:
            self._burst_began, self._burst, self._paused, self._refusals_in_a_row = sent_at, 0, 0, 0
        self._active_at = now
        self._accepted += 1
        self._burst += 1

    def refused(self, sent_at: float, now: float, hint: float | None, limit: float) -> float:
        """The seconds to pause. `limit` is the configured pace."""
        if sent_at < self._refused_at:  # it was in flight with the one that we know of
            return hint or 0
        doubling = 2.0 ** min(self._refusals_in_a_row, 10)
        pause = min(FIRST_PAUSE * doubling, LONGEST_PAUSE) if hint is None else max(hint, min(0.01 * doubling, 1))
        self._paused += pause
        rate, busy = min(self.rate, limit), max(0, self._active_at - self._burst_began)
        sustained = max(self._burst, 1) / (busy + self._paused)
        if self._refusals_in_a_row:
            if self._burst >= 5:
                self._slow_to(min(self._base, sustained), self._paused)
        elif self.rate == math.inf:
            self._useless_cuts = 0
            guess = max(FIRST_GUESS, self._burst / (busy + min(pause, 1)))
            self._slow_to(min(guess, BELOW * rate), 0)
        elif rate > 1.02 * self._base:
            self._useless_cuts = 0
            self._slow_to(BELOW * rate, 0)
        elif self._useless_cuts < 2:
            self._useless_cuts += 1
            self._slow_to(min(BELOW * rate, sustained), pause)
        else:  # going slower has not helped, so the refusals are not about our pace
            self._base = math.inf
        self._refused_at, self._accepted = now, 0
        self._refusals_in_a_row += 1
        return pause

    def _slow_to(self, rate: float, paused: float) -> None:
        """A cut that rests on a long pause is a severe one, so it is put to the test sooner."""
        self._base = rate
        stretches = min(10, 1.5 + 10 / paused) if paused else 10
        self._scale = max(10, min(stretches * max(self._burst, 5), rate * max(120, 2 * paused)))
