"""Keys and values in pages, which sequences take as they grow, share, and give back."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from vlm_rl.models.ops.pages import PAGE
from vlm_rl.models.ops.recurrent import State
from vlm_rl.models.prefix_tree import Symbols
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
    earlier: "Cached | None" = None  # a point to go back to, since states cannot be rewound. It has no pages of its own

    def slots(self, start: int = 0) -> np.ndarray:
        return (np.array(self.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[start : self.length]


@dataclass(slots=True)
class Kept:
    """A prompt and the episodes that followed it, for their next turn."""

    tokens: Symbols
    prompt: Cached
    histories: list[tuple[Symbols, Cached]] = field(default_factory=list)


class PagedCache:
    """It grows on demand. At `most_pages`, what is only kept gives way, latest first, since it is needed last."""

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
        self.limit_to(max_bytes)
        self.state_pages = -(-state_bytes // self._page_bytes)  # what a state counts as
        self.free_buffers()

    def limit_to(self, max_bytes: int) -> None:
        self.budget = max_bytes // self._page_bytes  # in pages, for keys and states together

    @property
    def most_pages(self) -> int:
        """Pages are never handed over to states, which lie elsewhere, so they must leave those some room."""
        return self.budget // 2 if self.state_pages else self.budget

    def fits(self, pages: int, states: int) -> bool:
        return pages <= self.most_pages and pages + states * self.state_pages <= self.budget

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
        """Make room to write `tokens` more. A partly filled page that others use too is copied first."""
        last, filled = divmod(sequence.length, PAGE)
        if filled and self._users[shared := sequence.pages[last]] > 1:
            sequence.pages[last] = self._new_page()
            for pool in self.pools:
                pool[:, :, sequence.pages[last]] = pool[:, :, shared]
            self.release(Cached([shared]))
        while len(sequence.pages) * PAGE < sequence.length + tokens:
            sequence.pages.append(self._new_page())

    def share(self, sequence: Cached) -> Cached:
        """A second handle on a sequence, which must be released too."""
        pages = sequence.pages[: pages_for(sequence.length)]
        for page in pages:
            self._users[page] += 1
        return replace(sequence, pages=pages)

    def release(self, sequence: Cached) -> None:
        while sequence.pages:
            page = sequence.pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def keep(self, prompt: Symbols, cached: Cached, *histories: tuple[Symbols, Cached]) -> None:
        """Takes the histories' handles over."""
        if prompt.prompt not in self.kept:
            self.kept[prompt.prompt] = Kept(prompt, self.share(cached))
        self.kept[prompt.prompt].histories += histories
        # States lie outside the pages, so those that only wait get a share of their own.
        while self.state_pages and self.kept and self.state_pages * self._kept_states() > self.budget // 4:
            self._evict()

    def keep_only(self, prompts: Iterable[Prompt]) -> None:
        """These are needed in this order. One that is not kept may have been cut from one that is."""
        wanted: dict[Prompt, Kept] = {}
        for prompt in prompts:
            sources = [prompt] if prompt in self.kept else [one for one in self.kept if one.starts_with(prompt)]
            wanted |= {one: self.kept.pop(one) for one in sources}
        while self.kept:
            self._evict()
        self.kept = wanted

    def drop(self, prompt: Prompt) -> None:
        if prompt in self.kept:
            self.kept[prompt] = self.kept.pop(prompt)
            self._evict()

    def _kept_states(self) -> int:
        histories = (cached for kept in self.kept.values() for _, cached in kept.histories)
        return len(self.kept) + sum(2 if cached.earlier else 1 for cached in histories)

    def _new_page(self) -> int:
        while not self._free:
            pages = len(self._users)
            if pages <= self.most_pages:
                self._grow(min(max(pages, 64), self.most_pages + 1 - pages))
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
