"""Keys and values in pages, which sequences take as they grow, share, and give back."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from vlm_rl.models.ops.paged_attention import PAGE
from vlm_rl.models.ops.recurrent import State
from vlm_rl.types import Prompt


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False, slots=True)
class Cached:
    """Where a sequence's keys and values lie."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    next_position: int = 0
    states: Mapping[int, State] = field(default_factory=dict)  # of recurrent layers. Replaced, never changed

    def slots(self, start: int = 0) -> np.ndarray:
        return (np.array(self.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[start : self.length]


@dataclass(slots=True)
class Kept:
    """A prompt and the episodes that followed it, for their next turn."""

    prompt: Cached
    histories: list[tuple[Prompt, Cached]] = field(default_factory=list)


class PagedCache:
    """It grows on demand. At `budget` pages, what is only kept gives way, latest first, since it is needed last."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        like: Tensor,
        max_bytes: int,
        recurrent: Collection[int] = (),
        state_bytes: int = 0,
    ) -> None:
        """The `recurrent` layers have no keys. Together they take `state_bytes` for each sequence."""
        layers, heads, size = shape
        self._heads, self._size = [0 if depth in recurrent else heads for depth in range(layers)], size
        self._like = like
        self._page_bytes = 2 * max(sum(self._heads), 1) * size * PAGE * like.element_size()
        self.budget = max_bytes // self._page_bytes
        self.state_pages = -(-state_bytes // self._page_bytes)  # what a state counts as
        self.free_buffers()

    @property
    def bytes(self) -> int:
        return len(self._users) * self._page_bytes

    def free_buffers(self) -> None:
        self.pools = [self._like.new_zeros(2, heads, 1, PAGE, self._size) for heads in self._heads]
        self._users = [1]  # of each page
        self.clear()

    def clear(self) -> None:
        self._users = [1] + [0] * (len(self._users) - 1)  # page 0 is for padding
        self._free = list(range(len(self._users) - 1, 0, -1))
        self.kept: dict[Prompt, Kept] = {}

    def reserve(self, sequence: Cached, tokens: int) -> None:
        """Room for `tokens` more."""
        while len(sequence.pages) * PAGE < sequence.length + tokens:
            sequence.pages.append(self._new_page())

    def share(self, sequence: Cached) -> Cached:
        """A second handle on a sequence that will not grow."""
        return Cached(self._shared(sequence.pages), sequence.length, sequence.next_position, sequence.states)

    def fork(self, sequence: Cached) -> Cached:
        """A copy that may grow. Only a page that is partly filled is really copied."""
        full = sequence.length // PAGE
        copy = Cached(self._shared(sequence.pages[:full]), sequence.length, sequence.next_position, sequence.states)
        self.reserve(copy, 0)
        for pool in self.pools if len(copy.pages) > full else ():
            pool[:, :, copy.pages[full]] = pool[:, :, sequence.pages[full]]
        return copy

    def release(self, sequence: Cached) -> None:
        while sequence.pages:
            page = sequence.pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def keep(self, prompt: Prompt, cached_prompt: Cached, history: Prompt, cached_history: Cached) -> None:
        """Takes `cached_history` over."""
        if prompt not in self.kept:
            self.kept[prompt] = Kept(self.share(cached_prompt))
        self.kept[prompt].histories.append((history, cached_history))
        # States lie outside the pages, so those that only wait get a share of their own.
        while self.state_pages and self.kept and self.state_pages * self._kept_sequences() > self.budget // 4:
            self._evict()

    def take(self, prompt: Prompt, history: Prompt) -> tuple[Prompt, Cached] | None:
        """The longest kept beginning of `history`, short of its last token."""
        kept = self.kept[prompt].histories if prompt in self.kept else []
        found = [
            index for index, (past, _) in enumerate(kept) if len(past) < len(history) and history.starts_with(past)
        ]
        return kept.pop(max(found, key=lambda index: len(kept[index][0]))) if found else None

    def keep_only(self, prompts: Iterable[Prompt]) -> None:
        """These are needed in this order."""
        wanted = {prompt: self.kept.pop(prompt) for prompt in prompts if prompt in self.kept}
        while self.kept:
            self._evict()
        self.kept = wanted

    def drop(self, prompt: Prompt) -> None:
        if prompt in self.kept:
            self.kept[prompt] = self.kept.pop(prompt)
            self._evict()

    def _kept_sequences(self) -> int:
        return sum(1 + len(kept.histories) for kept in self.kept.values())

    def _shared(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._users[page] += 1
        return list(pages)

    def _new_page(self) -> int:
        while not self._free:
            pages = len(self._users)
            if pages <= self.budget:
                self._grow(min(max(pages, 64), self.budget + 1 - pages))
            elif self.kept:
                self._evict()
            else:  # one group alone is over the budget
                self._grow(pages // 4 + 1)
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _evict(self) -> None:
        _, kept = self.kept.popitem()
        for sequence in (kept.prompt, *(cached for _, cached in kept.histories)):
            self.release(sequence)

    def _grow(self, more: int) -> None:
        pages = len(self._users)
        for layer, old in enumerate(self.pools):
            self.pools[layer] = old.new_zeros(*old.shape[:2], pages + more, *old.shape[3:])
            self.pools[layer][:, :, :pages] = old
        self._users += [0] * more
        self._free += range(pages + more - 1, pages - 1, -1)
