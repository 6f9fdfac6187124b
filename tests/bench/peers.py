"""batchd beside dlt and a plain script."""

from tests.bench.rig import table
from tests.support.project import BATCHD

ORDERS = "CREATE TABLE orders (id BIGINT PRIMARY KEY, email TEXT, total DOUBLE, state TEXT, updated_at DATETIME(6))"
RUN = (BATCHD, "run", "j")


def cell(timing):
    return f"{timing.seconds:.2f} s, {timing.megabytes:.0f} MB"


def row(work, goal, ours, **others):
    return [
        work,
        goal,
        cell(ours),
        *(
            f"{cell(each)}: **{each.seconds / ours.seconds:.2f}x**" if each else ""
            for each in (others.get("dlt"), others.get("other"))
        ),
    ]


def write_pull(rig, path, source=None, job=None):
    paging = source or {"params": {"after": "{{ cursor }}"}, "next": "{{ response.next }}"}
    rig.project.write(
        job={"chunk_size": 500} | (job or {}),
        source={"api": "crm", "path": path, "key": "id", "records": "{{ response.items }}"} | paging,
        sink={"database": "shop", "table": "orders", "key": "id"},
        api={"base_url": rig.url},
    )


async def pull(rig, rows, command=RUN, into="orders", repeats=None):
    timings = []
    for _ in range(repeats or rig.repeats):
        rig.db("DROP TABLE IF EXISTS orders, dlt_orders, _dlt_loads, _dlt_version, _dlt_pipeline_state")
        rig.db(f"DROP DATABASE IF EXISTS {rig.db.name}_staging")
        rig.db(ORDERS)
        rig.forget()
        timings.append(await rig.time(*command))
        assert rig.db.column(f"SELECT COUNT(*) FROM {into}") == [rows]
    return min(timings, key=lambda each: each.seconds)


async def per_record(rig):
    rig.write()
    rig.project.environment["WORKERS"] = "4"
    dlt = await rig.push(40_000, *rig.peer("dlt", "/instant", "record"))
    del rig.project.environment["WORKERS"]
    script = await rig.push(40_000, *rig.peer("script", "/instant", "record"))
    yield row(
        "40,000 rows, one POST each, instant API", "3x dlt, 1x script", await rig.push(40_000), dlt=dlt, other=script
    )


async def long_tail(rig):
    for spread, tail in ((0.6, "100 ms"), (0.8, "160 ms")):  # log-normal, with a median of 25 ms
        rig.write(f"/slow/{spread}")
        ours = await rig.push(40_000, repeats=1)
        script = await rig.push(40_000, *rig.peer("script", f"/slow/{spread}", "record"), repeats=1)
        share = 40_000 / ours.seconds / (32 / ours.api["latency"])
        work = f"The same at a median of 25 ms, and 1% over {tail}: {share:.0%} of concurrency / mean latency"
        yield row(work, "2.5x script, 90%", ours, other=script)


async def bulk(rig):
    dlt, script = [await rig.push(300_000, *rig.peer(name, "/instant", "bulk")) for name in ("dlt", "script")]
    for guard, work, goal in (
        (False, "300,000 rows, 500 a POST, `guard = false`", "2x dlt"),
        (True, "The same with the guard on", "1.5x dlt, 1x script"),
    ):
        rig.write(bulk=True, mark={"guard": guard})
        yield row(work, goal, await rig.push(300_000), dlt=dlt, other=script)


async def pages(rig):
    write_pull(rig, "/pages/200000")
    ours, dlt = (
        await pull(rig, 200_000),
        await pull(rig, 200_000, rig.peer("dlt", "/pages/200000", "pull"), "dlt_orders"),
    )
    yield row("200,000 records in pages of 500, into a table", "3x dlt", ours, dlt=dlt)
    write_pull(rig, "/pages/2000000")
    yield row("Ten times as many", "flat memory", await pull(rig, 2_000_000, repeats=1))
    timings = []
    for job in ({}, {"concurrency": 1}):
        write_pull(rig, "/numbered/10000", {"params": {"page": "{{ page }}"}}, job)
        timings.append(await pull(rig, 10_000, repeats=1))
    yield row("200 numbered pages at 50 ms, beside one at a time", "3x", timings[0], other=timings[1])


async def only_changed(rig):
    rig.fill(1_000_000)
    rig.write(bulk=True, source={"only_changed": True}, mark=False)
    rig.forget()
    await rig.time(*RUN)
    ours, reads = [], []
    for number in range(rig.repeats):
        rig.db(f"UPDATE customers SET full_name = 'Renamed' WHERE id % 100 = {number}")
        ours.append(await rig.time(*RUN))
        assert ours[-1].api["rows"] == 10_000
        reads.append(await rig.time(*rig.peer("script", "", "read")))
    best, read = (min(each, key=lambda timing: timing.seconds) for each in (ours, reads))
    yield row("`only_changed`, 1% of 1,000,000 rows, beside a bare read", "0.5x", best, other=read)


WORK = {each.__name__: each for each in (per_record, long_tail, bulk, pages, only_changed)}


async def peers(rig, only=None):
    rows = [each for name, work in WORK.items() if only in (None, name) async for each in work(rig)]
    table("Beside the peers", ["Work", "Goal", "batchd", "dlt", "The script"], rows)
