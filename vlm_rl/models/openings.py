"""What the openings of a group's episodes have in common."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from vlm_rl.types import Prompt


def shared_opening(prompts: Sequence[Prompt], placeholder_ids: Collection[int]) -> Prompt:
    """Their longest common beginning that cuts no image."""
    first = prompts[0]
    length = common_length(*(prompt.token_ids for prompt in prompts))
    alike = common_length(*(prompt.images for prompt in prompts))
    places = [place for place, token in enumerate(first.token_ids) if token in placeholder_ids]
    for number, image in enumerate(first.images):
        own, places = places[: image.num_tokens], places[image.num_tokens :]
        if number == alike or own[-1] >= length:
            return Prompt(first.token_ids[: min(length, own[0])], first.images[:number])
    return Prompt(first.token_ids[:length], first.images)


def common_length(*sequences: Sequence[object]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: column.count(column[0]) == len(column), columns))
