"""A throwaway MariaDB, or the MySQL that BATCHD_TEST_MYSQLD names."""

import getpass
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pymysql
import trustme

from tests.support import free_port

SEARCH = f"{os.environ['PATH']}:/usr/sbin:/usr/libexec"
CUSTOMERS = """CREATE TABLE c (
    id INT PRIMARY KEY, email VARCHAR(100), plan VARCHAR(20) DEFAULT 'free', status VARCHAR(20) DEFAULT 'PENDING',
    remote_id VARCHAR(20) UNIQUE, error VARCHAR(50) CHARACTER SET latin1, note MEDIUMTEXT, KEY (status, id))"""


class Server:
    def __init__(self, *options, tls=False, zone="UTC"):
        found = [shutil.which(name, path=SEARCH) for name in ("mariadbd", "mysqld")]
        self.program = os.environ.get("BATCHD_TEST_MYSQLD") or found[0] or found[1]
        assert self.program, "No MariaDB or MySQL server is installed. Run: make test"
        self.mariadb = "MariaDB" in subprocess.check_output([self.program, "--version"], text=True)
        self.directory = Path(tempfile.mkdtemp(prefix="batchd-db-"))
        self.port, self.socket, self.ca_file = free_port(), self.directory / "socket", self.directory / "ca.pem"
        self._zone, self._process = zone, None
        self._base = ["--no-defaults", f"--datadir={self.directory}/data", f"--user={getpass.getuser()}"]
        self._base.append(f"--tmpdir={self.directory}")
        self._options = [*(() if self.mariadb else ("--mysqlx=OFF", "--skip-log-bin")), *self._tls(tls), *options]
        if self.mariadb:
            installer = shutil.which("mariadb-install-db", path=SEARCH) or "mysql_install_db"
            command = [installer, *self._base, "--auth-root-authentication-method=normal", "--skip-test-db"]
        else:
            command = [self.program, *self._base, "--initialize-insecure"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def _tls(self, wanted):
        if not wanted:
            return ["--skip-ssl" if self.mariadb else "--tls-version="]
        authority, own = trustme.CA(), self.directory / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
        return [f"--ssl-cert={own}", f"--ssl-key={own}"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory)

    def start(self):
        where = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.socket}"]
        with open(self.directory / "log", "a") as log:
            command = [self.program, *self._base, *where, "--character-set-server=utf8mb4", *self._options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"TZ": self._zone})
        deadline = time.monotonic() + 120
        while True:
            assert self._process.poll() is None, (self.directory / "log").read_text()
            try:
                # The socket is in our own directory, and a server that cannot have its port exits.
                with self.connect() as connection, connection.cursor() as cursor:
                    cursor.execute("SELECT @@port")
                    assert cursor.fetchone() == (self.port,)
                    return
            except pymysql.OperationalError:
                assert time.monotonic() < deadline, "the server has not started"
                time.sleep(0.05)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def connect(self, database=None):
        return pymysql.connect(
            unix_socket=str(self.socket), user="root", database=database, autocommit=True, ssl_disabled=True
        )


class Database:
    """A schema of its own. Calling it runs a statement and gives the rows."""

    def __init__(self, server):
        self.server, self.name = server, f"shop_{secrets.token_hex(4)}"
        self.connection = server.connect()
        self(f"CREATE DATABASE {self.name}")
        self(f"USE {self.name}")
        self.url = self.url_at(server.port)

    def url_at(self, port, login="root"):
        return f"mysql://{login}@127.0.0.1:{port}/{self.name}"

    def __call__(self, statement, *values):
        with self.connection.cursor() as cursor:
            cursor.execute(statement, values or None)
            return list(cursor.fetchall())

    def column(self, statement):
        return [row[0] for row in self(statement)]

    def insert(self, into, rows):
        with self.connection.cursor() as cursor:
            cursor.executemany(f"INSERT INTO {into} VALUES ({', '.join(['%s'] * len(rows[0]))})", rows)

    def customers(self, count):
        self(CUSTOMERS)
        self.insert("c (id, email)", [(n, f"user{n}@example.com") for n in range(1, count + 1)])

    def having(self, status):
        return self.column(f"SELECT id FROM c WHERE status = '{status}' ORDER BY id")

    def user(self, grants, password="s3cret-pw"):
        """Returns its name."""
        name = f"u{secrets.token_hex(4)}"
        self(f"CREATE USER {name}@'%%' IDENTIFIED BY %s", password)
        self(f"GRANT {grants} ON {self.name}.* TO {name}@'%'")
        return name

    def session(self):
        """Another connection, as a cursor, for what an application does meanwhile."""
        return self.server.connect(self.name).cursor()
