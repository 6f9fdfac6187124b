"""Step one: drain the source into the spool, then add the kept records that are due."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import groupby

from batchd.engine import since
from batchd.engine.admit import Admission, by_vintage
from batchd.engine.cut import WHOLE, Cutter
from batchd.engine.flow import Flow, backoff
from batchd.errors import BatchdError, ReadLost, UsageError, headline, nearest
from batchd.logs import log
from batchd.model import Outcome, Page
from batchd.store.kept import Kept
from batchd.store.runs import Run
from batchd.store.spool import Arrival, Part

RESTARTS = 4


class Reader:
    def __init__(self, flow: Flow, append: Callable[[Run, Arrival], Awaitable[None]], spool_limit: float) -> None:
        self._flow, self._reading, self._append, self._spool_limit = flow, flow.run.reading, append, spool_limit
        per, paged = flow.job.sink.per, flow.source.paged
        whole = per == "run" or (per == "page" and paged)
        self._cutter = Cutter(self._reading, WHOLE if whole else flow.run.plan.chunk_size)
        # Single records have no reason to wait for the next page to fill their chunk.
        self._closes_at_page = paged and per in ("record", "page")
        self.read_first = flow.job.read_first or per == "run"
        self._pass_began = 0.0

    async def read(self) -> BatchdError | None:
        """If the source fails, its error is returned, and what it has given is left ready for delivery."""
        reading = self._reading
        if self._flow.run.plan.trigger in ("schedule", "manual") and (failure := await self._read_source()):
            if not self.read_first:
                self._cutter.close()
            await self._store(Arrival())
            return failure
        if not reading.done:
            await self._queue_kept()
            self._cutter.close()
            reading.done = True
            await self._store(Arrival())
        return None

    async def review_kept(self) -> None:
        """Note which kept rows have left the query, so that their return can be told from their staying."""
        flow = self._flow
        if flow.guard and flow.marker and not self._reading.pages:
            async for page in flow.store.kept.present(flow.run.job):
                for vintage, group in by_vintage([each for each in page if each.outcome != Outcome.DEFERRED]).items():
                    fresh = await flow.fresh([each.record for each in group], vintage)
                    gone = [each for each, now in zip(group, fresh, strict=True) if now is None]
                    for each in gone:
                        each.gone = True
                    await flow.store.kept.write(flow.run.job, gone)
                    await flow.store.kept.write(flow.run.job, drop=[each.key for each in gone if each.dismissed])

    def _room(self, limit: int | None) -> float:
        return math.inf if limit is None else limit - (self._reading.read - self._reading.skipped)

    async def _read_source(self) -> BatchdError | None:
        reading, failures = self._reading, 0
        while not reading.source_done:
            if reading.under_way and not self._flow.source.paged:
                self._start_over()
            if error := await self._pass():
                if not isinstance(error, ReadLost):
                    return error
                self._start_over()
                if (failures := failures + 1) > RESTARTS or not error.now:
                    return error
                log.warning("read starts over", error=headline(error))
                await asyncio.sleep(backoff(failures, jitter=random.random()))
        return None

    def _start_over(self) -> None:
        self._reading.passes += self._reading.under_way
        self._reading.cursor, self._reading.under_way = None, False

    async def _pass(self) -> BatchdError | None:
        flow, reading = self._flow, self._reading
        kept = await flow.store.kept.total(flow.run.job)
        admission = Admission(flow, any_kept=kept > 0)
        await flow.until(lambda: not flow.database_failing)
        if reading.began is None:
            reading.began = await flow.source.now()
            reading.as_of = reading.began.timestamp()
        self._pass_began = time.time()
        async with aclosing(flow.source.pages(reading.cursor, flow.run.vintage, kept)) as pages:
            while not reading.source_done:
                # Only this call may fail with the run going on: past it, `reading` is ahead of what is stored.
                try:
                    page = await anext(pages)
                except BatchdError as error:
                    return error
                await self._take(page, admission)
                if not reading.source_done and not await self._wait_for_room():
                    break
        return None

    async def _take(self, page: Page, admission: Admission) -> None:
        flow, reading, source = self._flow, self._reading, self._flow.job.source
        admitted = await admission.admit(
            page.records, min(self._room(flow.run.plan.limit), self._room(flow.source.limit))
        )
        if source.since and page.records:
            reading.highest = since.highest(source.since, page.records, reading.highest)
            if not reading.pages and source.since.field not in (present := set().union(*page.records)):
                raise UsageError(
                    f'{source.since.place}.field: no record has a field "{source.since.field}".'
                    f" {nearest(source.since.field, present)}"
                )
        admitted.part.read_at = self._pass_began  # a stream shows rows as they were when it began
        admitted.arrival.parts = self._cutter.cut(admitted.part, admitted.repeats)
        reading.pages += flow.source.paged or bool(page.records)
        reading.read += len(admitted.part.records) + admitted.skipped
        reading.skipped += admitted.skipped
        reading.cursor, reading.under_way = page.next, True
        reading.complete = (page.next is None and not admitted.left_over) or self._room(flow.source.limit) <= 0
        reading.source_done = reading.complete or self._room(flow.run.plan.limit) <= 0
        # Records take more room here than in a request, but a message of totals is smaller than either.
        if flow.job.sink.per == "run" and reading.tail_bytes > 2 * flow.sink.max_bytes:
            raise BatchdError(
                f'{flow.job.sink.place}.max_bytes: per = "run" holds all records in memory, and they exceed'
                f' {flow.sink.max_bytes} bytes. Raise max_bytes, or use per = "chunk".'
            )
        if self._closes_at_page or reading.source_done:
            self._cutter.close()
        await self._store(admitted.arrival)

    async def _store(self, arrival: Arrival) -> None:
        flow = self._flow
        await self._append(flow.run, arrival)
        flow.resize(sum(len(data) for _, data in arrival.parts))
        flow.spooled = self._reading.chunks if self._reading.done or not self.read_first else 0
        flow.progressed_at = flow.loop.time()
        flow.wake()

    async def _wait_for_room(self) -> bool:
        """False if the read must let go of its cursor."""
        flow, sizes = self._flow, self._flow.store.spool.sizes

        def has_room() -> bool:
            return sum(sizes.values()) < self._spool_limit or sizes[flow.run.id] <= self._reading.tail_bytes

        if self.read_first and sizes[flow.run.id] > self._spool_limit:
            raise BatchdError(
                f"daemon.spool_limit: {flow.job.place} reads everything first, and its records exceed"
                f" {self._spool_limit:.0f} bytes. Raise the limit, or turn read_first off."
            )
        while not self.read_first and not has_room():
            # An ALTER TABLE may be waiting for our cursor, and our marks for the ALTER.
            if flow.database_failing and not flow.source.paged:
                return False
            flow.spool_full = True
            flow.wake()
            await flow.until(lambda: has_room() or (flow.database_failing and not flow.source.paged), 1)
            flow.spool_full = False
        return True

    async def _queue_kept(self) -> None:
        flow, run = self._flow, self._flow.run
        picking = run.plan.trigger in ("retry", "dismiss")
        pages = (
            flow.store.kept.picked(run.job, run.plan.keys, run.id)
            if picking
            else flow.store.kept.deferred(run.job, run.id)
        )
        bulk, last = flow.job.sink.per != "record", None
        async for page in pages:
            if (room := self._room(run.plan.limit)) < len(page):
                del page[max(0, int(room)) :]
            if not page:
                break
            if run.plan.trigger == "dismiss":
                page = await self._release_superseded(page)
            if picking:
                await self._unmark(page)
            arrival = Arrival(queued=[each.key for each in page])
            for company, group in groupby(page, lambda each: (each.vintage, bulk and each.message)):
                if company != last:
                    self._cutter.close()
                last = company
                arrival.parts += self._cutter.cut(self._part_of(list(group)), {})
            self._reading.read += len(page)
            await self._store(arrival)

    def _part_of(self, group: list[Kept]) -> Part:
        sent = self._flow.run.plan.trigger == "dismiss"
        return Part(
            [each.record for each in group],
            settled={
                at: ("delivered", None, each.marks if each.outcome == Outcome.DELIVERED else None)
                for at, each in enumerate(group)
                if sent or each.outcome == Outcome.DELIVERED
            },
            origins=[each.origin for each in group],
            vintage=group[0].vintage,
        )

    async def _release_superseded(self, page: list[Kept]) -> list[Kept]:
        """Only the version that was sent can have arrived. One that came after it is left for the next run."""
        newer, rest = [each for each in page if each.superseded], [each for each in page if not each.superseded]
        for each in newer:
            each.outcome, each.superseded = Outcome.DEFERRED.value, False
        await self._flow.store.kept.write(self._flow.run.job, newer)
        return rest

    async def _unmark(self, page: list[Kept]) -> None:
        """Bring rows that were marked rejected back into the query, where the guard can read them afresh."""
        flow, marker = self._flow, self._flow.marker
        if marker and (marked := [each for each in page if each.before]):
            await flow.patiently(
                lambda: marker.undo([(each.record, each.marks or {}, each.before or {}) for each in marked])
            )
            for each in marked:
                each.gone, each.before = False, None
            await flow.store.kept.write(flow.run.job, marked)
