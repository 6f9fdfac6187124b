"""The benchmarks' API, in a process of its own. It prints its ports once it listens.

usage: server.py PEM_FILE
"""

import asyncio
import json
import math
import random
import re
import ssl
import sys
import time
from collections import deque

from aiohttp import web

KEPT_BYTES = 400e6
ADDRESS = re.compile(rb"(?i)user(\d+)(?:@|%40)")


class Handler:
    def __init__(self):
        self.reset()

    def reset(self):
        self.bodies, self.size, self.rows, self.times, self.refused, self.latency = [], 0, 0, [], 0, 0
        self.window, self.chance = deque(), random.Random(1)

    async def __call__(self, request):
        kind, _, argument = request.path[1:].partition("/")
        if kind == "figures":
            return web.json_response(self.figures())
        if kind in ("pages", "numbered"):
            return await self.page(request, kind, int(argument))
        now, body = time.monotonic(), await request.content.read()
        if kind == "strict":
            while self.window and now - self.window[0] >= 1:
                self.window.popleft()
            if len(self.window) >= int(argument):
                self.refused += 1
                return web.Response(status=429, headers={"Retry-After": "1"})
            self.window.append(now)
        self.times.append(now)
        self.size += len(body)
        if self.size < KEPT_BYTES:
            self.bodies.append(body)
        else:
            self.rows += body.count(b"@example.com")
        if kind == "slow":
            await asyncio.sleep(self.chance.lognormvariate(math.log(0.025), float(argument)))
            self.latency += time.monotonic() - now
        answer = b'{"id":%d}' % len(self.times)
        if kind == "ids":
            answer = json.dumps([{"id": int(number)} for number in ADDRESS.findall(body)]).encode()
        return web.Response(body=answer, content_type="application/json")

    async def page(self, request, kind, total):
        self.times.append(time.monotonic())
        size = 500 if kind == "pages" else 50
        start = int(request.query.get("after", 0)) if kind == "pages" else (int(request.query["page"]) - 1) * size
        if kind == "numbered":
            await asyncio.sleep(0.05)
        order = (
            b'{"id":%d,"email":"user%d@example.com","total":%d.25,"state":"paid","updated_at":"2026-03-01T10:00:00Z"}'
        )
        items = b",".join([order % (n, n, n % 1000) for n in range(start, min(start + size, total))])
        after = b"%d" % (start + size) if start + size < total else b"null"
        return web.Response(body=b'{"items":[%b],"next":%b}' % (items, after), content_type="application/json")

    def figures(self):
        """What has arrived since the last call. `rows` counts different addresses."""
        found = {
            "rows": self.rows + len({number for body in self.bodies for number in ADDRESS.findall(body)}),
            "requests": len(self.times),
            "bytes": self.size,
            "refused": self.refused,
            "span": self.times[-1] - self.times[0] if self.times else 0,
            "latency": self.latency / max(1, len(self.times)),
        }
        self.reset()
        return found


async def main(pem):
    await (runner := web.ServerRunner(web.Server(Handler(), access_log=None))).setup()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    for tls in (None, context):
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
    print(*(port for _, port in runner.addresses), flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
