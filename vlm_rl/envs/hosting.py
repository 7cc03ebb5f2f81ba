"""An `EpisodeEnv` object on a thread of its own, which is closed however the episode or the process ends."""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.envs.model_aware import Viewer
from vlm_rl.utils.background import in_background
from vlm_rl.utils.targets import describe_error
from vlm_rl.utils.user_calls import CallThread, awaited, result_of, uncancelled

CLOSE_SECONDS = 30.0
_BUILD_SECONDS = 5.0

log = logging.getLogger(__name__)
_process_is_ending = threading.Event()
_opened_in: dict["HostedEnv", int] = {}  # for each open env, the id of its process


class HostedEnv:
    """Simulators, browsers and databases often insist on one thread."""

    def __init__(
        self,
        kind: type[EpisodeEnv],
        options: Mapping[str, Any],
        call_timeout: float | None,
        viewer: Viewer | None,
        loaded_targets: dict[str, Any],
    ) -> None:
        self._kind, self._options, self._viewer, self._loaded_targets = kind, options, viewer, loaded_targets
        self._seconds = min(call_timeout or CLOSE_SECONDS, CLOSE_SECONDS)
        self._object: EpisodeEnv | None = None
        self._thread: CallThread | None = None
        self._built = threading.Event()
        self._latest: Future[Any] | None = None
        self._closing: Future[None] | None = None
        self._lock, self._is_closed, self._has_reset = threading.Lock(), False, False

    def call(self, method: str | None, *arguments: Any) -> Any:
        """The first call builds the object."""

        def run() -> Any:
            if self._object is None:
                self._object = self._kind.__new__(self._kind)  # kept, to close what a failed constructor opened
                self._object.viewer, self._object._loaded_targets = self._viewer, self._loaded_targets
                try:
                    self._object.__init__(**self._options)  # type: ignore[misc]
                finally:
                    self._built.set()
            result = method and awaited(getattr(self._object, method)(*arguments))
            self._has_reset |= method == "reset"
            return result

        _close_at_exit()
        with _stopping_here_if_the_process_ends():
            # Outside the lock, which `close` needs: a caller that is cancelled while starting a thread may hang.
            thread = self._thread or CallThread("episode")
            with self._lock:
                if self._is_closed:
                    thread.close()
                    raise RuntimeError("the episode is closed")
                _opened_in[self], self._thread = os.getpid(), thread
                self._latest = future = thread.submit(run)
            return result_of(future)

    def close(self) -> None:
        """Any thread may call it, and each waits for the one call of the env's own `close`."""
        with self._lock:
            if self._thread and not self._is_closed:
                self._closing = self._start_closing(self._thread)
            self._is_closed = True
        if self._thread and self._closing and not wait([self._closing], self._seconds).done:
            self._thread.cancel()
            self._closing = None
            log.warning(f"{self._kind.__name__}.close gave no answer within {self._seconds:g} s")
        _opened_in.pop(self, None)

    def _start_closing(self, thread: CallThread) -> Future[None]:
        if self._latest and not self._latest.done():
            # A constructor that is cut short may have started a process and not yet stored it.
            self._built.wait(min(self._seconds, _BUILD_SECONDS))
            thread.cancel()
            return in_background(self._close_object)  # its own thread may be blocked until just this frees it
        closed = thread.submit(self._close_object)
        thread.close()
        return closed

    def _close_object(self) -> None:
        try:
            uncancelled(lambda: self._object is None or awaited(self._object.close()))
        except (Exception, SystemExit) as error:
            if self._has_reset or not isinstance(error, AttributeError):  # it may miss what `reset` would have opened
                log.warning(f"{self._kind.__name__}.close: {describe_error(error)}")


def close_all(closers: Iterable[Callable[[], None]]) -> None:
    wait(list(map(in_background, closers)), CLOSE_SECONDS + _BUILD_SECONDS)


def close_envs_before_exit() -> None:
    """For a process that is about to end without unwinding."""
    _process_is_ending.set()
    close_all([env.close for env in _open_envs()])


@contextmanager
def closing_envs_on_sigterm() -> Iterator[None]:
    """Within the block, a SIGTERM that would end the process at once closes the open envs first."""

    def end(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            close_envs_before_exit()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    is_main = threading.current_thread() is threading.main_thread()
    if handles := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        if handles:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _stopping_here_if_the_process_ends() -> Iterator[None]:
    """So no further env is opened, and no episode is recorded as failed because its env was closed under it."""
    if _process_is_ending.is_set():
        threading.Event().wait()
    try:
        yield
    finally:
        if _process_is_ending.is_set():
            threading.Event().wait()


@cache
def _close_at_exit() -> None:
    atexit.register(_close_the_rest)


def _close_the_rest() -> None:
    for env in _open_envs():
        with suppress(RuntimeError):  # Python may start no thread by now
            env.close()


def _open_envs() -> list[HostedEnv]:
    """A fork must not close its parent's."""
    return [env for env, process in _opened_in.copy().items() if process == os.getpid()]
