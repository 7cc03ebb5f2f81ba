"""A reward in processes of its own, where it has a main thread, and where any hang can be ended."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from vlm_rl.errors import UserError
from vlm_rl.utils.targets import describe_error, split_target

_POLL_SECONDS = 0.1  # a thread can be stopped only between waits
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from vlm_rl.envs.reward_workers import serve; serve()"


class _Worker:
    def __init__(self, setup: tuple[Any, ...]) -> None:
        self.pipe, theirs = Pipe()
        with theirs:  # in a session of its own, Ctrl-C leaves it to finish the step
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self.kill = weakref.finalize(self, _kill, self._process)
        self.pipe.send(setup)
        self.description: Any = None  # its first answer, which says that it is ready

    def receive(self) -> Any:
        try:
            while not self.pipe.poll(_POLL_SECONDS):
                pass
            is_result, value = self.pipe.recv()
        except (EOFError, OSError):
            raise ChildProcessError(f"its process died with exit code {self._process.wait()}") from None
        if not is_result:
            raise UserError(value)
        return value


class Workers:
    """Each builds the part from its config. A caller that is stopped while it waits takes its worker with it."""

    def __init__(self, name: str, config: Mapping[str, Any], count: int) -> None:
        if sys.orig_argv[1:3] == ["-c", _PROGRAM]:
            raise UserError('its workers import your script: put its work under `if __name__ == "__main__":`')
        module, function = split_target(config["_target_"])
        if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
            config = {**config, "_target_": f"{script}:{function}"}
        self._name, self._config, self._count = name, config, count
        self._prepared: list[tuple[list[Any], bool]] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for _ in range(count):
            self._idle.put(self._new())

    def describe(self) -> Any:
        return self.call("describe")

    def prepare(self, ground_truths: list[Any], evaluation: bool) -> None:
        self._prepared.append((ground_truths, evaluation))
        for _ in range(self._count):  # they take turns
            self.call("prepare", ground_truths, evaluation)

    def call(self, method: str, *arguments: Any) -> Any:
        worker, is_busy = self._take(), False
        try:
            worker.description = worker.description or worker.receive()
            if method == "describe":
                return worker.description
            is_busy = True
            worker.pipe.send((method, arguments))
            result = worker.receive()
            is_busy = False
            return result
        except UserError:
            is_busy = not worker.description
            raise
        except OSError:
            is_busy = True
            raise
        finally:
            if is_busy:
                worker.kill()
            self._idle.put(self._new() if is_busy else worker)

    def _take(self) -> _Worker:
        while True:
            with suppress(Empty):
                return self._idle.get(timeout=_POLL_SECONDS)

    def _new(self) -> _Worker:
        return _Worker((self._name, self._config, self._prepared))


def _kill(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def serve() -> None:
    """A worker's life. It ends when the pipe does."""
    import asyncio
    from functools import cache

    from vlm_rl.envs.reward_part import Part
    from vlm_rl.utils import background

    background.event_loop = cache(asyncio.new_event_loop)  # so that coroutines run on the main thread too
    pipe, part = Connection(int(sys.argv[1])), None
    with suppress(EOFError, BrokenPipeError):
        while True:
            message = pipe.recv()
            result: Any = None
            try:
                if part is None:
                    name, config, prepared = message
                    part = Part(name, config)
                    for ground_truths, evaluation in prepared:
                        part.prepare(ground_truths.copy, evaluation)
                    result = part.form, part.place, part.is_costly, part.has_prepare
                elif message[0] == "prepare":
                    ground_truths, evaluation = message[1]
                    part.prepare(ground_truths.copy, evaluation)
                else:
                    result = part.score(*message[1])
                pipe.send((True, result))
            except (Exception, SystemExit) as error:
                pipe.send((False, describe_error(error)))
