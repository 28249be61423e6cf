"""Wherever a signal lands, the command ends quietly and leaves nothing behind."""

import os
import signal
import subprocess
import sys

import pytest

# The command sends itself the signal on calling a chosen function, so nothing depends on timing.
PROGRAM = """
import contextlib, os, shutil, signal
import gpumetrics
from gpumetrics.cli.main import main

def send():
    signal.raise_signal(signal.{name})

def send_from_exec():
    exec("send()")

def send_and_swallow():
    with contextlib.suppress(BaseException):
        send()

def send_and_disguise():
    try:
        send()
    except BaseException:
        raise ImportError("initialization failed") from None

def interrupted(*arguments, original={function}, **options):
    assert os.listdir(os.environ["TMPDIR"]) or len(os.listdir("out")) == 2
    {sender}()
    return original(*arguments, **options)

signal.signal(signal.{name}, signal.{inherited})
{function} = interrupted
main()
"""


@pytest.fixture
def run(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (out := tmp_path / "out").mkdir()
    (report := out / "report.html").write_text("old")

    def run(name, sender="send", function="gpumetrics.compare", inherited="SIG_DFL"):
        program = PROGRAM.format(name=name, sender=sender, function=function, inherited=inherited)
        options = ["--label", "y", "--backend", "cpu", "--report", report]
        done = subprocess.run(
            [sys.executable, "-c", program, "compare", "-", *options],
            input="y,a\n0,0.1\n1,0.2\n",
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(scratch)},
            capture_output=True,
            text=True,
        )
        assert [*scratch.iterdir(), *out.iterdir()] == [report]
        assert all(line.startswith(("Models:", "Note:")) for line in done.stderr.splitlines())
        return done.returncode, report.read_text("utf-8") == "old"

    return run


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_ends_the_process(run, name):
    assert run(name) == (-signal.Signals[name], True)


@pytest.mark.parametrize("sender", ["send_from_exec", "send_and_swallow", "send_and_disguise"])
def test_sigint_ends_the_process_even_if_a_library_swallows_it(run, sender):
    assert run("SIGINT", sender, inherited="default_int_handler") == (-signal.SIGINT, True)


def test_report_that_is_being_written_leaves_the_old_one(run):
    assert run("SIGTERM", function="shutil.copymode") == (-signal.SIGTERM, True)


def test_ignored_signal_stays_ignored(run):
    assert run("SIGHUP", inherited="SIG_IGN") == (0, False)
