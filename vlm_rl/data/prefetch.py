"""Loading on background threads, ahead of need."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import chain
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Generic, TypeVar
from weakref import finalize

from vlm_rl.utils.signals import raise_if_stop_requested

Item = TypeVar("Item")

WORKERS = 16  # downloads and decoders release the interpreter
_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 1.0


class Prefetcher(Generic[Item]):
    """What it loads is only a guess at what will be asked for, so it never changes a result."""

    def __init__(self, load: Callable[[int], Item]) -> None:
        self._load = load
        self._ahead: deque[tuple[int, Future[Item]]] = deque()
        self._new_queue()

    def prefetch(self, indexes: Sequence[int]) -> None:
        """Start on these, and forget any others."""
        known: dict[int, list[Future[Item]]] = defaultdict(list)
        while self._ahead:
            index, future = self._ahead.pop()
            known[index].append(future)
        for index in indexes:
            if known[index]:
                self._ahead.append((index, known[index].pop()))
            else:
                self._ahead.append((index, Future()))
                self._queue.put(self._ahead[-1])
        for future in chain.from_iterable(known.values()):
            future.cancel()
        while len(self._workers) < min(WORKERS, len(indexes)):
            self._workers.append(Thread(target=_work, args=(self._queue, self._load), daemon=True))
            self._workers[-1].start()

    def take(self, indexes: Sequence[int]) -> Iterator[Item]:
        """Each one, in order. A request to stop ends the wait."""
        self.prefetch(indexes)
        while self._ahead:
            while not wait([self._ahead[0][1]], _POLL_SECONDS).done:
                raise_if_stop_requested()
            yield self._ahead.popleft()[1].result()

    def close(self) -> None:
        """A thread that is inside pyarrow must not outlive the interpreter, but a dead server is not waited for."""
        self.prefetch([])
        self._end_workers()
        deadline = monotonic() + _CLOSING_SECONDS
        for worker in self._workers:  # its files are closed only after its work has returned
            worker.join(max(deadline - monotonic(), 0))
        self._new_queue()

    def _new_queue(self) -> None:
        self._queue: SimpleQueue = SimpleQueue()
        self._workers: list[Thread] = []
        self._end_workers = finalize(self, self._queue.put, None)
        self._end_workers.atexit = False  # woken that late, a worker would abort the process


def _work(queue: SimpleQueue, load: Callable[[int], object]) -> None:
    """Workers last, since each keeps its place in a parquet file. They are daemons, unlike an executor's."""
    for index, future in iter(queue.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(load(index))
            except BaseException as error:
                future.set_exception(error)
        del future
    queue.put(None)  # for the next one
