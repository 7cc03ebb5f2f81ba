"""Running coroutines on the calling thread, on a loop that leaves signals and a notebook's own loop alone."""

import asyncio
import selectors
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from threading import Lock
from typing import Any, TypeVar

Result = TypeVar("Result")
# Does a piece of work, and says whether there was any. It is given a way to ask whether a coroutine could go on.
IdleWork = Callable[[Callable[[], bool]], bool]


def run(main: Coroutine[Any, Any, Result], when_idle: IdleWork) -> Result:
    """As `asyncio.run`. Whenever every coroutine waits, it calls `when_idle`."""
    loop = asyncio.SelectorEventLoop(selector := _WorkingSelector(when_idle))
    with outside_any_loop(), closing(loop):
        try:
            return loop.run_until_complete(main)
        finally:
            selector.when_idle = lambda _: False
            loop.set_exception_handler(lambda *_: None)  # only the first error is of interest
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=1))


def run_now(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """The result of a coroutine that never has to wait, and so needs no loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError(f"{coroutine} waits, and so needs an event loop")


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """Within the block, this thread may run a loop even if it is called from one."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)


async def until_done(future: Future[Any], seconds: float | None = None) -> None:
    """Unlike `asyncio.wrap_future`, it neither cancels the future nor raises its error."""
    if future.done():
        return
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(is_done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await is_done.wait()


class SharedSemaphore:
    """For the threads and loops of all rollouts, first come first served. A request that is too large gets in alone."""

    def __init__(self, size: int) -> None:
        self._size, self._taken, self._lock = size, 0, Lock()
        self._waiting: deque[tuple[int, Future[None]]] = deque()

    def request(self, count: int = 1, first: bool = False) -> Future[None]:
        with self._lock:
            self._waiting.insert(0 if first else len(self._waiting), (count, granted := Future[None]()))
        self.release(0)
        return granted

    def release(self, count: int = 1) -> None:
        with self._lock:
            self._taken -= count
            while self._waiting and (not self._taken or self._taken + self._waiting[0][0] <= self._size):
                wanted, granted = self._waiting.popleft()
                if granted.set_running_or_notify_cancel():
                    self._taken += wanted
                    granted.set_result(None)

    @contextmanager
    def requested(self, first: bool = False) -> Iterator[Future[None]]:
        """The block waits for the future in its own way. Leaving it releases the place, or withdraws the request."""
        granted = self.request(first=first)
        try:
            yield granted
        finally:
            if not granted.cancel():
                self.release()


class _WorkingSelector(selectors.DefaultSelector):
    """A loop asks its selector to wait exactly when no coroutine can go on."""

    def __init__(self, when_idle: IdleWork) -> None:
        super().__init__()
        self.when_idle = when_idle

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0 and not self._is_woken():
            with outside_any_loop():
                timeout = 0 if self.when_idle(self._is_woken) else timeout
        return super().select(timeout)

    def _is_woken(self) -> bool:
        return bool(super().select(0))
