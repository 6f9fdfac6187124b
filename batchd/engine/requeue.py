"""Kept records on their way back: which are due, and what has become of their rows."""

from collections.abc import AsyncGenerator

from batchd.engine.admit import by_vintage
from batchd.engine.flow import Flow
from batchd.model import Outcome
from batchd.store.kept import Kept
from batchd.store.spool import Part


async def review_kept(flow: Flow) -> None:
    """Note which kept rows have left the query, so that their return can be told from their staying."""
    if not (flow.guard and flow.marker) or flow.run.reading.pages:
        return
    async for page in flow.store.kept.present(flow.run.job):
        for vintage, group in by_vintage([each for each in page if each.outcome != Outcome.DEFERRED]).items():
            fresh = await flow.fresh([each.record for each in group], vintage)
            gone = [each for each, now in zip(group, fresh, strict=True) if now is None]
            for each in gone:
                each.gone = True
            forgotten = [each.key for each in gone if each.dismissed]
            await flow.store.kept.write(flow.run.job, [each for each in gone if not each.dismissed], forgotten)


async def due_kept(flow: Flow, room: float) -> AsyncGenerator[list[Kept], None]:
    """Up to `room` records: the deferred ones, or those that `retry` or `dismiss` has picked."""
    run, kept = flow.run, flow.store.kept
    picking = run.plan.trigger in ("retry", "dismiss")
    async for page in kept.picked(run.job, run.plan.keys, run.id) if picking else kept.deferred(run.job, run.id):
        if room <= 0:
            return
        page = page[: int(min(room, len(page)))]
        room -= len(page)
        if run.plan.trigger == "dismiss":
            newer, page = [each for each in page if each.superseded], [each for each in page if not each.superseded]
            for each in newer:
                each.queue_newer_version()
            await kept.write(run.job, newer)
        if picking:
            await _unmark(flow, page)
        yield page


def part_of(flow: Flow, group: list[Kept]) -> Part:
    """Records that are known to have arrived are only to be marked."""
    return Part(
        [each.record for each in group],
        settled={
            at: ("delivered", None, each.marks if each.outcome == Outcome.DELIVERED else None)
            for at, each in enumerate(group)
            if flow.run.plan.trigger == "dismiss" or each.outcome == Outcome.DELIVERED
        },
        origins=[each.origin for each in group],
        vintage=group[0].vintage,
    )


async def _unmark(flow: Flow, page: list[Kept]) -> None:
    """Bring rows that were marked rejected back into the query, where the guard can read them afresh."""
    if (marker := flow.marker) and (marked := [each for each in page if each.before]):
        rows = [(each.record, each.marks or {}, each.before or {}) for each in marked]
        await flow.patiently(lambda: marker.undo(rows))
        for each in marked:
            each.gone, each.before = False, None
        await flow.store.kept.write(flow.run.job, marked)
