"""Drives the installed command through seeded faults, and checks the promises from outside.

usage: python -m tests.chaos [FAULTS [SEED]]
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pymysql

from tests.support.api import DROP, Api
from tests.support.mysql import Database, Server
from tests.support.project import Project
from tests.support.proxy import Proxy

CONCURRENCY, TIMEOUT = 5, 2
OUTCOMES = ("delivered", "rejected", "deferred", "unknown", "skipped")
FAULTS = {"kill": 4, "kill database": 1, "cut database": 2, "drop": 3, "429": 2, "5xx": 3, "late": 1, "edit": 5}


class Chaos:
    """One scenario. A generation is one process of batchd."""

    def __init__(self, project, db, api, seed):
        self.project, self.db, self.api, self.chance = project, db, api, random.Random(seed)
        self.faults, self.breaches, self.pending = Counter(), [], []
        self.generation, self.process, self.killed, self.calm = 0, None, set(), False
        self.repeats = Counter()
        """By the generation that had the first answer."""
        self._answered_in, self._traffic = {}, asyncio.Event()
        api.answer = self._answer

    async def sql(self, statement):
        """On a connection of its own, once the server is there."""

        def run():
            with self.db.server.connect(self.db.name) as connection, connection.cursor() as cursor:
                cursor.execute(statement)
                return cursor.fetchall()

        while True:
            with suppress(pymysql.OperationalError, pymysql.InterfaceError):
                return await asyncio.to_thread(run)
            await asyncio.sleep(0.1)

    async def _answer(self, request):
        self._traffic.set()
        fault, generation = self.pending.pop() if self.pending else None, int(request.headers["X-Generation"])
        if fault in ("429", "5xx"):
            return (429, {}, {"Retry-After": "0.05"}) if fault == "429" else self.chance.choice([500, 502, 503])
        work, answer = self.serve(request)
        if work in self._answered_in:
            self.repeats[self._answered_in.pop(work)] += 1
        if fault == "edit":
            editing = asyncio.ensure_future(self.edit(work))
            await asyncio.wait([editing], timeout=TIMEOUT / 4)
        await asyncio.sleep(TIMEOUT + 0.3 if fault == "late" else self.chance.uniform(0, 0.01))
        if fault not in ("drop", "late"):
            self._answered_in[work] = generation
        return DROP if fault == "drop" else answer

    async def play(self, count):
        async with Proxy(self.db.server.port) as self.proxy:
            await self.prepare(self.db.url_at(self.proxy.port))
            await asyncio.gather(self._supervise(), self._disturb(count))
        await self.check(final=True)
        runs = await self.project.ask("runs", "--count", 100000)
        self.breaches += [
            f"run {run['id']} does not add up" for run in runs if run["read"] != sum(map(run.get, OUTCOMES))
        ]
        for generation, repeats in self.repeats.items():
            if repeats > self.allowed_repeats(generation):
                self.breaches.append(f"{repeats} repeats after process {generation}")
        return {
            "faults": dict(self.faults),
            "processes": self.generation,
            "runs": len(runs),
            "records": sum(run["delivered"] for run in runs),
            "repeats": self.repeats.total(),
            "most repeats after one kill": max(self.repeats.values(), default=0),
            "breaches": self.breaches,
        }

    async def _supervise(self):
        while True:
            calm, self.generation = self.calm and not self.pending, self.generation + 1
            self.project.environment["GENERATION"] = f"{self.generation:09}"
            self.process = await self.project.start_run()
            result = await self.process.wait()
            await self.check(final=False)
            if result.code == 0 and await self.after_run(result.json) and calm:
                return

    async def _disturb(self, count):
        for fault in self.chance.choices(list(FAULTS), list(FAULTS.values()), k=count):
            self._traffic.clear()
            await self._traffic.wait()  # every fault strikes a run that is at work
            await asyncio.sleep(self.chance.uniform(0, 0.15))
            self.faults[fault] += 1
            if fault == "kill":
                self.killed.add(self.generation)
                with suppress(ProcessLookupError):
                    self.process.process.kill()
            elif fault == "kill database":
                await asyncio.to_thread(self.db.server.kill)
                await asyncio.to_thread(self.db.server.start)
            elif fault == "cut database":
                self.proxy.cut()
            else:
                self.pending.append(fault)
        self.calm = True

    def write(self, url, **changes):
        api = {"concurrency": CONCURRENCY, "timeout": f"{TIMEOUT}s", "headers": {"X-Generation": "{{ generation }}"}}
        self.project.write(api=api, database={"url": url}, secrets={"generation": {"env": "GENERATION"}}, **changes)


class Push(Chaos):
    """Rows go to an API and are marked, while the application edits them."""

    guard = True

    async def prepare(self, url):
        self.keys, self.rows = defaultdict(set), 0
        await self.sql(
            "CREATE TABLE c (id INT PRIMARY KEY, version INT DEFAULT 1, status VARCHAR(9) DEFAULT 'PENDING')"
        )
        await self._add_rows()
        source = {"query": "SELECT id, version FROM c WHERE status = 'PENDING' ORDER BY id"}
        self.write(url, source=source, mark={"guard": self.guard})

    async def _add_rows(self):
        self.rows += 1000
        await self.sql(
            f"INSERT IGNORE INTO c (id) VALUES {','.join(f'({n})' for n in range(self.rows - 1000, self.rows))}"
        )

    def serve(self, request):
        work = request.json["id"], request.json["version"]
        self.keys[work].add(request.key)
        return work, 200

    async def edit(self, work):
        """The row in flight, one that was sent lately, and one that waits in the spool."""
        ids = [work[0], work[0] - self.chance.randint(1, 60), work[0] + self.chance.randint(1, 300)]
        await self.sql(f"UPDATE c SET version = version + 1, status = 'PENDING' WHERE id IN {tuple(ids)}")

    async def after_run(self, run):
        if not self.calm or self.pending:
            await self._add_rows()
        return not run["read"]

    def allowed_repeats(self, generation):
        return CONCURRENCY if generation in self.killed else 0

    async def check(self, *, final):
        for number, version, status in await self.sql("SELECT id, version, status FROM c"):
            if status == "SYNCED" and (number, version) not in self.keys:
                self.breaches.append(f"row {number} is marked, but its version {version} never arrived")
            elif final and status != "SYNCED":
                self.breaches.append(f"row {number} was never marked")
        if final:
            self.breaches += [f"{work} came with {len(keys)} keys" for work, keys in self.keys.items() if len(keys) > 1]


class Pull(Chaos):
    """Pages go into a table. Each run gets a new version of every record."""

    PAGES, SIZE = 150, 40

    async def prepare(self, url):
        await self.sql("CREATE TABLE t (id INT PRIMARY KEY, version INT)")
        source = {"api": "crm", "key": "id", "records": "{{ response.items }}", "next": "{{ response.next }}"}
        source["params"] = {"after": "{{ cursor }}", "run": "{{ run.id }}"}
        self.write(url, source=source, sink={"database": "shop", "table": "t", "key": "id", "version": "version"})

    def serve(self, request):
        run, page = int(request.query["run"]), int(request.query.get("after", 0))
        items = [{"id": page * self.SIZE + n, "version": run} for n in range(self.SIZE)]
        return (run, page), {"items": items, "next": page + 1 if page + 1 < self.PAGES else None}

    async def edit(self, work):
        """Someone else holds a row that is about to be written."""
        await self.sql(f"SELECT SLEEP(0.3) FROM t WHERE id = {work[1] * self.SIZE} FOR UPDATE")

    async def after_run(self, run):
        if await self.sql("SELECT version, COUNT(*) FROM t GROUP BY 1") != ((run["id"], self.PAGES * self.SIZE),):
            self.breaches.append(f"run {run['id']} succeeded, but the table lacks some of its records")
        return True

    def allowed_repeats(self, generation):
        return 1  # the page in flight, whether the process was killed or stopped by an outage

    async def check(self, *, final):
        """`after_run` has seen the table."""


async def play(scenario, directory, faults, seed, command=None):
    with Server() as server:
        async with Api() as api:
            project = Project(directory, api_url=api.url)
            project.command = command or project.command
            try:
                return await scenario(project, Database(server), api, seed).play(faults)
            finally:
                await project.close()


def main(faults=1000, seed=1):
    figures = {}
    for scenario, share in ((Push, faults), (Pull, faults // 4)):
        with tempfile.TemporaryDirectory() as directory:
            figures[scenario.__name__] = asyncio.run(play(scenario, Path(directory), share, seed))
    print(json.dumps(figures, indent=2))
    return any(each["breaches"] for each in figures.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
