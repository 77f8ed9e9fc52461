"""A real PostgreSQL server on 127.0.0.1, for tests marked `real` and for benchmarks."""

import atexit
import functools
import itertools
import os
import pwd
import runpy
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

ENVIRONMENT = Path(__file__).resolve().parents[2] / "scripts" / "environment.py"
# Its input ends when this process does, even by SIGKILL.
JANITOR = 'read line; "$0" stop -D "$1/data" -m immediate; rm -rf "$1"'


@functools.cache
def programs():
    found = runpy.run_path(str(ENVIRONMENT))["find_program"]("initdb")
    if found is None:
        raise RuntimeError("PostgreSQL is not installed. `scripts/test --all` installs it.")
    return found.resolve().parent


class Postgres:
    """`with Postgres() as server:` starts one, and then removes it. Keywords are server settings. Every call blocks."""

    def __init__(self, **settings):
        self.password = secrets.token_hex(12)
        self.port = None
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}
        self._numbers = itertools.count()
        self._folder = self._janitor = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Returns once it accepts connections. The port and the data stay the same from one start to the next."""
        if self._folder is None:
            self._create()
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-w")

    def stop(self):
        self._run("pg_ctl", "stop", "-D", "data", "-m", "fast")

    def crash(self):
        """Every server process quits with no checkpoint, so the next `start` recovers from the WAL."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        if self._janitor:
            self._janitor.communicate(b"\n")
        elif self._folder:
            shutil.rmtree(self._folder)
        self._folder = self._janitor = None

    def dsn(self, database="postgres"):
        return f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The DSN of an empty database. `options` are those of CREATE DATABASE."""
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.dsn(name)

    def sql(self, statement, dsn=None):
        """What psql prints: a line for each row."""
        return self._run("psql", "-XqAt", "-c", statement, dsn or self.dsn()).strip()

    def _create(self):
        pg_ctl = programs() / "pg_ctl"
        self._folder = Path(tempfile.mkdtemp(prefix="par-postgres-"))
        if owner := _owner():
            os.chown(self._folder, owner["user"], owner["group"])
        self._janitor = subprocess.Popen(
            ["sh", "-c", JANITOR, pg_ctl, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            **owner,
        )
        atexit.register(self.close)
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)
        self._run("initdb", "data", "-Upostgres", "-Apassword", "--pwfile=password", "-EUTF8", "--locale=C", "-N")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        with (self._folder / "data" / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in {**self._settings, "port": self.port}.items())

    def _run(self, program, *arguments):
        done = subprocess.run(
            [programs() / program, *arguments],
            cwd=self._folder,
            env={"PATH": os.defpath, "LC_ALL": "C", "PGCLIENTENCODING": "UTF8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **_owner(),
        )
        if done.returncode:
            log = self._folder / "log"
            raise RuntimeError(f"{program} failed: {done.stderr}{log.read_text()[-2000:] if log.exists() else ''}")
        return done.stdout


def _owner():
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@functools.cache
def shared_postgres():
    """This process's server, removed at exit. A test that stops a server makes its own."""
    return Postgres(fsync="off").__enter__()


def postgres_dsn():
    """A fresh database on the shared server."""
    return shared_postgres().new_database()
