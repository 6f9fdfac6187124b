"""Step two: workers take messages from the queue, wait for the sink's turn, and make one attempt each."""

import asyncio
from typing import Any

from batchd.engine.chunk import LOGGED_REQUESTS, Message
from batchd.engine.feed import Feeder
from batchd.engine.flow import Flow
from batchd.engine.protocols import Answer
from batchd.engine.queue import Queue
from batchd.engine.refresh import Refresher
from batchd.engine.settle import Settler
from batchd.errors import BatchdError, Rejected, TooLarge
from batchd.store.spool import Entry


class Delivery:
    def __init__(self, flow: Flow, *, resumed: bool, limit: int | None) -> None:
        self._flow, self._resumed, self._limit = flow, resumed, limit
        self._queue = Queue(flow)
        self._settler = Settler(flow, self._queue)
        self._refresher = Refresher(flow, resumed=resumed)
        self._busy: set[asyncio.Task[Any] | None] = set()
        """Workers between the start of a request and the storing of its outcome. These are never cancelled."""
        self._at_turn = 0
        self._fed = False

    async def deliver(self) -> None:
        flow, queue = self._flow, self._queue
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._feed())]
                while not (flow.ending or self._fed):
                    queue.low = 2 * queue.concurrency if flow.job.bulk else max(4 * queue.concurrency, 256)
                    tasks += [group.create_task(self._work()) for _ in range(len(tasks) - 1, queue.concurrency)]
                    await flow.until(lambda: flow.ending or self._fed, 0.25)  # a reload may raise the concurrency
                for task in tasks:
                    if task not in self._busy:
                        task.cancel()
        finally:
            queue.close()

    def waiting_for(self) -> str:
        """What limits the speed at this moment."""
        flow, queue = self._flow, self._queue
        if flow.holds:
            return "marking"
        if not flow.window:
            return "the source"
        if self._at_turn:
            return "the rate limit"
        if len(self._busy) >= queue.concurrency or queue.backing_off:
            return "API latency"
        if flow.wants_marks or self._fed:
            return "marking" if flow.marker and not (self._busy and flow.job.chunk_by_chunk) else "API latency"
        return "API latency" if self._busy and flow.read_over else "the source"

    async def _feed(self) -> None:
        feeder = Feeder(self._flow, self._queue, self._settler, self._refresher)
        try:
            await feeder.feed(resumed=self._resumed, limit=self._limit)
        except Exception as error:
            self._flow.stop(error)
        self._fed = True
        self._flow.wake()

    async def _work(self) -> None:
        flow, queue, me = self._flow, self._queue, asyncio.current_task()
        try:
            while not flow.ending:
                if not queue.is_ready():
                    await flow.until(queue.is_ready)
                await self._attempt(queue.take(), me)  # in a variable, it would keep its chunk alive while we idle
                self._busy.discard(me)
                queue.done()
        except Exception as error:
            flow.stop(error)

    async def _attempt(self, message: Message, me: asyncio.Task[Any] | None) -> None:
        flow, chunk = self._flow, message.chunk
        if not await self._prepare(message):
            return
        self._at_turn += 1
        async with flow.sink.turn() as send:
            self._at_turn -= 1
            # The wait for a turn can be minutes long.
            if flow.ending or not await self._prepare(message):
                return
            self._busy.add(me)
            chunk.taken.update(message.positions)
            if not flow.sink.repeatable:
                intent = Entry(message.positions, "unknown", "batchd was stopped while the request was in flight")
                await flow.store.spool.settle(flow.run.id, chunk.number, [intent], flushed=True)
            began = flow.loop.time()
            answer = await send(message.request, message.doubt)
        self._log(message, answer, began)
        await self._settler.settle(message, answer)

    async def _prepare(self, message: Message) -> bool:
        """Bring the message's request up to date. False if nothing is left of it to send."""
        flow, chunk = self._flow, message.chunk
        if self._refresher.is_stale(message):
            await self._refresher.refresh(message)
        if message.revision == chunk.revision:
            return True
        message.revision = chunk.revision
        if chunk.revision:
            message.positions = [at for at in message.positions if at not in chunk.taken]
        try:
            if message.positions:
                message.request = flow.sink.prepare(message.records(), message.origin, chunk.vintage)
                return True
        except Rejected as error:
            if flow.job.sink.per == "run" and isinstance(error, TooLarge):
                raise BatchdError(str(error)) from None
            await self._settler.refuse(message, error)
        self._queue.outage.failing.discard(message)
        return False

    def _log(self, message: Message, answer: Answer, began: float) -> None:
        chunk, verdict = message.chunk, answer.verdict
        self._flow.run.standing.requests += 1
        chunk.request_count += 1
        now = self._flow.loop.time()
        chunk.started = min(began, chunk.started or began)
        chunk.seconds = now - chunk.started
        if len(chunk.requests) < (LOGGED_REQUESTS if verdict.verb == "delivered" else 2 * LOGGED_REQUESTS):
            chunk.requests.append((message.positions, answer.status, message.attempts + 1, now - began, verdict))
