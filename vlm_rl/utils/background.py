"""Work on another thread that never keeps the process alive."""

import asyncio
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from threading import Lock, Thread
from typing import Any, TypeVar

Result = TypeVar("Result")

_one_loop = Lock()


def in_background(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def awaited(value: Any) -> Any:
    """`value`, or its result if it is awaitable. All share one event loop, since a client is bound to the first."""
    if not inspect.isawaitable(value):
        return value

    async def result() -> Any:
        return await value

    with _one_loop:
        loop = event_loop()
    if not loop.is_running():
        return loop.run_until_complete(result())
    future = asyncio.run_coroutine_threadsafe(result(), loop)
    try:
        while not wait([future], 0.1).done:  # in short waits, so that an overdue caller can be stopped
            pass
        return future.result()
    finally:
        future.cancel()


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    loop, started = asyncio.new_event_loop(), Future[None]()
    loop.call_soon(started.set_result, None)
    Thread(target=loop.run_forever, daemon=True).start()
    started.result()
    return loop


os.register_at_fork(after_in_child=event_loop.cache_clear)
