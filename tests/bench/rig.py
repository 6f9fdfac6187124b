"""The servers, the table and the stopwatch that the benchmarks share."""

import asyncio
import shutil
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme
from aiohttp import ClientSession

from tests.support.mysql import Database, Server
from tests.support.project import BATCHD, ROOT, Project

HERE = Path(__file__).parent
BODY = {"email": "{{ record.email }}", "name": "{{ record.full_name }}", "data": "{{ record.payload }}"}
QUERY = "SELECT id, email, full_name, payload FROM customers WHERE sync_status = 'PENDING' ORDER BY id"


@dataclass
class Timing:
    seconds: float
    megabytes: float
    api: dict


def table(title, headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    print(f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)


class Rig:
    def __init__(self, project, db, ports, repeats):
        self.project, self.db, self.repeats = project, db, repeats
        self.url, self.https_url = f"http://127.0.0.1:{ports[0]}", f"https://127.0.0.1:{ports[1]}"

    def fill(
        self, rows, *, key="id INT", value="seq", primary="id", payload="REPEAT(MD5(seq), 4)", more=(), name="customers"
    ):
        """`more`: further columns, as (declaration, value)."""
        declared = "".join(f"{declaration}, " for declaration, _ in more)
        self.db(f"DROP TABLE IF EXISTS {name}")
        self.db(
            f"CREATE TABLE {name} ({key}, email VARCHAR(100), full_name VARCHAR(100), payload MEDIUMTEXT, {declared}"
            f" sync_status VARCHAR(10), PRIMARY KEY ({primary}), KEY (sync_status, {primary}))"
        )
        values = f"{value}, CONCAT('user', seq, '@example.com'), CONCAT('User ', seq), {payload}"
        for start in range(1, rows + 1, 500_000):
            numbers = f"seq_{start}_to_{min(rows, start + 499_999)}"
            self.db(
                f"INSERT INTO {name} SELECT {values}, {''.join(f'{v}, ' for _, v in more)} 'PENDING' FROM {numbers}"
            )
        self.db(f"ANALYZE TABLE {name}")

    def job(self, path="/instant", *, bulk=False, body=BODY, job=None, source=None, sink=None, mark=None):
        shape = {"per": "chunk", "each": body} if bulk else {"body": body}
        return {
            "job": ({"chunk_size": 500} if bulk else {}) | (job or {}),
            "source": {"query": QUERY} | (source or {}),
            "sink": {"path": path} | shape | (sink or {}),
            "mark": mark is not False and {"table": "customers", "delivered": {"sync_status": "SYNCED"}} | (mark or {}),
        }

    def write(self, *arguments, api=None, tables=None, **changes):
        self.project.write(
            api={"base_url": self.url, "concurrency": 32} | (api or {}),
            **self.job(*arguments, **changes),
            **tables or {},
        )

    def forget(self):
        shutil.rmtree(self.project.state, ignore_errors=True)

    async def time(self, *command):
        """One whole process, from its start to its exit."""
        await self.figures()
        self.project.command, began = [], time.monotonic()
        process = await self.project.start(*command)
        self.project.command, memory = [BATCHD], asyncio.create_task(process.peak_memory())
        await process.process.wait()
        seconds, result = time.monotonic() - began, await process.wait()
        assert result.code == 0, result
        return Timing(seconds, await memory, await self.figures())

    async def figures(self):
        async with ClientSession() as session, session.get(f"{self.url}/figures") as reply:
            return await reply.json()

    async def push(self, rows, *command, repeats=None, **shape):
        """The best of a few runs, each on a fresh table, and each checked."""
        timings = []
        for _ in range(repeats or self.repeats):
            self.fill(rows, **shape)
            self.forget()
            timings.append(timing := await self.time(*command or (BATCHD, "run", "j")))
            assert timing.api["rows"] == rows, timing
            assert self.db.column("SELECT COUNT(*) FROM customers WHERE sync_status = 'SYNCED'") == [rows]
        return min(timings, key=lambda each: each.seconds)

    def peer(self, name, path, mode):
        python = ROOT / "build/peers/bin/python" if name == "dlt" else sys.executable
        return python, HERE / f"peer_{name}.py", self.db.server.port, self.db.name, self.url + path, mode


@asynccontextmanager
async def rig(repeats):
    with (
        tempfile.TemporaryDirectory() as name,
        Server("--innodb-buffer-pool-size=2G", "--innodb-log-file-size=1G") as server,
    ):
        directory, authority, db = Path(name), trustme.CA(), Database(server)
        authority.cert_pem.write_to_path(directory / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "api.pem")
        api = await asyncio.create_subprocess_exec(
            sys.executable, HERE / "server.py", directory / "api.pem", stdout=asyncio.subprocess.PIPE
        )
        project = Project(directory, db.url)
        try:
            yield Rig(project, db, (await api.stdout.readline()).decode().split(), repeats)
        finally:
            await project.close()
            api.kill()
            await api.wait()
