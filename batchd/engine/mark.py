"""Step four: write outcomes back to the source, then take their records out of the spool."""

import asyncio
from collections import defaultdict
from typing import TypeAlias

from batchd.codec import idempotency_key
from batchd.engine.chunk import OUTCOMES, Chunk, journaled, latest
from batchd.engine.flow import Flow
from batchd.engine.protocols import Marked
from batchd.engine.tally import count_chunk, count_reason, log_chunk
from batchd.errors import BatchdError
from batchd.logs import log
from batchd.model import Record, Vintage
from batchd.store.kept import Kept
from batchd.store.spool import Departure, Entry

Batch: TypeAlias = list[tuple[Chunk, list[Entry]]]
Group: TypeAlias = list[tuple[Chunk, Entry]]

BATCH_RECORDS, BATCH_BYTES = 4000, 2**20
LINGER = 0.2
"""Seconds that a finished chunk waits for others to share its transaction."""
OVERDUE = 10
"""Seconds after which a slow chunk's outcomes are marked without waiting for the rest of it."""
LANES = 2
"""One transaction can be built while the database works on the other."""


def waiting_in(journal: dict[int, list[Entry]]) -> dict[str, int]:
    counts: dict[str, int] = defaultdict(int)
    for entries in journal.values():
        for entry in latest(entries):
            if entry.state in OUTCOMES:
                counts[entry.state] += len(entry.positions)
    return dict(counts)


