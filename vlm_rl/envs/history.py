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
    """Watches the observations of one episode."""

    def __init__(self) -> None:
        self._images: Sequence[Image] = ()  # of the last observation
        self._repeated: Sequence[Image] = ()  # those of them that the observation before it ended with

    def refuse(self, reply: str, messages: Observation) -> None:
        """`messages` is the observation that follows `reply`."""
        if isinstance(messages, WholeContext):  # it replaces the history
            return
        for said in (text_of((message,)).strip() for message in messages if message.role == "assistant"):
            if said == reply or (said and said in reply):
                raise UserError(f"the env's observation repeats the model's own reply, {said!r:.60}. {_FIX}")
        # One overlap may be a screen that did not change. Two in a row, of other images, are a sliding history.
        images = images_in(tuple(message for message in messages if message.role != TOOL_RESULT))
        starts = (images[:size] for size in range(min(len(images) - 1, len(self._images)), 0, -1))
        repeated = next((start for start in starts if start == self._images[-len(start) :]), ())
        if repeated and self._repeated and repeated != self._repeated:
            raise UserError(f"the env's observation repeats {len(repeated)} image(s) of the one before it. {_FIX}")
        self._images, self._repeated = images, repeated
