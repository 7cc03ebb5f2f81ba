"""One call of a user's program, on a thread of its own, so that it may block."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

from vlm_rl.utils.user_calls import CallThread

_CLEANUP_SECONDS = 1.0


class RunningProgram:
    """An async program gets an event loop of its own, as from `asyncio.run`. On a shared one it could stall others."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._thread, self._cancel_task = CallThread("program"), list[Callable[[], object]]()
        self.outcome = self._thread.submit(partial(self._run, call))
        self._thread.close()

    def stop(self, patience: float) -> None:
        """Interrupt it if it has not ended within `patience` seconds, and let its `finally` blocks run."""
        if wait([self.outcome], patience).done:
            return
        with suppress(RuntimeError):  # its loop has just ended
            for cancel in self._cancel_task or [self._thread.cancel]:
                cancel()
        if not wait([self.outcome], _CLEANUP_SECONDS).done and self._cancel_task:
            self._thread.cancel()

    def _run(self, call: Callable[[], Any]) -> Any:
        result = call()
        return asyncio.run(self._awaited(result)) if inspect.isawaitable(result) else result

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        task = asyncio.current_task()
        assert task
        self._cancel_task.append(partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel))
        return await result
