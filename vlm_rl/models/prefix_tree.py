"""Token sequences merged by their common prefixes, so that each prefix is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vlm_rl.types import Prompt

_SHORTEST_PREFIX = 32  # tokens of text. A shorter one saves too little to pay for a fork, which needs a recurrent state
_INSIDE_IMAGE = -1


@dataclass(frozen=True, slots=True, eq=False)
class Symbols:
    """A prompt as an array that can be compared. Images of one size have the same ids, so digests replace those."""

    prompt: Prompt
    array: np.ndarray  # an image is a number below -1, and then -1 up to its last placeholder

    @classmethod
    def of(cls, prompt: Prompt, placeholder_ids: Sequence[int]) -> "Symbols":
        array, used = np.array(prompt.token_ids, dtype=np.int64), 0
        places = np.flatnonzero(np.isin(array, placeholder_ids)).tolist() if prompt.images else []
        for image in prompt.images:
            first, used = places[used], used + image.num_tokens
            array[first : places[used - 1] + 1] = _INSIDE_IMAGE
            array[first] = -2 - hash(image) % (1 << 62)
        return cls(prompt, array)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, part: slice) -> "Symbols":
        start, stop, _ = part.indices(len(self))
        first, last = (np.count_nonzero(self.array[:end] < _INSIDE_IMAGE) for end in (start, stop))
        return Symbols(Prompt(self.prompt.token_ids[part], self.prompt.images[first:last]), self.array[part])

    def shared_length(self, other: "Symbols", start: int = 0, stop: int | None = None) -> int:
        """How many tokens begin both this and `other[start:stop]`.

        They never end in an image or right after one, since a clip's frames get their positions together.
        """
        theirs = other.array[start:stop][: len(self)]
        differs = self.array[: len(theirs)] != theirs
        length = int(differs.argmax()) if differs.any() else len(theirs)
        if length and theirs[length - 1] < 0:
            text = np.flatnonzero(theirs[:length] >= 0)
            return int(text[-1]) + 1 if len(text) else 0
        return length

    def is_worth_sharing(self, length: int) -> bool:
        """Whether to share a prefix of that length. Sharing all of it costs no new fork."""
        return length >= min(_SHORTEST_PREFIX, len(self)) or bool((self.array[:length] < 0).any())


def common_prefix(prompts: Sequence[Prompt], placeholder_ids: Sequence[int]) -> Prompt:
    first, *others = (Symbols.of(prompt, placeholder_ids) for prompt in dict.fromkeys(prompts))
    return first[: min(map(first.shared_length, others), default=None)].prompt


@dataclass(eq=False, slots=True)
class Node:
    """Tokens that follow those of its parent. It has no link to that, since a cycle would keep its images in memory."""

    tokens: Symbols
    children: list["Node"] = field(default_factory=list)

    def split(self, child: "Node", length: int) -> "Node":
        """Returns a new node between the two, with the child's first tokens. A sequence that ended there still does."""
        self.children[self.children.index(child)] = upper = Node(child.tokens[:length], [child])
        child.tokens = child.tokens[length:]
        return upper


class PrefixTree:
    def __init__(self, placeholder_ids: Sequence[int]) -> None:
        self._placeholder_ids = placeholder_ids
        self.root = Node(Symbols.of(Prompt(), placeholder_ids))
        self.size = 0  # in tokens

    def add(self, prompt: Prompt, shares_all: bool = False) -> Node:
        """Returns the node that ends with the prompt's last token. `shares_all` forks even after a few tokens."""
        tokens, node, done = Symbols.of(prompt, self._placeholder_ids), self.root, 0
        while left := len(tokens) - done:
            best, longest = None, 0
            for child in node.children:
                shared = child.tokens.shared_length(tokens, done)
                if shared > longest and (shares_all or shared == left or child.tokens.is_worth_sharing(shared)):
                    best, longest = child, shared
            if best is None:
                node.children.append(Node(tokens[done:]))
                self.size += left
                return node.children[-1]
            node, done = node.split(best, longest) if longest < len(best.tokens) else best, done + longest
        return node

    def add_apart(self, prompt: Prompt) -> None:
        """As a sequence that shares nothing, such as padding."""
        self.root.children.append(Node(Symbols.of(prompt, self._placeholder_ids)))
        self.size += len(prompt)

    def __iter__(self) -> Iterator[Node]:
        """Depth first, without the empty root."""
        stack = self.root.children[::-1]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)
