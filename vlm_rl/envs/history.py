"""Refuses an observation that repeats the history, which would be in the model's context twice."""

import logging
from collections.abc import Sequence
from itertools import pairwise

from PIL.Image import Image

from vlm_rl.errors import UserError
from vlm_rl.types import TOOL_RESULT, Observation, WholeContext, images_in, text_of

log = logging.getLogger(__name__)

_FIX = (
    "Each observation is appended to the conversation, so return only what is new. To keep only the latest N images "
    "in the context, set sampling.keep_images=N. To build every turn's messages yourself, use env=agent."
)


class RepeatedHistory:
    """Watches all episodes of one env."""

    def __init__(self) -> None:
        self._may_repeat_images = True  # until one observation has not. After that, equal images are chance
        self._has_warned = False

    def refuse(self, reply: str, observations: Sequence[Observation]) -> None:
        """`observations` are an episode's latest three, or fewer. The last one follows `reply`."""
        if isinstance(observations[-1], WholeContext):  # it replaces the history
            return
        for said in (text_of((one,)).strip() for one in observations[-1] if one.role == "assistant"):
            if said == reply or (said and said in reply):
                raise UserError(f"the env's observation repeats the model's own reply, {said!r:.60}. {_FIX}")
        # A board that lists all moves so far looks the same, so this is not refused.
        if not self._has_warned and _text_grows(reply, observations):
            self._has_warned = True
            log.warning(f"The env's observations repeat the text of the one before, and the model's reply. {_FIX}")
        *earlier, images = (images_in(tuple(one for one in own if one.role != TOOL_RESULT)) for own in observations)
        if not (self._may_repeat_images and len(images) > 1 and earlier and earlier[-1]):
            return
        self._may_repeat_images = bool(repeated := _overlap(earlier[-1], images))
        # One overlap may be a screen that did not change. Two in a row, of other images, are a sliding history.
        if repeated and len(earlier) > 1 and _overlap(*earlier) not in ((), repeated):
            raise UserError(f"the env's observation repeats {len(repeated)} image(s) of the one before it. {_FIX}")


def _text_grows(reply: str, observations: Sequence[Observation]) -> bool:
    """Whether each of three observations holds all the text of the one before, and the last also adds `reply`."""
    texts = [text_of(one).replace("<image>", "").strip() for one in observations]
    if len(texts) < 3 or not all(old and old != new and old in new for old, new in pairwise(texts)):
        return False
    return bool(reply.strip()) and reply.strip() in texts[2].replace(texts[1], "", 1)


def _overlap(before: tuple[Image, ...], images: tuple[Image, ...]) -> tuple[Image, ...]:
    """The most images that end `before` and begin `images`, with a new one after them."""
    starts = (images[:size] for size in range(min(len(images) - 1, len(before)), 0, -1))
    return next((start for start in starts if start == before[-len(start) :]), ())
