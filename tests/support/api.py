"""A stand-in API on a real socket, which records what it is sent."""

import asyncio
import inspect
import json
import time
from dataclasses import dataclass
from decimal import Decimal

from aiohttp import web

DROP = object()
"""As an answer: close the connection without a reply."""


@dataclass
class Seen:
    raw: web.BaseRequest
    body: bytes
    at: float
    status: int | None = None

    def __getattr__(self, name):
        return getattr(self.raw, name)

    @property
    def json(self):
        return json.loads(self.body, parse_float=Decimal)

    @property
    def key(self):
        return self.raw.headers.get("Idempotency-Key")

    @property
    def ids(self):
        body = self.json
        return [each["id"] for each in (body if isinstance(body, list) else [body])]


class Api:
    """`answer(request)` may be async, and gives a status, a JSON body, or (status, body[, headers])."""

    def __init__(self, ssl=None):
        self.answer = lambda request: 200
        self.requests, self.in_flight, self.most_in_flight, self._ssl = [], 0, 0, ssl

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._ssl).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http{'s' if self._ssl else ''}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, raw):
        at = time.monotonic()
        try:
            request = Seen(raw, await raw.content.read(), at)
        except OSError:
            return web.Response()
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            answer = self.answer(request)
            answer = await answer if inspect.isawaitable(answer) else answer
        finally:
            self.in_flight -= 1
        if answer is DROP:
            if raw.transport:
                raw.transport.abort()
            return web.Response()
        response = answer if isinstance(answer, web.StreamResponse) else _response(answer)
        request.status = response.status
        return response

    @property
    def ids(self):
        """Every record that was sent, in order of arrival."""
        return [each for request in self.requests for each in request.ids]

    @property
    def accepted(self):
        return sorted(each for request in self.requests if request.status in (200, 201) for each in request.ids)

    def hold(self, which=lambda request: True, then=200):
        """Keep the matching requests waiting until the returned event is set."""
        release = asyncio.Event()

        async def answer(request):
            if which(request):
                await release.wait()
            return then(request) if callable(then) else then

        self.answer = answer
        return release

    def script(self, *answers):
        """Give these answers in turn, and the last one from then on."""
        queue = list(answers)
        self.answer = lambda _: queue.pop(0) if len(queue) > 1 else queue[0]


def _response(answer):
    if not isinstance(answer, tuple):
        answer = (answer, {}) if isinstance(answer, int) else (200, answer)
    status, body, *headers = answer
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return web.Response(
        status=status, body=data, headers=headers[0] if headers else None, content_type="application/json"
    )
