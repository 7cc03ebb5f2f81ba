"""Many routines that take turns on one thread. Unlike asyncio, this leaves signals and a notebook's own loop alone."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Lock
from typing import Any, TypeVar

from vlm_rl.utils.background import in_background, on_this_gpu

Result = TypeVar("Result")
Routine = Generator[Future[Any], Any, None]  # it yields what it waits for, and is sent the result


class Scheduler:
    """Routines go on in the order in which their waits end."""

    def __init__(self) -> None:
        self._ready: SimpleQueue[tuple[Routine, Future[Any], Future[None]]] = SimpleQueue()
        self._running = 0

    def start(self, routine: Routine) -> Future[None]:
        self._running += 1
        self._ready.put((routine, finished(None), ended := Future[None]()))
        return ended

    def run(self, work: Callable[[Callable[[], bool]], bool]) -> None:
        """Until all have ended, or one fails. While all wait it calls `work`, which says whether there was any.

        `work` is given a way to ask whether a routine could go on by now.
        """
        while self._running:
            if self._ready.empty() and work(lambda: not self._ready.empty()):
                continue
            routine, waited, ended = self._ready.get()
            try:
                routine.send(waited.result()).add_done_callback(partial(self._wake, routine, ended))
            except StopIteration:
                self._running -= 1
                ended.set_result(None)

    def _wake(self, routine: Routine, ended: Future[None], waited: Future[Any]) -> None:
        self._ready.put((routine, waited, ended))


class Workers:
    """Up to `count` calls at once, on threads that never keep the process alive."""

    def __init__(self, count: int) -> None:
        self._idle, self._lock = count, Lock()
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        with self._lock:
            self._calls.append((on_this_gpu(call), future := Future[Result]()))
            if self._idle:
                self._idle -= 1
                in_background(self._serve)
        return future

    def close(self) -> None:
        """Calls that have not begun never will."""
        with self._lock:
            while self._calls:
                self._calls.pop()[1].set_exception(RuntimeError("the call was given up"))

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._idle += 1
                    return
                call, future = self._calls.popleft()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class Room:
    """A semaphore for the routines of any thread, first come first served. What is too large for it is let in alone."""

    def __init__(self, size: int) -> None:
        self._size, self._taken, self._lock = size, 0, Lock()
        self._waiting: deque[tuple[int, Future[None]]] = deque()

    def take(self, count: int, before_others: bool = False) -> Future[None]:
        """Cancelling it gives up the place in the queue."""
        with self._lock:
            self._waiting.insert(0 if before_others else len(self._waiting), (count, future := Future[None]()))
        self.give_back(0)
        return future

    def give_back(self, count: int) -> None:
        with self._lock:
            self._taken -= count
            while self._waiting and (not self._taken or self._taken + self._waiting[0][0] <= self._size):
                wanted, future = self._waiting.popleft()
                if future.set_running_or_notify_cancel():
                    self._taken += wanted
                    future.set_result(None)


def finished(result: Result) -> Future[Result]:
    (future := Future[Result]()).set_result(result)
    return future


def all_of(futures: Iterable[Future[Result]]) -> Generator[Future[Any], Any, list[Result]]:
    results = []
    for future in list(futures):
        results.append((yield future))
    return results
