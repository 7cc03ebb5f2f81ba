"""Real training processes that start quickly: they fork from a server that has imported the libraries."""

import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]


def require(present, message):
    """A test that lacks a program is skipped, but in CI it fails."""
    if not present:
        (pytest.fail if os.environ.get("CI_REQUIRE_ALL") == "1" else pytest.skip)(message)


def require_miniwob():
    require(find_spec("miniwob"), "install the miniwob extra")
    require(shutil.which("chromium") and shutil.which("chromedriver"), "install chromium and chromium-driver")


def forked(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vlm_rl.job.build"])
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def start_command(arguments, output, prepare=None):
    """`python -m vlm_rl.main ARGUMENTS` in a session of its own, printing to the file `output`."""
    return forked(_command, arguments, output, prepare)


def _command(arguments, output, prepare):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    with open(output, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _: fork  # this process has the libraries, so its ranks need no server
    if prepare:
        prepare()
    sys.argv = ["main.py", *arguments]
    runpy.run_module("vlm_rl.main", run_name="__main__")


def session_of(process):
    members = []
    for other in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                members.append(other)
    return members


def wait_until(holds, seconds=300):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def ended(process):
    """Its exit code, once nothing that it started is left."""
    try:
        wait_until(lambda: process.exitcode is not None and not session_of(process))
    finally:
        for member in session_of(process):
            member.kill()
    return process.exitcode
