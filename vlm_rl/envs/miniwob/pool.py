"""A few browsers for any number of episodes.

An episode holds no browser while the model samples: each turn replays the actions so far. So slow sampling changes
no page, and episodes that have done the same share one result.
"""

from collections import OrderedDict
from concurrent.futures import Future
from functools import cache
from queue import Empty, SimpleQueue
from threading import Lock, Thread

from selenium.common.exceptions import WebDriverException

from vlm_rl.envs.miniwob.actions import Action, Page
from vlm_rl.envs.miniwob.browser import Browser

PAGES_KEPT = 4096  # of about 40 KB each
IDLE_SECONDS = 120.0  # then a browser closes, as it must after a run in a notebook

_Key = tuple[str, int, tuple[Action, ...]]


class BrowserPool:
    def __init__(self, size: int) -> None:
        self._pages, self._lock = OrderedDict[_Key, Future[Page]](), Lock()
        self._jobs = SimpleQueue[tuple[_Key, Future[Page]]]()
        for _ in range(size):
            Thread(target=self._serve, name="browser", daemon=True).start()

    def page(self, task: str, seed: int, actions: tuple[Action, ...] = ()) -> Page:
        try:
            return self._page((task, seed, actions))
        except WebDriverException:  # a tab is the first to be killed when memory is short, and a replay is harmless
            return self._page((task, seed, actions))

    def _page(self, key: _Key) -> Page:
        with self._lock:
            page = self._pages.pop(key, None)
            if page is None or (page.done() and page.exception()):
                self._jobs.put((key, page := Future()))
            self._pages[key] = page
            if len(self._pages) > PAGES_KEPT:
                self._pages.popitem(last=False)
        return page.result()

    def _serve(self) -> None:
        while True:
            key, page = self._jobs.get()
            browser = None
            try:
                browser = Browser()
                while True:
                    page.set_result(browser.play(*key))
                    key, page = self._jobs.get(timeout=IDLE_SECONDS)
            except Empty:
                pass
            except Exception as error:  # it may have crashed, so the next job starts another
                page.set_exception(error)
            if browser:
                browser.close()


@cache
def shared_pool(size: int, process: int) -> BrowserPool:
    """One for each process id, since a fork has none of its parent's threads."""
    return BrowserPool(size)
