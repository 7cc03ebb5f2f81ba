"""Loading on background threads, ahead of need."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Generic, TypeVar

from vlm_rl.utils.background import in_background
from vlm_rl.utils.signals import raise_if_stop_requested

Item = TypeVar("Item")

WORKERS = 16  # downloads and decoders release the interpreter
_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 1.0


class Prefetcher(Generic[Item]):
    """What it loads is only a guess at what will be asked for, so it never changes a result."""

    def __init__(self, load: Callable[[int], Item]) -> None:
        self._load = load
        self._ahead: list[tuple[int, Future[Item]]] = []
        self._workers: list[Future[None]] = []

    def prefetch(self, indexes: Sequence[int]) -> None:
        """Start on these, and forget any others."""
        known: dict[int, list[Future[Item]]] = {}
        for index, future in self._ahead:
            if future.done() or not future.cancel():
                known.setdefault(index, []).append(future)
        self._ahead, queue = [], deque[tuple[int, Future[Item]]]()
        for index in indexes:
            if known.get(index):
                self._ahead.append((index, known[index].pop()))
            else:
                self._ahead.append((index, Future()))
                queue.append(self._ahead[-1])
        self._workers = [worker for worker in self._workers if not worker.done()]
        self._workers += [in_background(lambda: self._work(queue)) for _ in range(min(WORKERS, len(queue)))]

    def take(self, indexes: Sequence[int]) -> Iterator[Item]:
        """Each one, in order. A request to stop ends the wait."""
        self.prefetch(indexes)
        while self._ahead:
            while not wait([self._ahead[0][1]], _POLL_SECONDS).done:
                raise_if_stop_requested()
            yield self._ahead.pop(0)[1].result()

    def close(self) -> None:
        """A thread that is inside pyarrow must not outlive the interpreter, but a dead server is not waited for."""
        self.prefetch([])
        wait(self._workers, _CLOSING_SECONDS)

    def _work(self, queue: deque[tuple[int, Future[Item]]]) -> None:
        with suppress(IndexError):
            while True:
                index, future = queue.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(self._load(index))
                    except BaseException as error:
                        future.set_exception(error)
