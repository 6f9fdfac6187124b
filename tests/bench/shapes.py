"""Work that the code was not tuned for, each beside its plain neighbour."""

import asyncio
import time

from tests.bench.rig import BODY, QUERY, Timing, table
from tests.support.project import ROOT

BULK, SINGLE = 200_000, 20_000
KINDS = [("INT", "seq"), ("VARCHAR(40)", "MD5(seq)"), ("DECIMAL(12,2)", "seq / 100"), ("DATETIME", "NOW()")]
WIDE = [(f"c{n} {KINDS[n % 4][0]}", KINDS[n % 4][1]) for n in range(56)]
FILTERED = {
    "email": "{{ record.email | lower | trim }}",
    "name": "{{ record.full_name | upper }} ({{ record.id }})",
    "data": "{{ record.payload | b64encode }}",
}
REMOTE, REMOTE_ITEM = (
    {"delivered": {"sync_status": "SYNCED", "remote": f"{{{{ {of}.id }}}}"}} for of in ("response", "item")
)
BY_POSITION = {"results": {"items": "{{ response }}", "outcome": "delivered"}}
COMPOSITE = {"key": ["shop", "id"], "query": QUERY.replace("id,", "shop, id,").replace("BY id", "BY shop, id")}

# Name: rows, whether it is measured by the byte, the job, the table.
BULK_SHAPES = {
    "60 columns": (
        30_000,
        True,
        {"body": None, "source": {"query": QUERY.replace("id, email, full_name, payload", "*")}},
        {"more": WIDE},
    ),
    "1 MB rows": (300, True, {}, {"payload": "REPEAT(MD5(seq), 32768)"}),
    "UUID keys": (BULK, False, {}, {"key": "id BINARY(16)", "value": "UNHEX(MD5(seq))"}),
    "UUID keys, read in no order": (
        BULK,
        False,
        {"source": {"query": QUERY.replace("BY id", "BY email")}},
        {"key": "id CHAR(36)", "value": "MD5(seq)"},
    ),
    "Composite keys": (
        BULK,
        False,
        {"source": COMPOSITE},
        {"key": "shop INT, id INT", "value": "seq DIV 1000, seq % 1000", "primary": "shop, id"},
    ),
    "Sparse keys": (BULK, False, {}, {"value": "seq * 7 + seq % 3"}),
    "A remote id for each row": (
        BULK,
        False,
        {"path": "/ids", "sink": BY_POSITION, "mark": REMOTE_ITEM},
        {"more": [("remote INT", "NULL")]},
    ),
    "Templates with filters": (BULK, False, {"body": FILTERED}, {}),
    "Chunks of 10,000": (BULK, False, {"job": {"chunk_size": 10_000}}, {}),
}
SINGLE_SHAPES = {
    "A remote id for each row": ({"mark": REMOTE}, {"more": [("remote INT", "NULL")]}),
    "Templates with filters": ({"body": FILTERED}, {}),
    "Form bodies": ({"sink": {"format": "form"}}, {}),
    "Chunks of 1": ({"job": {"chunk_size": 1}}, {}),
    "Chunks of 10,000": ({"job": {"chunk_size": 10_000}}, {}),
    '`on_unknown = "keep"`': ({"sink": {"on_unknown": "keep"}}, {}),
}


def row(name, timing, plain, unit):
    cost = timing.seconds / timing.api[unit] / (plain.seconds / plain.api[unit])
    return [
        name,
        f"{timing.api['rows']:,}",
        f"{timing.seconds:.2f} s",
        f"{cost:.2f}x a {unit[:-1]}",
        f"{timing.megabytes:.0f} MB",
    ]


async def through_daemon(rig, count):
    """`count` jobs at once, which share the rows."""
    rig.forget()
    jobs = {}
    for n in range(count):
        rig.fill(SINGLE // count, name=f"t{n}")
        source = {
            "query": QUERY.replace("customers", f"t{n}").replace(
                "email", f"REPLACE(email, 'user', 'user{n + 10}') AS email"
            )
        }
        jobs[f"j{n}"] = rig.project.job(**rig.job(body=BODY, source=source, mark={"table": f"t{n}"}))
    rig.write(tables={"jobs": jobs})
    async with rig.project.daemon() as daemon:
        began = time.monotonic()
        for result in await asyncio.gather(*(rig.project.run(job=name) for name in jobs)):
            result.has(0, delivered=SINGLE // count)
        return Timing(time.monotonic() - began, daemon.memory("VmHWM"), await rig.figures())


async def shapes(rig):
    headings = ["Shape", "Rows", "Time", "Cost beside the plain one", "Peak memory"]
    rig.write(bulk=True)
    rows = [row("Plain", plain := await rig.push(BULK), plain, "rows")]
    for name, (count, by_byte, job, shape) in BULK_SHAPES.items():
        rig.write(bulk=True, **job)
        rows.append(row(name, await rig.push(count, **shape), plain, "bytes" if by_byte else "rows"))
    table("Other shapes: 500 rows a POST, guarded", headings, rows)

    rig.write()
    rows = [row("Plain", plain := await rig.push(SINGLE), plain, "requests")]
    if (binary := ROOT / "dist/batchd").exists():
        rows.append([*row("The single file", await rig.push(SINGLE, binary, "run", "j"), plain, "requests")[:-1], ""])
    for name, (job, shape) in (
        SINGLE_SHAPES | {"HTTPS": ({"api": {"base_url": rig.https_url, "ca_file": "ca.pem"}}, {})}
    ).items():
        rig.write(**job)
        rows.append(row(name, await rig.push(SINGLE, **shape), plain, "requests"))
    for name, count in (("Through the daemon", 1), ("Ten jobs at once, through the daemon", 10)):
        rows.append(row(name, await through_daemon(rig, count), plain, "requests"))
    table("Other shapes: one POST a row", headings, rows)