class Marking:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._closing, self._failed = flow, False, False

    async def recover(self, journal: dict[int, list[Entry]]) -> None:
        """Write the marks that an earlier process left unwritten."""
        flow, batch = self._flow, Batch()
        async for chunk in journaled(flow.store.spool, flow.run, journal):
            if chunk.settled:
                batch.append((chunk, chunk.settled))
            if sum(each.size for each, _ in batch) >= BATCH_BYTES:
                await self._finish(batch, repeated=True)
                batch = []
        await self._finish(batch, repeated=True)

    async def mark(self) -> None:
        async with asyncio.TaskGroup() as lanes:
            for lane in range(LANES):
                lanes.create_task(self._lane(first=lane == 0))
        # A run that has stopped early is when its log is wanted most.
        flow = self._flow
        if rest := [entry for chunk in flow.window.values() if chunk.requests for entry in log_chunk(flow, chunk, {})]:
            await flow.store.spool.finish(flow.run, Departure(log=rest))

    def close(self) -> None:
        """No more outcomes will come: mark all that there are."""
        self._closing = True
        self._flow.wake()

    async def _lane(self, *, first: bool) -> None:
        flow = self._flow
        try:
            while not self._failed:
                if first:
                    await flow.until(lambda: flow.ripe or flow.ending or self._closing, OVERDUE)
                    await flow.until(lambda: self._is_full() or self._is_awaited() or self._closing, LINGER)
                else:
                    await flow.until(lambda: (flow.proven and self._is_full()) or self._closing)
                if batch := self._take(unripe=first):
                    await self._finish(batch)
                elif self._closing:
                    return
        except Exception as error:
            self._failed = True
            flow.stop(error)

    def _is_awaited(self) -> bool:
        flow = self._flow
        return bool(flow.ripe and (flow.wants_marks or flow.holds))

    def _is_full(self) -> bool:
        ripe = self._flow.ripe
        return bool(ripe) and (
            len(ripe) * len(ripe[0].records) >= BATCH_RECORDS or len(ripe) * ripe[0].size >= BATCH_BYTES
        )

    def _take(self, *, unripe: bool) -> Batch:
        flow, chunks, records, size = self._flow, [], 0, 0
        while flow.ripe and records < BATCH_RECORDS and size < BATCH_BYTES:
            chunks.append(chunk := flow.ripe.popleft())
            records, size = records + len(chunk.records), size + chunk.size
        if unripe and not flow.ripe:
            overdue = flow.loop.time() - OVERDUE
            chunks += [
                chunk
                for chunk in flow.window.values()
                if chunk.unsettled and (flow.ending or self._closing or (chunk.started or overdue) <= overdue)
            ]
        batch = [(chunk, chunk.settled) for chunk in chunks if chunk.settled]
        for chunk in chunks:
            chunk.settled = []
        return batch

    async def _finish(self, batch: Batch, *, repeated: bool = False) -> None:
        if not batch:
            return
        flow, departure = self._flow, Departure()
        groups: dict[tuple[str, Vintage], Group] = defaultdict(list)
        for chunk, entries in batch:
            for entry in entries:
                groups[entry.state, chunk.vintage].append((chunk, entry))
        written = [
            (outcome, group, await self._write(outcome, group, vintage)) for (outcome, vintage), group in groups.items()
        ]

        # Nothing is awaited from here to the store's call, so the tally that it stores matches the spool.
        for outcome, group, marked in written:
            self._account(outcome, group, marked, departure)
            if outcome == "delivered":  # a mark that is repeated after a crash finds its own rows gone
                flow.run.tally.changed += len(marked.changed) + (0 if repeated else len(marked.left))
        whole = []
        for chunk, entries in batch:
            positions = [at for entry in entries for at in entry.positions]
            chunk.unfinished -= len(positions)
            if chunk.unfinished:
                departure.finished.append((chunk.number, Entry(positions, "finished")))
            else:
                departure.chunks.append(chunk.number)
                whole.append(chunk)
            departure.log += count_chunk(flow, chunk, entries)
        flow.run.standing.waiting = dict(flow.waiting)
        await flow.store.spool.finish(flow.run, departure)

        for chunk in whole:
            flow.release(chunk)
        log.debug("chunks marked", chunks=departure.chunks)
        flow.proven |= any(outcome == "delivered" for outcome, _ in groups)
        flow.holds.discard(flow.marker)
        flow.progressed_at = flow.loop.time()
        flow.wake()

    async def _write(self, outcome: str, group: Group, vintage: Vintage) -> Marked:
        flow, marker = self._flow, self._flow.marker
        if not marker or outcome not in marker.outcomes:
            return Marked()
        if outcome == "rejected":
            await self._remember_before(group)
        # Rows whose marks could not be rendered go last and are left out, so that positions hold for the others.
        group.sort(key=lambda pair: _lacks_marks(pair[1]))
        records, marks = list[Record](), {}
        for chunk, entry in group:
            if not _lacks_marks(entry):
                if entry.marks:
                    marks[len(records)] = entry.marks
                records += [chunk.records[at] for at in entry.positions]
        marked = await flow.patiently(lambda: marker.mark(outcome, records, marks, vintage)) if records else Marked()
        if marked.stop:
            flow.stop(BatchdError(marked.stop))
        if outcome == "delivered":
            marked.refused |= dict(enumerate([entry.error for _, entry in group if entry.error], len(records)))
        return marked

    async def _remember_before(self, group: Group) -> None:
        """Stored before the mark overwrites it: after a crash in between, it could not be read again."""
        flow, marker = self._flow, self._flow.marker
        if marker and (
            new := [index for index, (_, entry) in enumerate(group) if entry.marks and entry.before is None]
        ):
            records = [group[index][0].records[group[index][1].positions[0]] for index in new]
            for index, before in zip(new, await flow.patiently(lambda: marker.before(records)), strict=True):
                group[index] = (group[index][0], group[index][1]._replace(before=before))
            await asyncio.gather(
                *(flow.store.spool.settle(flow.run.id, chunk.number, [entry]) for chunk, entry in group)
            )

    def _account(self, outcome: str, group: Group, marked: Marked, departure: Departure) -> None:
        """Decide what the job is to remember of these records."""
        flow, identity, index = self._flow, self._flow.identity, 0
        remembers = outcome == "delivered" and flow.job.source.remembers
        for chunk, entry in group:
            records = [chunk.records[at] for at in entry.positions]
            if remembers:
                departure.digests |= zip(identity.keys(records), identity.digests(records), strict=True)
            if outcome in ("delivered", "skipped") and (chunk.origins or chunk.waits):
                departure.drop += identity.keys(records)
            if outcome != "skipped" and (outcome != "delivered" or marked.refused):
                for offset, (at, record) in enumerate(zip(entry.positions, records, strict=True), index):
                    if outcome != "delivered" or offset in marked.refused:
                        departure.keep.append(self._keep(chunk, entry, at, record, marked, offset))
            index += len(records)

    def _keep(self, chunk: Chunk, entry: Entry, position: int, record: Record, marked: Marked, index: int) -> Kept:
        flow, identity, outcome = self._flow, self._flow.identity, entry.state
        after = marked.after[index] if index < len(marked.after) else record
        if after is not None and index not in marked.changed:
            record = after  # what our own mark has changed is no edit
        error = marked.refused[index] if outcome == "delivered" else entry.error or outcome
        [value], [key], origin = identity.values([record]), identity.keys([record]), chunk.origin(position)
        flow.run.tally.unmarked += outcome == "delivered"
        count_reason(flow.run.tally, "unmarked" if outcome == "delivered" else outcome, error, key)
        rejected = outcome == "rejected"
        return Kept(
            key=key,
            shown_key=key if value is None else value,
            outcome=outcome,
            error=error,
            run=flow.run.id,
            record=record,
            gone=after is None,
            # A server would answer a rejected request's key with the same rejection, whatever has been mended.
            origin=idempotency_key(origin.encode()) if rejected else origin,
            message="" if rejected else chunk.origin(entry.positions[0]),
            vintage=chunk.vintage,
            marks=entry.marks,
            before=entry.before,
        )


def _lacks_marks(entry: Entry) -> bool:
    return bool(entry.error) if entry.state == "delivered" else not entry.marks
