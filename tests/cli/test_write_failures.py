"""Output that cannot be written never looks like a failed gate."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpumetrics as gm

TABLE = "y,score\n0,0.1\n1,0.9\n0,0.3\n1,0.7\n"
COMPARE = ["compare", "a.csv", "--label", "y"]


def run_command(arguments, **streams):
    environment = os.environ | {"PYTHONPATH": str(Path(gm.__file__).parents[1])}
    command = [sys.executable, "-m", "gpumetrics", *arguments]
    return subprocess.run(command, env=environment, text=True, **streams)


def test_help_into_a_closed_pipe_has_status_2():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe:
        run = run_command(["--help"], stdout=pipe, stderr=subprocess.PIPE)
    assert run.returncode == 2
    assert "Traceback" not in run.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_has_status_2(shell):
    shell.write("a.csv", TABLE)
    with open("/dev/full", "w") as full:
        run = run_command(COMPARE, stdout=full, stderr=subprocess.PIPE)
        assert run_command(COMPARE, stdout=full, stderr=full).returncode == 2
    assert run.returncode == 2
    assert os.strerror(errno.ENOSPC) in run.stderr.splitlines()[-1]


def test_results_are_printed_if_the_report_cannot_be_written(shell, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shell.write("a.csv", TABLE)
    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    run = shell.run("a.csv", "--report", "r.html")
    assert run.exit_code == 2
    assert "ROC AUC" in run.stdout
    assert "r.html" in run.stderr
