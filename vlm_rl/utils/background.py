"""Work on another thread that never keeps the process alive."""

import asyncio
import ctypes
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from threading import Lock, Semaphore, Thread, current_thread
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


def results_of_all(calls: Sequence[Callable[[], Result]], at_once: int | None = None) -> list[Result]:
    """Each on a thread of its own. A failure is raised only once all have ended."""
    room, futures = Semaphore(at_once or len(calls)), []
    for call in calls:
        room.acquire()
        futures.append(in_background(call))
        futures[-1].add_done_callback(lambda _: room.release())
    wait(futures)
    return [future.result() for future in futures]


def on_this_gpu(work: Callable[[], Result]) -> Callable[[], Result]:
    """On a new thread, "cuda" would mean the first GPU and not this rank's."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    gpu = cuda.current_device() if cuda and cuda.is_initialized() else None

    def run() -> Result:
        if cuda and gpu:
            cuda.set_device(gpu)
        return work()

    return run


class Overdue(TimeoutError):
    """A call was given up, as opposed to timing out by itself."""


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """`work()` on a thread of its own, which is stopped when it is `Overdue`."""
    threads: list[Thread] = []

    def run() -> Result:
        threads.append(current_thread())
        return work()

    future = in_background(on_this_gpu(run))
    if wait([future], seconds).done:
        return future.result()
    for thread in threads:
        interrupt(thread)
    raise Overdue(f"no answer within {seconds:g} s")


def interrupt(thread: Thread) -> None:
    """Left spinning, a Python loop would slow every other thread. A blocked call ends once it wakes."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


def result_of(future: Future[Result]) -> Result:
    """In short waits, so that an overdue caller can be stopped."""
    while not wait([future], 0.1).done:
        pass
    return future.result()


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
        return result_of(future)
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
