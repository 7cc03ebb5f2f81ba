"""Makes a transformers model encode each distinct image once in a pass. Stock, it encodes one copy for each row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def encode_images_once(model: Any) -> None:
    tower = model.get_encoder(modality="image")
    if hasattr(tower, "spatial_merge_size"):  # Qwen's towers take the patches of all images end to end
        tower.forward = partial(_packed_once, tower.forward, tower.spatial_merge_size**2)
        return
    for module in (tower, getattr(model.model, "connector", None)):
        if module is not None:
            module.forward = partial(_batch_once, module.forward)


def _distinct(pieces: Sequence[Tensor], labels: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The indexes of the distinct pieces, and for each piece its place among those. Equal pieces have equal labels."""
    firsts, places = list[int](), list[int]()
    for index, piece in enumerate(pieces):
        same = (
            place
            for place, first in enumerate(firsts)
            if labels[first] == labels[index] and torch.equal(pieces[first], piece)
        )
        places.append(next(same, len(firsts)))
        if places[-1] == len(firsts):
            firsts.append(index)
    return firsts, places


def _batch_once(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    batch = arguments[0] if arguments else keywords["pixel_values"]
    firsts, places = _distinct(batch.unbind(), batch.flatten(1)[:, ::97].amax(1).tolist())

    def select(value: Any, rows: list[int]) -> Any:
        return value[rows] if isinstance(value, Tensor) else value

    kept = {name: select(value, firsts) for name, value in keywords.items()}
    output = forward(*(select(value, firsts) for value in arguments), **kept)
    if isinstance(output, Tensor):
        return output[places]
    return type(output)(**{name: select(value, places) for name, value in output.items()})


def _packed_once(forward: Callable[..., Any], merged: int, patches: Tensor, grid_thw: Tensor, **keywords: Any) -> Any:
    pieces = patches.split(grid_thw.prod(1).tolist())
    firsts, places = _distinct(pieces, grid_thw.tolist())
    output = forward(torch.cat([pieces[first] for first in firsts]), grid_thw=grid_thw[firsts], **keywords)

    def repeated(features: Tensor) -> Tensor:
        each = features.split([len(pieces[first]) // merged for first in firsts])
        return torch.cat([each[place] for place in places])

    output.pooler_output = repeated(output.pooler_output)
    if "deepstack_features" in output:
        output.deepstack_features = list(map(repeated, output.deepstack_features))
    return output
