"""How much of a strict limit is used, and whether memory and time stay in proportion."""

import os

from tests.bench.rig import table


async def limits(rig):
    rows = []
    for limit, configured, count in (*((n, f"{n}/s", 10 * n) for n in (10, 100, 1000, 5000)), (100, None, 5000)):
        rig.write(f"/strict/{limit}", api={"rate_limit": configured, "concurrency": 32 if configured else 5})
        api = (await rig.push(count, repeats=1)).api
        rows.append(
            [
                f"{limit:,}/s",
                configured or "none",
                f"{count:,}",
                f"{(count - 1) / api['span'] / limit:.1%}",
                api["refused"],
            ]
        )
    table("A strict sliding window", ["The server allows", "`rate_limit`", "Rows", "Used", "429s"], rows)


async def sizes(rig):
    rows = []
    rig.write(bulk=True, api={"concurrency": 5})
    for gigabytes in map(float, os.environ.get("GIGABYTES", "0.1 1").split()):
        timing = await rig.push(int(gigabytes * 1e6), payload="REPEAT(MD5(seq), 30)", repeats=1)
        rows.append(
            [
                f"{gigabytes:g} GB",
                f"{timing.seconds:.1f} s",
                f"{timing.seconds / gigabytes:.1f} s",
                f"{timing.megabytes:.0f} MB",
            ]
        )
    table("Rows of 1 kB, 500 a POST, guarded", ["Size", "Time", "For each GB", "Peak memory"], rows)
