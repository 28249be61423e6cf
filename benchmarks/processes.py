"""Runs Python in a process of its own, to learn its peak memory."""

import os
import subprocess
import sys
from pathlib import Path

COMMAND = "from gpumetrics.cli.main import main; main()"
# Linux only. The peak that getrusage gives would include the parent's.
_REPORT_PEAK = """
import atexit, re, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1], file=sys.stderr))
"""


def run_python(code, *arguments):
    """What it prints, and its peak resident bytes."""
    command = [sys.executable, "-c", _REPORT_PEAK + code, *map(str, arguments)]
    root = Path(__file__).parents[1]
    # An installed package has its bytecode.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, 1024 * int(done.stderr.split()[-1])
