"""Noticing that code on another thread than the main one wants a timer signal, even if it swallows the error."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

_TIMERS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_attempts: ContextVar[list[str] | None] = ContextVar("alarm_attempts", default=None)


@contextmanager
def watching_for_alarms() -> Iterator[list[str]]:
    """Off the main thread, each attempt within the block is refused, and noted in the list."""
    attempts: list[str] = []
    token = _attempts.set(attempts)
    try:
        yield attempts
    finally:
        _attempts.reset(token)


def _watched(function: Callable[..., Any], sets_timer: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any) -> Any:
        attempts = _attempts.get()
        if (
            attempts is not None
            and threading.current_thread() is not threading.main_thread()
            and sets_timer(*arguments)
        ):
            attempts.append(function.__name__)
            raise ValueError("signal only works in main thread of the main interpreter")
        return function(*arguments)

    return call


# `signal.signal` looks this one up at each call, so it is seen however it was imported.
_signal.signal = _watched(_signal.signal, lambda number, *_: number in _TIMERS)
signal.alarm = _watched(signal.alarm, lambda seconds: seconds)
signal.setitimer = _watched(signal.setitimer, lambda _, seconds, *__: seconds)
