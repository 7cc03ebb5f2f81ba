"""Runs each side in its own process, so that it has its own peak memory and can fail without the others."""

import subprocess
import sys
import tempfile
from dataclasses import asdict
from multiprocessing import Pipe
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from vlm_rl.bench.workload import Workload


class Side(NamedTuple):
    name: str
    module: str  # of this package
    checkout: str = ""  # whose code it runs, if not this one's


OURS = Side("vlm_rl", "ours")
# By the name of the baseline.
TRL = {
    "images-once": Side("TRL (images once)", "trl_side"),
    "stock": Side("stock TRL", "trl_side"),
    "unsloth": Side("TRL with Unsloth", "unsloth_side"),
}
PLAIN = {
    "images-once": Side("transformers (images once)", "plain_side"),
    "stock": Side("stock transformers", "plain_side"),
}
NO_VIEW, PLAIN_PATH = Side("without the view", "ours"), Side("our plain path", "ours")


class SideFailed(Exception):
    pass


class SideProcess:
    """A side's process. It may work for `seconds` in total, and must end by `deadline` on the monotonic clock."""

    def __init__(self, side: Side, work: Workload, folder: Path, seconds: float, deadline: float) -> None:
        self._seconds, self._deadline = seconds, deadline
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=2)
        self._pipe.send((side.module, side.checkout, asdict(work), Path(tempfile.mkdtemp(dir=folder))))

    @property
    def seconds_left(self) -> float:
        return min(self._seconds, self._deadline - monotonic())

    def take_step(self) -> dict[str, Any]:
        return self.receive(after="go")

    def receive(self, after: str = "") -> dict[str, Any]:
        start = monotonic()
        try:
            if after:
                self._pipe.send(after)
            if not self._pipe.poll(max(self.seconds_left, 0)):
                raise SideFailed("it reached its time limit")
            message = self._pipe.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            raise SideFailed(f"it died with exit code {code}" + ", probably out of memory" * (code == -9)) from None
        self._seconds -= monotonic() - start
        if "error" in message:
            raise SideFailed(message["error"])
        return message

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
