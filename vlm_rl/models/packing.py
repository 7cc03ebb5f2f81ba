"""Lays prompts out once, each followed by its branches, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.families.base import FastFamily
from vlm_rl.types import Prompt, PromptImage


@dataclass(frozen=True, slots=True)
class Tree:
    prompt: Prompt
    branches: Sequence[Prompt]


@dataclass(frozen=True, slots=True)
class Span:
    """Where one branch and its prompt lie in a pack."""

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
    segments: list[tuple[range, range]]  # in pack order: (places seen in full, places that attend causally)


def pack(trees: Sequence[Tree], family: FastFamily, device: torch.device) -> Pack:
    token_ids: list[int] = []
    positions: list[np.ndarray] = []
    occurrences: list[PromptImage] = []
    segments: list[tuple[range, range]] = []

    def append(piece: Prompt, start: int, prefix: range) -> tuple[range, int]:
        places = range(len(token_ids), len(token_ids) + len(piece))
        if not places:
            return places, start
        token_ids.extend(piece.token_ids)
        positions.append(family.positions(piece, start))
        occurrences.extend(piece.images)
        segments.append((prefix, places))
        return places, int(positions[-1].max()) + 1

    spans = []
    for tree in trees:
        prompt, start = append(tree.prompt, 0, range(0))
        # Equal branches, common once a policy is sure of itself, are computed once too.
        distinct = {branch: Span(prompt, *append(branch, start, prompt)) for branch in dict.fromkeys(tree.branches)}
        spans.append([distinct[branch] for branch in tree.branches])

    images = list(dict.fromkeys(occurrences))
    ends = dict(zip(images, np.cumsum([image.num_tokens for image in images]), strict=True))
    feature_index = [row for image in occurrences for row in range(ends[image] - image.num_tokens, ends[image])]
    ids = torch.tensor(token_ids)
    return Pack(
        token_ids=ids.to(device),
        positions=torch.from_numpy(np.concatenate(positions, axis=1)).to(device),
        images=images,
        image_places=(ids == family.image_token_id).nonzero()[:, 0].to(device),
        feature_index=torch.tensor(feature_index, dtype=torch.long, device=device),
        spans=spans,
        segments=segments,
    )
