"""The program under test."""
import os
import re
import subprocess
from pathlib import Path

from .wait import TIMEOUT

ROOT = Path(__file__).resolve().parents[2]
SIDELANE = Path(os.environ.get("SIDELANE", ROOT / "build/sidelane")).resolve()
PLAIN_SIDELANE = Path(os.environ.get("PLAIN_SIDELANE", SIDELANE)).resolve()  # no sanitizer

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: ")


def run_sidelane(*arguments, program=SIDELANE, **options):
    """Runs `program` to completion and returns the CompletedProcess, with text output."""
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT, **options}
    result = subprocess.run([program, *map(str, arguments)], **options)
    assert not SANITIZER_REPORT.search(str(result.stderr)), result.stderr
    assert result.returncode >= 0, f"killed by signal {-result.returncode}: {result.stderr}"
    return result
