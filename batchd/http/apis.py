"""What outlives a run: each API's budget and tokens."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from batchd import tls
from batchd.config.settings import Api
from batchd.http.auth import Tokens, grant
from batchd.http.budget import Budget
from batchd.http.client import Client
from batchd.http.wire import Wire
from batchd.model import Scope
from batchd.store.notes import Notes


class Apis:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._budgets: dict[str, Budget] = {}
        self._tokens: dict[str, Tokens] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    def configure(self, apis: Mapping[str, Api]) -> None:
        for api in apis.values():
            if api.place in self._budgets:
                self._budgets[api.place].configure(api)
            else:
                self._budgets[api.place] = Budget(api, self._notes)

    @asynccontextmanager
    async def client(self, api: Api, scope: Scope) -> AsyncIterator[Client]:
        if api.place not in self._budgets:
            self._budgets[api.place] = Budget(api, self._notes)
        tokens = None
        if api.auth and api.auth.type == "oauth2":
            lock = self._locks.setdefault(grant(api.auth), asyncio.Lock())
            tokens = self._tokens.setdefault(repr(api.auth), Tokens(api.auth, self._notes, lock))
        wire = Wire(api.timeout, lambda: tls.context(api.place, api.ca_file, api.client_cert), api.proxy)
        try:
            yield Client(api, scope, self._budgets[api.place], tokens, wire)
        finally:
            if tokens:
                await tokens.settle()
            await wire.close()
