"""Times whole processes against servers of its own, checks their work, and prints tables.

usage: python -m tests.bench [peers[:WORK]] [limits] [sizes] [shapes] [daemon[:WORK]]

REPEATS (3) sets how many runs a best is taken from, and GIGABYTES ("0.1 1") the sizes.
"""

import asyncio
import os
import sys

from tests.bench.daemon import daemon
from tests.bench.limits import limits, sizes
from tests.bench.peers import peers
from tests.bench.rig import rig
from tests.bench.shapes import shapes

SUITES = {each.__name__: each for each in (peers, limits, sizes, shapes, daemon)}


async def main(names):
    async with rig(int(os.environ.get("REPEATS", 3))) as ready:
        for name, *only in (each.split(":") for each in names or SUITES):
            await SUITES[name](ready, *only)


asyncio.run(main(sys.argv[1:]))
