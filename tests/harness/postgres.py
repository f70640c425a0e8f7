"""A private PostgreSQL server for one test."""
import glob
import shutil
import subprocess
from pathlib import Path

from .application import Daemon, get_setpriv_prefix, run_and_get_output
from .ports import allocate_address, get_port
from .wait import require_root, skip_or_fail, wait_until

UID = 65534


class Postgres(Daemon):
    """`directory` must be accessible to other users. `prefix` is a command that execs the
    server."""

    def __init__(self, directory, prefix=()):
        require_root("run PostgreSQL as another user")
        bin_directory = max(glob.glob("/usr/lib/postgresql/*/bin"), default=None)
        self.bin_directory = Path(bin_directory or skip_or_fail("PostgreSQL is not installed"))
        data, address = directory / "data", allocate_address()
        data.mkdir()
        shutil.chown(data, UID)
        options = ["-N", "-A", "trust", "-U", "postgres", "--no-locale", "--wal-segsize=1"]
        run_and_get_output(
            *get_setpriv_prefix(UID), self.bin_directory / "initdb", *options, data, cwd="/"
        )
        options = ["-D", data, "-F", "-k", "", "-h", "127.0.0.1"]
        options += ["-p", get_port(address)]
        options += ["-c", "shared_memory_type=mmap", "-c", "dynamic_shared_memory_type=mmap"]
        super().__init__(
            address,
            *get_setpriv_prefix(UID),
            *prefix,
            self.bin_directory / "postgres",
            *options,
            cwd="/",
        )

    def wait_until_ready(self, address):
        """Waits until the server responds through `address`, and returns the database URI."""
        database = f"postgresql://postgres@{address}/postgres"
        pg_isready = [self.bin_directory / "pg_isready", "-q", "-d", database]
        wait_until(lambda: subprocess.run(pg_isready).returncode == 0, "PostgreSQL to be ready")
        return database
