"""Refuses an observation that repeats the history, which would be in the model's context twice."""

from collections.abc import Sequence

from PIL.Image import Image

from vlm_rl.errors import UserError
from vlm_rl.types import TOOL_RESULT, Observation, WholeContext, images_in, text_of

_FIX = (
    "Each observation is appended to the conversation, so return only what is new. To keep only the latest N images "
    "in the context, set sampling.keep_images=N. To build every turn's messages yourself, use env=agent."
)


class RepeatedHistory:
    """Watches all episodes of one env."""

    def __init__(self) -> None:
        self._may_repeat_images = True  # until one observation has not. After that, equal images are chance

    def refuse(self, reply: str, observations: Sequence[Observation]) -> None:
        """`observations` are an episode's latest three, or fewer. The last one follows `reply`."""
        if isinstance(observations[-1], WholeContext):  # it replaces the history
            return
        for said in (text_of((one,)).strip() for one in observations[-1] if one.role == "assistant"):
            if said == reply or (said and said in reply):
                raise UserError(f"the env's observation repeats the model's own reply, {said!r:.60}. {_FIX}")
        *earlier, images = (images_in(tuple(one for one in own if one.role != TOOL_RESULT)) for own in observations)
        if not (self._may_repeat_images and len(images) > 1 and earlier and earlier[-1]):
            return
        self._may_repeat_images = bool(repeated := _overlap(earlier[-1], images))
        # One overlap may be a screen that did not change. Two in a row, of other images, are a sliding history.
        if repeated and len(earlier) > 1 and _overlap(*earlier) not in ((), repeated):
            raise UserError(f"the env's observation repeats {len(repeated)} image(s) of the one before it. {_FIX}")


def _overlap(before: tuple[Image, ...], images: tuple[Image, ...]) -> tuple[Image, ...]:
    """The most images that end `before` and begin `images`, with a new one after them."""
    starts = (images[:size] for size in range(min(len(images) - 1, len(before)), 0, -1))
    return next((start for start in starts if start == before[-len(start) :]), ())
