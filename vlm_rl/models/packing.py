"""Lays a prefix tree out as one row of tokens, with no padding."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.families.base import FastFamily
from vlm_rl.models.prefix_tree import Node, PrefixTree
from vlm_rl.types import Prompt, PromptImage


@dataclass(frozen=True, slots=True)
class Pack:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    images: list[PromptImage]  # each distinct image once
    image_places: Tensor  # the places of the placeholders
    feature_index: Tensor  # for each of those, its row in the images' joined features
    paths: Mapping[Node, tuple[range, ...]]  # in pack order: the places of each node's ancestors, and last its own
    is_two_way: np.ndarray | None = None  # [tokens]: those of images, if they also see ahead


class Packer:
    def __init__(self, family: FastFamily) -> None:
        self._family = family
        self._token_ids: list[int] = []
        self._positions: list[np.ndarray] = []
        self._images: list[PromptImage] = []

    def append(self, piece: Prompt, position: int) -> tuple[range, int]:
        """Returns its places, and the position of whatever follows it."""
        places = range(len(self._token_ids), len(self._token_ids) + len(piece))
        self._token_ids += piece.token_ids
        self._positions.append(self._family.positions(piece, position))
        self._images += piece.images
        return places, int(self._positions[-1].max()) + 1

    def finish(self, device: torch.device, paths: Mapping[Node, tuple[range, ...]]) -> Pack:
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
            paths=paths,
            is_two_way=is_image if self._family.images_see_both_ways else None,
        )


def pack(tree: PrefixTree, family: FastFamily, device: torch.device) -> Pack:
    packer, paths = Packer(family), dict[Node, tuple[range, ...]]()
    starts = dict.fromkeys(tree.root.children, (tuple[range, ...](), 0))  # its parent's path, and its first position
    for node in tree:
        above, position = starts[node]
        places, position = packer.append(node.tokens.prompt, position)
        paths[node] = (*above, places)
        starts |= dict.fromkeys(node.children, (paths[node], position))
    return packer.finish(device, paths)
