"""The messages that wait for an attempt."""

import asyncio
from collections import deque

from batchd.engine.chunk import Message
from batchd.engine.flow import Flow
from batchd.engine.outage import PROBES, Outage


class Queue:
    def __init__(self, flow: Flow) -> None:
        self._flow, self.outage = flow, Outage()
        self.fresh: deque[Message] = deque()
        self._again: deque[Message] = deque()
        self.backing_off: dict[Message, asyncio.TimerHandle] = {}
        self.live = 0
        """Messages that are queued, in flight or in backoff."""
        self.low = 0
        """With no more fresh messages than this, the next chunks are loaded."""

    @property
    def concurrency(self) -> int:
        return min(self._flow.sink.concurrency, self._flow.job.concurrency or self._flow.sink.concurrency)

    def add(self, messages: list[Message]) -> None:
        self.fresh += messages
        self.live += len(messages)
        self._flow.wake()

    def put_first(self, messages: list[Message]) -> None:
        self._again.extendleft(reversed(messages))
        self.live += len(messages)
        self._flow.wake()

    def put_later(self, message: Message, seconds: float) -> None:
        """A message in backoff holds no slot."""
        self.live += 1
        self.backing_off[message] = self._flow.loop.call_later(seconds, self._return, message)

    def _return(self, message: Message) -> None:
        del self.backing_off[message]
        self._again.append(message)
        self._flow.wake()

    def is_ready(self) -> bool:
        if self._flow.holds:
            return False
        if self.backing_off and self.concurrency == 1:
            return False  # strict order
        return bool(self._again or (self.fresh and len(self.outage.failing) < PROBES))

    def take(self) -> Message:
        if self._again:
            return self._again.popleft()
        if len(self.fresh) == self.low + 1:
            self._flow.wake()
        return self.fresh.popleft()

    def done(self) -> None:
        """An attempt is over. Whatever is to go again has been put back."""
        self.live -= 1
        if self.live < self.concurrency:
            self._flow.wake()

    def close(self) -> None:
        for timer in self.backing_off.values():
            timer.cancel()
