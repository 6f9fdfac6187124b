"""The daemon at rest, over time and under load, and how quickly commands answer."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

from batchd.cli.client import call
from tests.bench.peers import ORDERS, write_pull
from tests.bench.rig import table
from tests.support import eventually
from tests.support.project import BATCHD, toml

TICKER = """
import asyncio, pathlib, time, batchd

async def read(context):
    flag, worst = pathlib.Path(__file__).with_name("ticking"), 0
    flag.touch()
    while flag.exists():
        before = time.monotonic()
        await asyncio.sleep(0.005)
        worst = max(worst, time.monotonic() - before - 0.005)
    flag.with_name("stall").write_text(str(worst))
    return batchd.Page([])
"""


def cpu_seconds(daemon):
    tasks = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def footprint(daemon):
    return f"{daemon.memory():.1f} MB, {len(os.listdir(f'/proc/{daemon.process.pid}/fd'))} open files"


def write_jobs(rig, schedule):
    jobs = {f"j{n}": rig.project.job(**rig.job(job={"schedule": schedule(n), "timezone": "UTC"})) for n in range(200)}
    rig.write(tables={"jobs": jobs})


async def at_rest(rig):
    rig.fill(0)
    rig.forget()
    write_jobs(rig, lambda n: f"{n % 60} {n % 24} 29 2 *")
    async with rig.project.daemon() as daemon:
        await asyncio.sleep(2)
        before = cpu_seconds(daemon)
        await asyncio.sleep(30)
        yield (
            "Idle with 200 scheduled jobs",
            "0.5%, 80 MB",
            f"{(cpu_seconds(daemon) - before) / 30:.2%} of a core, {daemon.memory():.0f} MB",
        )
        for due in (1, 200):
            write_jobs(rig, lambda n, due=due: "* * * * *" if n < due else "0 0 29 2 *")
            await asyncio.sleep(3 if time.time() % 60 > 57 else 0)
            await rig.project.reload(daemon)
            ended = daemon.log.count("run ended")
            await eventually(lambda: daemon.log.count("run ended") >= ended + due, 120)  # noqa: B023  # awaited at once
            runs = await rig.project.ask("runs", "--count", due)
            assert {run["state"] for run in runs} == {"succeeded"}
            late = max(
                datetime.fromisoformat(run["started_at"]) - datetime.fromisoformat(run["scheduled_at"]) for run in runs
            )
            yield f"The latest start, with {due} of them due at once", "100 ms", f"{late.total_seconds() * 1000:.0f} ms"


async def over_time(rig):
    rig.fill(20)
    rig.write()
    async with rig.project.daemon() as daemon:
        marks = []
        for number in range(1, 1101):
            rig.db("UPDATE customers SET sync_status = 'PENDING'")
            assert call(rig.project.file, "run", job="j")["run"]["delivered"] == 20
            if number % 10 == 0:
                await rig.project.reload(daemon)
            if number in (100, 600, 1100):
                await asyncio.sleep(0.5)
                marks.append(footprint(daemon))
    yield "Warm; after 500 runs and 50 reloads; after 1,000 and 100", "no growth", "; ".join(marks)


async def commands(rig):
    with closing(sqlite3.connect(rig.project.state / "state.db")) as state, state:
        columns = "job, unfinished, ended_at, plan, reading, tally, standing"
        while state.execute("SELECT count(*) FROM runs").fetchone()[0] < 100_000:
            state.execute(f"INSERT INTO runs ({columns}) SELECT {columns} FROM runs LIMIT 20000")

    async def best(command):
        return f"{min([(await rig.time(BATCHD, command)).seconds for _ in range(5)]):.2f} s"

    alone = [await best("check"), await best("status")]
    async with rig.project.daemon():
        yield (
            "With 100,000 runs in history: `check`, `status`, and `status` through the daemon",
            "0.4 s",
            ", ".join([*alone, await best("status")]),
        )


async def under_load(rig):
    project = rig.project
    (project.directory / "ticker.py").write_text(TICKER)
    ticker = {"source": {"python": "ticker.py:read"}, "sink": {"api": "crm"}}
    for name, rows in (("one POST a row", 40_000), ("500 rows a POST", 300_000), ("pages into a table", 0)):
        rig.fill(rows)
        rig.forget()
        rig.db("DROP TABLE IF EXISTS orders")
        rig.db(ORDERS)
        rig.write(bulk=rows > 40_000) if rows else write_pull(rig, "/pages/200000")
        project.file.write_text(project.file.read_text().replace("jobs = {", f"jobs = {{ticker = {toml(ticker)}, "))
        async with project.daemon():
            ticking = await project.start("run", "ticker")
            await eventually((project.directory / "ticking").exists)
            run, waits = await project.start_run(), [0]
            while run.process.returncode is None:
                began = time.monotonic()
                call(project.file, "status")
                waits.append(time.monotonic() - began)
                await asyncio.sleep(0.1)
            (await run.wait()).has(0)
            (project.directory / "ticking").unlink()
            await ticking.wait()
        stall = float((project.directory / "stall").read_text())
        yield (
            f"Flat out, {name}: another job's longest stall; the slowest answer to `status`",
            "50 ms",
            f"{stall * 1000:.0f} ms; {max(waits) * 1000:.0f} ms",
        )


WORK = {each.__name__: each for each in (at_rest, over_time, commands, under_load)}


async def daemon(rig, only=None):
    rows = [each for name, work in WORK.items() if only in (None, name) async for each in work(rig)]
    table("The daemon", ["What", "Goal", "Measured"], rows)
