"""What gets installed: the wheel, a git URL, the single file and the unit. Run by `make test-packaging`."""

import asyncio
import re
import shutil
import ssl
import subprocess
import sys

import pytest
import trustme

from tests.support import eventually, free_port
from tests.support.api import Api
from tests.support.project import ROOT
from tests.test_web import get

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]
BINARY = ROOT / "dist/batchd"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, origin):
    package = f"git+file://{ROOT}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "-c", ROOT / "constraints.txt", package)
    assert "5,000 delivered" in run(tmp_path / "venv/bin/batchd", "demo", cwd=tmp_path, env={"TMPDIR": str(tmp_path)})


@pytest.fixture
def single(batchd):
    """The single file, with no Python to be found, and no zone files of the system's."""
    batchd.command = [shutil.copy(BINARY, batchd.directory)]
    batchd.environment = {
        "PATH": "/nonexistent",
        "PYTHONTZPATH": "",
        "TOKEN": "unused-token",
        "TMPDIR": str(batchd.directory),
    }
    return batchd


async def test_single_file_runs_the_demo(single):
    (await single("demo", "--json")).has(0, delivered=5000)


async def test_single_file_serves_through_a_reload_and_a_stop(single, db, smtp):
    db.customers(3)
    authority, context, site = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), f"127.0.0.1:{free_port()}"
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(single.directory / "ca.pem")
    single.environment["SSL_CERT_FILE"] = str(single.directory / "ca.pem")
    single.write(jobs={"j": None})
    async with Api(context) as api, single.daemon() as daemon:
        job = {"schedule": "0 9 1 1 *", "timezone": "Australia/Sydney", "report": {"to": "ops@example.com"}}
        database = {"url": db.url_at(db.server.port, f"{db.user('ALL')}:s3cret-pw")}
        single.write(job=job, api={"base_url": api.url}, database=database, daemon={"listen": site}, smtp=smtp.settings)
        await single.reload(daemon)
        (await single.run()).has(0, delivered=3)
        assert (await single.status())["next_run"].endswith("09:00:00+11:00")
        assert "j" in (await get(site, "/"))[1]
        await eventually(lambda: smtp.mails)
    assert "daemon stopped" in daemon.log


async def test_kill_of_the_single_file_leaves_no_daemon_behind(single):
    single.write()
    async with single.daemon() as daemon:
        await daemon.end()
    await asyncio.sleep(0.5)
    assert (await single.ask("status"))["daemon"] is None


def test_unit_is_valid_and_hardened(tmp_path):
    unit = tmp_path / "batchd.service"
    unit.write_text((ROOT / "systemd/batchd.service").read_text().replace("/usr/local/bin/batchd", str(BINARY)))
    assert run("systemd-analyze", "verify", "--recursive-errors=no", unit) == ""
    report = run("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"Overall exposure level for batchd.service: ([\d.]+)", report)[1]) <= 2.0
