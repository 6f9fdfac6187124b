"""Starts each job's runs on its schedule. Every job has a task of its own, so none can disturb another."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from batchd.config.settings import Job
from batchd.daemon import slots
from batchd.errors import headline
from batchd.logs import internal, log
from batchd.runner.attempt import Attempt
from batchd.runner.plan import Order
from batchd.runner.runner import Runner
from batchd.store.runs import Run

NAP = 10
"""The longest sleep, in seconds. Timers do not notice a clock that was stepped, or a host that was suspended."""
CORRECTION = 86400
"""A clock that goes back by more than this was wrong before, and what it had us take does not count."""


class Scheduler:
    def __init__(self, runner: Runner, tasks: asyncio.TaskGroup, clock: Callable[[], float] = time.time) -> None:
        self._runner, self._tasks, self._clock = runner, tasks, clock
        self._timetables: dict[str, _Timetable] = {}

    def refresh(self, name: str | None = None) -> None:
        """The settings have changed, or one job was paused or resumed, or the runner is stopping."""
        for each in () if self._runner.stopping else self._runner.config.settings.jobs.keys() - self._timetables.keys():
            self._timetables[each] = _Timetable(each, self._runner, self._clock)
            self._tasks.create_task(self._keep(each))
        for each, timetable in self._timetables.items():
            if name in (None, each):
                timetable.changed.set()

    async def _keep(self, name: str) -> None:
        await self._timetables[name].keep()
        del self._timetables[name]


class _Timetable:
    def __init__(self, name: str, runner: Runner, clock: Callable[[], float]) -> None:
        self._name, self._runner, self._clock = name, runner, clock
        self.changed = asyncio.Event()
        self._free_since = clock()
        self._blocked_at: float | None = None
        """When an old run last failed to finish. It is tried again at the next scheduled time."""
        self._owes_resume = True

    async def keep(self) -> None:
        runner = self._runner
        while not runner.stopping:
            self.changed.clear()
            try:
                if job := runner.config.settings.jobs.get(self._name):
                    await self._step(job)
                else:
                    await runner.store.notes.write(f"jobs.{self._name}", {"slot": None})
                    if not self.changed.is_set():
                        return
            except Exception as error:
                log.error("schedule failed", job=self._name, error=headline(internal(error)))
                await self._sleep_until(self._clock() + 60)

    async def _step(self, job: Job) -> None:
        runner, notes = self._runner, self._runner.store.notes
        stored = await notes.of(job.place)
        if not job.schedule or not job.enabled or stored.get("paused"):
            if stored.get("slot"):  # a job that is off misses nothing
                await notes.write(job.place, {"slot": None})
            self._owes_resume, self._blocked_at = True, None
            return await self._sleep_until(math.inf)
        now, timing = self._clock(), (job.schedule, job.zone.key)
        timing_then, last = stored.get("slot") or (None, now)
        if timing_then != timing or last > now + CORRECTION:
            last = now if last > now + CORRECTION else max(last, now)
            await notes.write(job.place, {"slot": (timing, last)})
        if claim := runner.claims.get(job.name):
            await claim.released.wait()
            self._free_since = self._clock()
            return None
        if self.changed.is_set():
            return None
        slot = slots.due(job, last, now, self._free_since)
        if self._blocked_at is not None and slots.after(job, self._blocked_at) > now:
            slot = None
        if slot is not None or (self._owes_resume and job.missed != "skip"):
            return await self._run(job, slot, timing)
        return await self._sleep_until(slots.after(job, max(last, now)))

    async def _run(self, job: Job, slot: float | None, timing: object) -> None:
        """The unfinished run goes first. Without a `slot`, it is all there is to do."""
        runner, self._owes_resume, self._blocked_at = self._runner, False, None
        async with runner.claim(job) as claim:
            old = await runner.resumable(claim, by_hand=slot is None)
            if isinstance(old, Run) and (slot is not None or old.plan.trigger == "schedule"):
                old = await runner.resume(claim, old)
            if isinstance(old, Attempt) and old.run.unfinished:
                self._blocked_at = self._clock()
            elif slot is not None and not claim.stopped:
                order = Order(trigger="schedule", at=datetime.fromtimestamp(slot, job.zone))
                if (await runner.begin(claim, order, {"slot": (timing, slot)})).run.unfinished:
                    self._blocked_at = self._clock()
            elif old is None:
                return
        self._free_since = self._clock()

    async def _sleep_until(self, instant: float) -> None:
        while not self.changed.is_set() and (left := instant - (then := self._clock())) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if left == math.inf else min(left, NAP)):
                    await self.changed.wait()
            if self._clock() < then - CORRECTION:
                return
