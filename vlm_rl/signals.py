"""Ctrl-C and SIGTERM as requests to stop, which a job answers when it is safe."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any, Self

NOTICE = b"\nStopping once the work so far is saved. Ctrl-C again stops at once.\n"


class StopRequest:
    """Within the block, `number` is the signal that has come, or 0. Ctrl-C after that stops at once."""

    def __init__(self, on_signal: Callable[[], object] = lambda: os.write(2, NOTICE)) -> None:
        self.number = 0
        self._on_signal = on_signal
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            heeded = [one for one in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(one) != signal.SIG_IGN]
            self._handlers = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.number:
            self.number = number
            self._on_signal()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
