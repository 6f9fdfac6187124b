"""Opens and moves the listener. The server itself is imported only if the file asks for one."""

from typing import TYPE_CHECKING

from batchd.errors import BatchdError
from batchd.runner.commands import Commands

if TYPE_CHECKING:
    from aiohttp.web import AppRunner


class Web:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._address: tuple[str, int] | None = None
        self._server: AppRunner | None = None

    async def listen(self, address: tuple[str, int] | None) -> None:
        """If the new address cannot be used, the old one is listened on again."""
        if address == (old := self._address):
            return
        await self.close()
        if address:
            from batchd.daemon import pages

            try:
                self._server, self._address = await pages.start(self._commands, *address), address
            except OSError as error:
                await self.listen(old)
                raise BatchdError(
                    f"daemon.listen: cannot listen on {address[0]}:{address[1]}: {error.strerror}."
                ) from None

    async def close(self) -> None:
        if self._server:
            await self._server.cleanup()
        self._server = self._address = None
