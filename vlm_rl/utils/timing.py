"""Where a step's time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter

from vlm_rl.types import Metrics

_current: ContextVar["Stopwatch | None"] = ContextVar("stopwatch", default=None)


class Stopwatch:
    def __init__(self) -> None:
        self._lap_start = perf_counter()
        self._phases: Metrics = defaultdict(float)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within the block, `timed` and `lap` use this one."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._phases[f"time/{name}"] += perf_counter() - start

    def lap(self) -> Metrics:
        """The phases since the last lap, and `time/step`: all the time since then, in a phase or not."""
        now = perf_counter()
        times = {**self._phases, "time/step": now - self._lap_start}
        self._lap_start = now
        self._phases.clear()
        return times


@contextmanager
def timed(name: str) -> Iterator[None]:
    """A block or function whose time counts towards `time/NAME`, if a stopwatch is running."""
    with clock.phase(name) if (clock := _current.get()) else nullcontext():
        yield


def lap() -> Metrics:
    return clock.lap() if (clock := _current.get()) else {}
