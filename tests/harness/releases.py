"""Builds the released commits from git history and caches them."""
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from .program import ROOT
from .rings import LIBRARY

CACHE = Path(os.environ.get("SIDELANE_CACHE", ROOT / ".cache")).resolve() / "releases"
COMMITS = [
    line.split()[0]
    for line in (ROOT / "tests/release/commits.txt").read_text().splitlines()
    if line.strip() and not line.startswith("#")
]

# Deliberate changes, which CHANGELOG.md explains: (section type, key) -> (released, current).
CHANGED_DEFAULTS = {
    ("proxy", "resume_timeout"): ("15s", "15m"),
    ("proxy", "tcp_keepalive"): ("15s", "auto"),
    ("proxy", "poll"): ("events", "auto"),
    ("proxy", "http2_ping"): ("5m", "0"),
}


class Release:
    """After build(), `tree` has the commit's files, `program` is its sidelane, and `library` is its
    preload library, which `program exec` loads."""

    def __init__(self, commit, repository=ROOT, cache=CACHE):
        self.commit, self.name = commit, commit[:7]
        self._repository, self._directory = repository, cache / commit
        self.tree = self._directory / "tree"
        self.program = self._directory / f"sidelane-{self.name}"
        self.library = self._directory / LIBRARY.name

    def build(self):
        """Safe to call from several processes: `program` is created last, and atomically."""
        self._directory.mkdir(parents=True, exist_ok=True)
        with (self._directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.program.exists():
                self._extract_tree()
                self._build_program()
        return self

    def _run_git(self, *arguments):
        return subprocess.run(["git", "-C", self._repository, *arguments], capture_output=True)

    def _extract_tree(self):
        archive = self._run_git("archive", self.commit)
        if archive.returncode != 0:
            shallow = (
                self._run_git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true"
            )
            hint = (
                "this clone is shallow; run `git fetch --unshallow`"
                if shallow
                else f"use a clone with all its history ({archive.stderr.decode().strip()})"
            )
            pytest.fail(f"cannot check out the release {self.name}: {hint}", pytrace=False)
        shutil.rmtree(self.tree, ignore_errors=True)
        self.tree.mkdir()
        subprocess.run(["tar", "-x", "-C", self.tree], input=archive.stdout, check=True)

    def _build_program(self):
        build = self.tree / "build"
        subprocess.run(["cmake", "-S", self.tree, "-B", build, "-G", "Ninja"], check=True)
        subprocess.run(["cmake", "--build", build, "--target", "sidelane"], check=True)
        (build / LIBRARY.name).replace(self.library)
        (build / "sidelane").replace(self.program)
        shutil.rmtree(build)


RELEASES = [Release(commit) for commit in COMMITS]
