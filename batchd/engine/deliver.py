"""Step two: take chunks from the spool, in order and through a bounded window, and send their messages."""

import asyncio
import math
from typing import Any

from batchd.engine.admit import wanted
from batchd.engine.chunk import LOGGED_REQUESTS, Chunk, Message
from batchd.engine.flow import Flow
from batchd.engine.outage import Outage
from batchd.engine.protocols import Answer, Verdict
from batchd.engine.queue import Queue
from batchd.engine.refresh import Refresher
from batchd.engine.settle import Settler
from batchd.errors import BatchdError, Interrupted, Rejected, TooLarge, one_line
from batchd.redaction import excerpt
from batchd.store.spool import Entry, Unsent

WINDOW_BYTES = 12 * 2**20
WIDEST_WINDOW_BYTES = 28 * 2**20
"""The window grows to this only while the sink has slots that nothing fills."""
LOAD_RECORDS, LOAD_BYTES = 1000, 2**20


class Delivery:
    def __init__(self, flow: Flow, journal: dict[int, list[Entry]], *, resumed: bool, limit: int | None) -> None:
        self._flow, self._journal = flow, journal
        self._bulk = flow.job.sink.per != "record"
        self._outage = Outage()
        self._queue = Queue(flow, self._outage)
        self._settler = Settler(flow, self._queue, self._outage)
        self._refresher = Refresher(flow, resumed=resumed)
        self._allowance = math.inf if limit is None else limit
        # The first messages of a resumed run are those that may have been in flight.
        self._doubtful = 2 * self._queue.concurrency if resumed else 0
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
                    queue.low = 2 * queue.concurrency if self._bulk else max(4 * queue.concurrency, 256)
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
        if self._at_turn:
            return "the rate limit"
        if len(self._busy) >= queue.concurrency or queue.backing_off:
            return "API latency"
        if flow.wants_marks or self._fed:
            return "marking" if flow.marker and not (self._busy and flow.job.chunk_by_chunk) else "API latency"
        return "API latency" if self._busy and flow.read_over else "the source"

    async def _feed(self) -> None:
        flow, queue, number = self._flow, self._queue, 1
        try:
            while True:
                await self._wait_for_chunk(number)
                if flow.spooled < number:
                    break
                chunks, number = await self._load(number)
                for chunk in chunks:
                    if self._allowance <= 0:
                        break
                    if chunk.waits or flow.job.chunk_by_chunk:
                        await self._drain(past_suspects=not chunk.waits)
                    self._enqueue(chunk)
                else:
                    await self._wait_for_room()
                    continue
                self._allowance = -1
                break
            await flow.until(lambda: not queue.live)
            await self._settler.judge_suspects(at_end=True)
            if self._allowance < 0:
                raise Interrupted("--limit was reached. Run the job again for the rest.")
        except Exception as error:
            flow.stop(error)
        self._fed = True
        flow.wake()

    async def _wait_for_chunk(self, number: int) -> None:
        flow = self._flow

        def is_there() -> bool:
            return flow.spooled >= number or flow.read_over

        while not is_there():
            # A reader at the spool's limit waits for the suspects' chunks to leave.
            await flow.until(lambda: is_there() or (flow.spool_full and self._outage.suspects and not self._queue.live))
            if not is_there():
                await self._settler.judge_suspects()
                await asyncio.sleep(0)

    async def _load(self, first: int) -> tuple[list[Chunk], int]:
        """The next chunks, checked by the guard, and the number to go on from."""
        flow, run = self._flow, self._flow.run
        last = min(flow.spooled, first + max(0, LOAD_RECORDS // run.plan.chunk_size - 1))
        packed = await flow.store.spool.load(run.id, first, last, LOAD_BYTES)
        chunks = [Chunk(run, number, parts, self._journal.pop(number, [])) for number, parts in packed.items()]
        for chunk in chunks:
            await self._settle_unsent(chunk, chunk.presettled)
        await self._refresher.on_load(chunks)
        for chunk in chunks:
            if chunk.origins:  # kept records have yet to pass the filter as it is now
                wanting = enumerate(wanted(flow, chunk.records, chunk.vintage))
                unwanted = {at: want for at, want in wanting if want is not True}
                await self._settle_unsent(
                    chunk,
                    {
                        at: ("rejected", str(want), None) if want else ("skipped", None, None)
                        for at, want in unwanted.items()
                    },
                )
        return chunks, max(packed, default=last) + 1

    async def _settle_unsent(self, chunk: Chunk, outcomes: Unsent) -> None:
        entries = []
        for at, (outcome, error, marks) in outcomes.items():
            if at in chunk.taken:
                continue
            if outcome == "rejected":
                verdict = Verdict("rejected", excerpt(one_line(error)))
                entries += self._settler.entries(Message(chunk, [at]), [at], outcome, verdict, None)
            else:
                entries.append(Entry([at], outcome, error, marks))
        if entries:
            await self._flow.settle(chunk, entries)

    def _enqueue(self, chunk: Chunk) -> None:
        messages = chunk.messages(bulk=self._bulk)
        if self._allowance < math.inf:
            for message in messages:
                allowed = max(0, int(self._allowance))
                self._allowance -= len(message.positions)
                message.positions = message.positions[:allowed]
            messages = [message for message in messages if message.positions]
        for message in messages[: self._doubtful]:
            message.doubt, self._doubtful = True, self._doubtful - 1
        self._flow.admit(chunk)
        self._queue.add(messages)

    async def _wait_for_room(self) -> None:
        flow, queue = self._flow, self._queue

        def has_room() -> bool:
            starved = queue.live < queue.concurrency and len(flow.window) <= queue.concurrency
            return flow.window_bytes < (WIDEST_WINDOW_BYTES if starved else WINDOW_BYTES)

        await flow.until(lambda: len(queue.fresh) <= queue.low)
        flow.wants_marks = True
        if not has_room():
            flow.wake()
        await flow.until(lambda: has_room() or not queue.live)
        if not has_room() and self._allowance >= 0:
            await self._settler.judge_suspects()
            await flow.until(has_room)
        flow.wants_marks = False

    async def _drain(self, *, past_suspects: bool) -> None:
        """Wait until every chunk so far is delivered and marked."""
        flow = self._flow
        flow.wants_marks = True
        flow.wake()
        await flow.until(lambda: not self._queue.live)
        # One chunk that fails whole cannot tell an outage from a bad record: the next one has to be tried.
        if not (past_suspects and all(0 < chunk.unsettled == chunk.unfinished for chunk in flow.window.values())):
            await self._settler.judge_suspects()
            await flow.until(lambda: not flow.window)
        flow.wants_marks = False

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
        self._outage.failing.discard(message)
        return False

    def _log(self, message: Message, answer: Answer, began: float) -> None:
        chunk, verdict = message.chunk, answer.verdict
        self._flow.run.standing.requests += 1
        chunk.request_count += 1
        if chunk.started is None:
            chunk.started = began
        if len(chunk.requests) < (LOGGED_REQUESTS if verdict.verb == "delivered" else 2 * LOGGED_REQUESTS):
            seconds = self._flow.loop.time() - began
            chunk.requests.append((message.positions, answer.status, message.attempts + 1, seconds, verdict))
