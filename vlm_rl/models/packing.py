"""Lays prompts out once, each followed by its branches, with no padding."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.families.base import FastFamily
from vlm_rl.models.openings import common_length
from vlm_rl.types import Prompt, PromptImage

_SHORTEST_PREFIX = 32  # tokens. Prompts that begin with the same ones share as much as they all have in common


@dataclass(frozen=True, slots=True)
class Tree:
    prompt: Prompt
    branches: Sequence[Prompt]


@dataclass(frozen=True, slots=True)
class Span:
    """Where one branch and its prompt, after any shared prefix, lie in a pack."""

    prompt: range
    branch: range
    next_position: int

    def before(self, offset: int) -> int:
        """The place whose output predicts token `offset` of the branch. The prompt's end predicts every first one."""
        return self.branch.start + offset - 1 if offset else self.prompt.stop - 1


@dataclass(frozen=True, slots=True)
class Pack:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    images: list[PromptImage]  # each distinct image once
    image_places: Tensor  # the places of the placeholders
    feature_index: Tensor  # for each of those, its row in the images' joined features
    spans: list[list[Span]]  # by tree and branch
    segments: list[tuple[range, ...]]  # in pack order: places seen in full, and last those that attend causally
    is_two_way: np.ndarray | None = None  # [tokens]: those of images, if they also see ahead


class Packer:
    def __init__(self, family: FastFamily) -> None:
        self._family = family
        self._token_ids: list[int] = []
        self._positions: list[np.ndarray] = []
        self._images: list[PromptImage] = []
        self._segments: list[tuple[range, ...]] = []

    def append(self, piece: Prompt, position: int, *seen: range) -> tuple[range, int]:
        """Returns its places, and the position of whatever follows it."""
        places = range(len(self._token_ids), len(self._token_ids) + len(piece))
        if not places:
            return places, position
        self._token_ids += piece.token_ids
        self._positions.append(self._family.positions(piece, position))
        self._images += piece.images
        self._segments.append((*(tuple(filter(None, seen)) or (range(0),)), places))
        return places, int(self._positions[-1].max()) + 1

    def finish(self, spans: list[list[Span]], device: torch.device) -> Pack:
        images = list(dict.fromkeys(self._images))
        ends = dict(zip(images, np.cumsum([image.num_tokens for image in images]), strict=True))
        rows = [row for image in self._images for row in range(ends[image] - image.num_tokens, ends[image])]
        ids = torch.tensor(self._token_ids)
        is_image = np.isin(ids.numpy(), self._family.placeholder_ids)
        return Pack(
            token_ids=ids.to(device),
            positions=torch.from_numpy(np.concatenate(self._positions, axis=1)).to(device),
            images=images,
            image_places=torch.from_numpy(np.flatnonzero(is_image)).to(device),
            feature_index=torch.tensor(rows, dtype=torch.long, device=device),
            spans=spans,
            segments=self._segments,
            is_two_way=is_image if self._family.images_see_both_ways else None,
        )


def pack(trees: Sequence[Tree], family: FastFamily, device: torch.device, share_prefixes: bool = False) -> Pack:
    packer, spans = Packer(family), []
    prefixes = shared_prefixes([tree.prompt for tree in trees] if share_prefixes else [], family.placeholder_ids)
    placed = {text: packer.append(text, 0) for text in dict.fromkeys([Prompt(), *prefixes.values()])}
    for tree in trees:
        text = prefixes.get(tree.prompt, Prompt())
        prefix, position = placed[text]
        prompt, position = packer.append(tree.prompt.after(text), position, prefix)
        # Equal branches, common once a policy is sure of itself, are computed once too.
        distinct = {
            branch: Span(prompt, *packer.append(branch, position, prefix, prompt))
            for branch in dict.fromkeys(tree.branches)
        }
        spans.append([distinct[branch] for branch in tree.branches])
    return packer.finish(spans, device)


def shared_prefixes(prompts: Sequence[Prompt], placeholder_ids: Collection[int]) -> dict[Prompt, Prompt]:
    """For the prompts that have one: the text, ahead of any image and of the last token, that others begin with too."""
    alike: dict[tuple[int, ...], list[tuple[Prompt, tuple[int, ...]]]] = defaultdict(list)
    placeholders = set(placeholder_ids)
    for prompt in prompts:
        ids = prompt.token_ids
        text = ids[: min(map(ids.index, placeholders.intersection(ids)), default=-1)]
        if len(text) >= _SHORTEST_PREFIX:
            alike[text[:_SHORTEST_PREFIX]].append((prompt, text))
    prefixes: dict[Prompt, Prompt] = {}
    for members in (members for members in alike.values() if len(members) > 1):
        texts = [text for _, text in members]
        common = Prompt(texts[0][: common_length(*texts)])
        prefixes |= {prompt: common for prompt, _ in members}
    return prefixes
