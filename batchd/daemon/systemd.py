"""The notify protocol: readiness, reloads, the status line and the watchdog."""

import asyncio
import os
import socket
from contextlib import suppress


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        message = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)


async def feed_watchdog() -> None:
    """Fed from the event loop, so a loop that is stuck gets the service restarted."""
    # The single file runs as a child of the process that systemd started.
    ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()), str(os.getppid()))
    period = os.environ.get("WATCHDOG_USEC", "")
    while ours and period.isdecimal() and int(period):
        notify(WATCHDOG=1)
        await asyncio.sleep(int(period) / 3e6)
