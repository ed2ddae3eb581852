"""Real servers, each on a free loopback port with a temporary directory of its own."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.harness.waiting import PATIENCE, wait_until

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]


def find_program(name):
    """Return the program's path, or skip the test that needs it."""
    postgres = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name)
    )
    places = [*os.get_exec_path(), *postgres, "/usr/sbin", "/usr/local/sbin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, places)))
    return found or pytest.skip(f"{name} is not installed")


def free_port():
    # Below the ephemeral range, so that no client takes the port while its server is restarting.
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise OSError("Found no free loopback port.")


class Server:
    """A context manager for one server. A subclass gives `command()` and `ready_line`."""

    ready_line = None  # What the server logs once it takes connections.
    stop_signal = signal.SIGTERM
    refuses_root = False
    process = None

    def command(self):
        raise NotImplementedError

    def prepare(self):
        """Fill `self.directory`, once, before the first start."""

    def __enter__(self):
        self.host, self.port = HOST, free_port()
        # Not pytest's tmp_path, which only its owner may enter.
        self.directory = Path(tempfile.mkdtemp(prefix="cachecontract-"))
        self.popen_options = {"cwd": self.directory, "stdin": subprocess.DEVNULL}
        try:
            if self.refuses_root and os.geteuid() == 0:
                shutil.chown(self.directory, "nobody")
                self.popen_options["user"] = "nobody"
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        """What the server has printed since its latest start."""
        return (self.directory / "server.log").read_text(errors="replace")

    def start(self):
        assert not self.running
        with (self.directory / "server.log").open("wb") as log:
            self.process = subprocess.Popen(
                [str(part) for part in self.command()], stdout=log, stderr=log, **self.popen_options
            )
        wait_until(lambda: self.ready_line in self.log or not self.running, self, interval=0.002)
        if not self.running:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log}")

    def stop(self):
        self._end(self.stop_signal)

    def kill(self):
        self._end(signal.SIGKILL)

    def pause(self):
        """Hang: connections are accepted and never answered."""
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def send_signal(self, number):
        self.process.send_signal(number)

    def _end(self, number):
        if self.running:
            self.send_signal(number)
            self.resume()
            self.process.wait(PATIENCE)

    def _run(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, **self.popen_options)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


class Redis(Server):
    """Saves nothing unless asked. `arguments` are redis-server's, as in "--maxmemory", "1mb"."""

    ready_line = "Ready to accept connections"

    def __init__(self, *arguments):
        self.program = find_program("redis-server")
        self.arguments = arguments

    def command(self):
        return [self.program, "--bind", HOST, "--port", self.port, "--save", "", *self.arguments]

    def __exit__(self, *exc_info):
        self.kill()  # A clean shutdown waits for Redis's next 100 ms tick.
        super().__exit__()

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    def client(self, **options):
        import redis

        return redis.Redis.from_url(self.url, socket_timeout=PATIENCE, **options)

    def flush(self):
        with self.client() as client:
            client.flushall()

    def save(self):
        """Write the snapshot that every later start loads."""
        with self.client() as client:
            client.save()

    def restart(self, data="current"):
        """Come back on the same port with the "current" data, the last "snapshot", or "none"."""
        if data not in ("current", "snapshot", "none"):
            raise ValueError(f"data is 'current', 'snapshot' or 'none', not {data!r}.")
        if data == "current":
            self.resume()
            self.save()
        self.kill()
        if data == "none":
            (self.directory / "dump.rdb").unlink(missing_ok=True)
        self.start()


