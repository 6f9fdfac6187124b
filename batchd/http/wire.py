"""One request and its reply, with a deadline and a size cap, and nothing done behind the limiter's back.

This uses aiohttp's connector without a session. A session would follow redirects, keep cookies and silently repeat
a PUT after a disconnect; it cannot say whether a failed request was ever written; and it costs a third more CPU.
"""

import asyncio
import os
import ssl
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult

import aiohttp
from aiohttp.http import HttpProcessingError
from msgspec import Struct
from multidict import CIMultiDictProxy
from yarl import URL

from batchd import __version__
from batchd.codec import from_json
from batchd.config.units import spell
from batchd.model import Scope
from batchd.redaction import excerpt

USER_AGENT = f"batchd/{__version__}"
ERROR_BYTES = 2**18
LONGEST_HEADER = 2**16
KEEP_ALIVE = 4
"""Seconds. Many servers drop an idle connection after five, and a request that races them may or may not arrive."""
NO_TIMEOUT = aiohttp.ClientTimeout()
FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError)


class Request(Struct):
    method: str
    url: str
    """Already percent-encoded. It goes out byte for byte."""
    headers: Mapping[str, str]
    body: bytes | None = None
    content_type: str | None = None
    """Used unless the headers name one."""


class Reply:
    def __init__(
        self, url: str, status: int, headers: "CIMultiDictProxy[str]", body: bytes, *, cut: bool = False
    ) -> None:
        self.url, self.status, self.headers, self.body = url, status, headers, body
        self.cut = cut
        """The body was over the cap, and this is only its start."""

    @cached_property
    def _parsed(self) -> Any:
        try:
            return from_json(self.body)
        except ValueError:
            text = self.body.decode("utf-8-sig", errors="replace")
        try:
            return from_json(text) if self.body.startswith(b"\xef\xbb\xbf") else text or None
        except ValueError:
            return text

    def json(self) -> Any:
        return self._parsed

    def scope(self) -> Scope:
        return {"response": self._parsed, "status": self.status, "headers": self.headers}

    def excerpt(self) -> str:
        return excerpt(self.body[:16384].decode(errors="replace"))


class NoReply(Exception):
    def __init__(self, message: str, *, sent: bool, lasting: bool = False) -> None:
        super().__init__(message)
        self.sent = sent
        """The request may have arrived."""
        self.lasting = lasting
        """Trying again will not help."""


class Wire:
    def __init__(self, timeout: float, tls: Callable[[], ssl.SSLContext], proxy: SplitResult | None = None) -> None:
        self._timeout, self._tls = timeout, tls
        self._context: ssl.SSLContext | None = None
        self._proxy = URL(proxy.geturl()) if proxy else None
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE)

    async def close(self) -> None:
        await self._connector.close()

    async def exchange(self, request: Request, most_bytes: int, on_write: Callable[[], None] = lambda: None) -> Reply:
        """`request.headers` must be complete. `on_write` is called once there is a connection to write it to."""
        outgoing, sent = self._outgoing(request), False
        try:
            async with asyncio.timeout(self._timeout):
                connection = await self._connector.connect(outgoing, [], NO_TIMEOUT)
                try:
                    sent = True
                    on_write()
                    return await _converse(request.url, outgoing, connection, most_bytes)
                except BaseException:
                    connection.close()
                    raise
        except FAILURES as error:
            raise self._explain(error, outgoing.url, sent) from None

    async def reach(self, url: str) -> None:
        """Connect, with TLS if the URL has it, and send nothing."""
        outgoing = self._outgoing(Request("GET", url, {}))
        try:
            (await self._connector.connect(outgoing, [], NO_TIMEOUT)).close()
        except FAILURES as error:
            raise self._explain(error, outgoing.url, False) from None

    def _outgoing(self, request: Request) -> aiohttp.ClientRequest:
        url = URL(request.url, encoded=True)
        if self._context is None and "https" in (url.scheme, self._proxy and self._proxy.scheme):
            self._context = self._tls()
        return aiohttp.ClientRequest(
            request.method,
            url,
            headers=request.headers,
            data=request.body,
            loop=self._loop,
            proxy=self._proxy,
            ssl=self._context or True,
        )

    def _explain(self, error: Exception, url: URL, sent: bool) -> NoReply:
        # aiohttp's own words can hold the query and the Authorization header.
        host = (self._proxy if self._proxy and not sent else url).host_port_subcomponent
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "")
            message = f"the certificate of {url.host} is not trusted: {reason}. For a private CA, set ca_file"
            return NoReply(message, sent=False, lasting=True)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return NoReply(f"the proxy {host} answers HTTP {error.status}", sent=False, lasting=error.status < 500)
        cause = getattr(error, "os_error", error)
        if isinstance(cause, ssl.SSLError):
            reason = f"TLS failed ({cause.reason})"
        elif isinstance(cause, TimeoutError):
            reason = f"timed out after {spell(self._timeout)}"
        elif isinstance(cause, OSError) and cause.errno:
            reason = (os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)).lower()
        else:
            reason = "the connection broke" if isinstance(error, aiohttp.ClientConnectionError) else "a broken reply"
        return NoReply(f"{'no reply from' if sent else 'cannot connect to'} {host}: {reason}", sent=sent)


async def _converse(url: str, outgoing: aiohttp.ClientRequest, connection: Any, most_bytes: int) -> Reply:
    connection.protocol.set_response_params(
        skip_payload=outgoing.method == "HEAD",
        read_until_eof=True,
        read_bufsize=2**16,
        max_line_size=LONGEST_HEADER,
        max_field_size=LONGEST_HEADER,
    )
    response = await outgoing.send(connection)
    try:
        await response.start(connection)
        room, pieces, content = most_bytes if response.status < 300 else ERROR_BYTES, [], response.content
        while room >= 0 and not content.at_eof() and (piece := await content.readany()):
            pieces.append(piece)
            room -= len(piece)
        return Reply(url, response.status, response.headers, b"".join(pieces), cut=room < 0)
    finally:
        if not response.closed:
            response.close()
