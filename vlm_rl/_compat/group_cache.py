"""The padded cache of keys and values that the embedded engine had before its paged one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_rl.models.ops.attention import Attend
from vlm_rl.models.ops.logprobs import float_matmul
from vlm_rl.models.packing import Span


def aligned(length: int) -> int:
    """GPU matrix kernels want sides that are multiples of 8."""
    return -(-length // 8) * 8


def _joined(first: Tensor, second: Tensor, filler: float) -> Tensor:
    """Along axis 1, with the other axes padded to the larger size."""
    shape = list(map(max, first.shape, second.shape))
    shape[1] = first.shape[1] + second.shape[1]
    both = first.new_full(shape, filler)
    for part, place in zip((first, second), both.split([first.shape[1], second.shape[1]], dim=1), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return both


class GroupCache:
    """Sequences sit in a grid of groups x forks, so that a whole group meets its prompt in one matrix product.

    For each layer, `prompts` is [2, groups, heads, places, size] and `own` is [2, groups, heads, forks, places, size].
    """

    def __init__(
        self, shape: tuple[int, int, int], like: Tensor, prompt_lengths: list[int], own_lengths: Sequence[list[int]]
    ) -> None:
        layers, heads, size = shape
        groups, forks = len(prompt_lengths), max(map(len, own_lengths))
        prompt_places, own_places = aligned(max(prompt_lengths)), max(map(max, own_lengths))
        self.prompts = [like.new_zeros(2, groups, heads, prompt_places, size) for _ in range(layers)]
        self.own = [like.new_zeros(2, groups, heads, forks, own_places, size) for _ in range(layers)]
        rows = [(group, fork, n) for group, lengths in enumerate(own_lengths) for fork, n in enumerate(lengths)]
        self._group, self._fork, self._length = torch.tensor(rows, device=like.device).T.contiguous()
        unused = torch.arange(prompt_places) >= torch.tensor(prompt_lengths)[:, None]
        self._prompt_unused = unused.to(like.device)

    def recording(self, attend: Attend, spans: Sequence[Sequence[Span]], first_group: int) -> Attend:
        """`attend` for a prefill pack, made to store its keys and values here."""
        prompt_places = [
            (g, n, place) for g, tree in enumerate(spans, first_group) for n, place in enumerate(tree[0].prompt)
        ]
        own_places = [
            (g, fork, n, place)
            for g, tree in enumerate(spans, first_group)
            for fork, span in enumerate(tree)
            for n, place in enumerate(span.branch)
        ]
        prompt = torch.tensor(prompt_places, device=self._group.device).T
        own = torch.tensor(own_places, device=self._group.device).T if own_places else None

        def record(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            both = torch.stack([key, value], dim=1)
            self.prompts[layer][:, prompt[0], :, prompt[1]] = both[prompt[2]]
            if own is not None:
                self.own[layer][:, own[0], :, own[1], own[2]] = both[own[3]]
            return attend(layer, query, key, value, scale)

        return record

    def keep(self, rows: Tensor) -> None:
        self._group, self._fork, self._length = self._group[rows], self._fork[rows], self._length[rows]

    def join(self, other: "GroupCache") -> None:
        """Take in another cache's groups, after these."""
        self._group = torch.cat([self._group, other._group + len(self._prompt_unused)])
        self._fork, self._length = torch.cat([self._fork, other._fork]), torch.cat([self._length, other._length])
        self._prompt_unused = _joined(self._prompt_unused[None], other._prompt_unused[None], True)[0]
        for ours, theirs in ((self.prompts, other.prompts), (self.own, other.own)):
            for layer in range(len(ours)):
                ours[layer] = _joined(ours[layer], theirs.pop(0), 0)

    def make_room(self, tokens: int) -> None:
        """Free the forks and prompts of finished sequences, and let the rest grow by `tokens`."""
        groups, group, counts = self._group.unique_consecutive(return_inverse=True, return_counts=True)
        fork = torch.arange(len(group), device=group.device) - (counts.cumsum(0) - counts)[group]
        forks, used = int(counts.max()), int(self._length.max())
        for layer, old in enumerate(self.own):
            new = old.new_zeros(2, len(groups), old.shape[2], forks, aligned(used + tokens), old.shape[-1])
            new[:, group, :, fork, :used] = old[:, self._group, :, self._fork, :used]
            self.own[layer] = new
            if len(groups) < len(self._prompt_unused):
                self.prompts[layer] = self.prompts[layer][:, groups]
        self._prompt_unused = self._prompt_unused[groups]
        self._group, self._fork = group, fork

    def begin_token(self) -> None:
        _, groups, _, forks, places, _ = self.own[0].shape
        length = self._length.new_zeros(groups, forks).index_put_((self._group, self._fork), self._length)
        own_unused = torch.arange(places, device=length.device) > length[:, :, None]
        unused = torch.cat([self._prompt_unused[:, None].expand(-1, forks, -1), own_unused], dim=-1)
        self._unused = unused[:, None, :, None]

    def end_token(self) -> None:
        self._length += 1

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        prompt, own = self.prompts[layer], self.own[layer]
        _, groups, heads, forks, places, size = own.shape
        own[:, self._group, :, self._fork, self._length] = torch.stack([key, value], dim=1)
        grid = (groups, heads, forks, query.shape[1] // heads)
        is_full = len(query) == groups * forks  # then the rows are the grid, in order
        if is_full:
            queries = query.reshape(groups, forks, heads, -1, size).transpose(1, 2).contiguous()
        else:
            queries = query.new_zeros(*grid, size)
            queries[self._group, :, self._fork] = query.unflatten(1, (heads, -1))

        prompt_keys, prompt_values = prompt.flatten(1, 2)
        own_keys, own_values = own.flatten(1, 3)
        scores = [
            float_matmul(queries.view(len(keys), -1, size), keys.mT).view(*grid, -1) for keys in (prompt_keys, own_keys)
        ]
        weights = F.softmax(torch.cat(scores, dim=-1).mul_(scale).masked_fill_(self._unused, -torch.inf), dim=-1)
        on_prompt, on_own = weights.to(query.dtype).split_with_sizes([prompt.shape[3], places], dim=-1)
        from_prompt = torch.bmm(on_prompt.flatten(2, 3).flatten(0, 1), prompt_values)
        output = torch.baddbmm(from_prompt.view(len(own_values), -1, size), on_own.flatten(0, 2), own_values)
        if is_full:
            return output.view(*grid, size).transpose(1, 2).reshape(query.shape)
        return output.view(*grid, size)[self._group, :, self._fork].flatten(1, 2)