class PostgreSQL(Server):
    """Trusts the user "postgres". `arguments` are the server's, as in "-c", "wal_level=logical"."""

    ready_line = "ready to accept"
    stop_signal = signal.SIGINT  # Does not wait for clients to leave.
    refuses_root = True

    def __init__(self, *arguments):
        self.programs = Path(find_program("postgres")).resolve().parent
        self.arguments = arguments

    def prepare(self):
        options = "--username=postgres --auth=trust --encoding=UTF8 --locale=C --no-sync"
        self._run(self.programs / "initdb", "--pgdata=data", *options.split())

    def command(self):
        return [
            *(self.programs / "postgres", "-D", "data", "-h", HOST, "-p", self.port, "-k", ""),
            *("--fsync=off", "--full_page_writes=off", "--timezone=UTC", "--max_connections=200"),
            *self.arguments,
        ]

    def url(self, database="postgres"):
        return f"postgres://postgres@{HOST}:{self.port}/{database}"

    def connect(self, database="postgres"):
        """A driver connection in autocommit, which neither Django nor the package sees."""
        import psycopg

        return psycopg.connect(self.url(database), autocommit=True)


class PgBouncer(Server):
    """Pools every database of `postgres` in transaction mode."""

    ready_line = "process up"
    refuses_root = True

    def __init__(self, postgres):
        self.program = find_program("pgbouncer")
        self.postgres = postgres

    def prepare(self):
        files = {
            "users.txt": '"postgres" ""\n',
            "pgbouncer.ini": (
                f"[databases]\n* = host={HOST} port={self.postgres.port}\n"
                f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\n"
                "unix_socket_dir =\nauth_type = trust\nauth_file = users.txt\n"
                # Round robin, so that a client which relies on its session soon loses it.
                "pool_mode = transaction\nserver_round_robin = 1\nmax_client_conn = 200\n"
            ),
        }
        for name, text in files.items():
            (self.directory / name).write_text(text)
            (self.directory / name).chmod(0o644)

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def stop(self):
        self.kill()  # Since 1.23, SIGTERM waits for clients to leave.


class MariaDB(Server):
    """Lets "root" in with no password. Its collation is the usual case-insensitive one."""

    ready_line = "ready for connections"
    stop_signal = signal.SIGKILL  # A clean shutdown takes seconds, and InnoDB recovers.
    refuses_root = True

    def __init__(self, *arguments):
        self.program = find_program("mariadbd")
        self.arguments = arguments

    @property
    def _storage_options(self):
        return ["--no-defaults", *self._directories, "--innodb-log-file-size=8M"]

    @property
    def _directories(self):
        # A server that starts deletes the temporary tables that it finds, even another's.
        return [f"--datadir={self.directory}/data", f"--tmpdir={self.directory}"]

    def prepare(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        self._run(find_program("mariadb-install-db"), *self._storage_options, *options)

    def command(self):
        return [
            *(self.program, *self._storage_options, f"--bind-address={HOST}"),
            *(f"--port={self.port}", f"--socket={self.directory}/socket"),
            *("--character-set-server=utf8mb4", "--collation-server=utf8mb4_general_ci"),
            *("--innodb-flush-log-at-trx-commit=2", "--debug-no-sync", *self.arguments),
        ]

    def connect(self, database=None):
        """A driver connection in autocommit, which neither Django nor the package sees."""
        import pymysql

        return pymysql.connect(
            host=HOST,
            port=self.port,
            user="root",
            database=database,
            autocommit=True,
            ssl_disabled=True,
        )


class MySQL(MariaDB):
    """Oracle's server, from the directory that CACHECONTRACT_MYSQL names, or else from PATH."""

    ready_line = "mysqld: ready for connections"

    def __init__(self, *arguments):
        # MariaDB installs a link of the same name.
        self.program = shutil.which("mysqld", path=os.environ.get("CACHECONTRACT_MYSQL"))
        if not self.program or "mariadb" in Path(self.program).resolve().name:
            pytest.skip("MySQL is not installed")
        self.arguments = arguments

    @property
    def _storage_options(self):
        return ["--no-defaults", *self._directories, "--innodb-flush-method=nosync"]

    def prepare(self):
        self._run(self.program, *self._storage_options, "--initialize-insecure")

    def command(self):
        return [
            *(self.program, *self._storage_options, f"--bind-address={HOST}"),
            *(f"--port={self.port}", f"--socket={self.directory}/socket", "--mysqlx=OFF"),
            *("--skip-log-bin", "--innodb-flush-log-at-trx-commit=2", *self.arguments),
        ]
