"""What a model sees at each turn of an episode."""

from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import count, pairwise, takewhile
from operator import eq

import numpy as np

from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.families.chat import OWN_REPLY, QUESTION
from vlm_rl.models.prefix_tree import common_prefix
from vlm_rl.types import (
    Message,
    Observation,
    Prompt,
    PromptSize,
    Reply,
    WholeContext,
    text_of,
    visuals_in,
    with_messages,
)


@dataclass(eq=False, slots=True)
class _Exchange:
    """A reply, and the observation after it with the images that it still has."""

    reply: str
    messages: Observation


class Context:
    """It is `prompt + history`. Turns are appended, and tokenised again only where the chat template rewrites them.

    It holds the opening's images and the latest `keep_images` others. A video counts as one image.
    """

    def __init__(
        self, family: ModelFamily, opening: Prompt, prompts: dict[int, Prompt], keep_images: int | None = None
    ) -> None:
        """`prompts` is the group's prompt by its length. Shortened ones are added, so that episodes share them."""
        self._family, self._prompts, self.keep_images = family, prompts, keep_images
        self.prompt = prompts[max(prompts)]
        # With `dropped`, this is how the context differs from the last one and its reply.
        self.observation = self.history = opening.after(self.prompt)
        self.dropped = PromptSize()
        self.image_sizes = tuple(map(family.seen_size, opening.images))  # also of those that have left the window
        self._opening, self._lasting_images = opening, len(opening.images)
        self._recent: list[_Exchange] = []  # since the template last rewrote the history
        self._recent_start = opening.size
        self._window: deque[tuple[_Exchange, Prompt]] = deque()  # those that have images, each with its own tokens
        self._whole = _WholeContexts(family)

    @classmethod
    def of_group(
        cls, family: ModelFamily, openings: Sequence[Prompt], keep_images: int | None = None
    ) -> list["Context"]:
        """The group's prompt is what the openings share. The rest of each is its first observation."""
        prompt = common_prefix(openings, family.placeholder_ids)
        prompts = {len(prompt): prompt}
        return [cls(family, opening, prompts, keep_images) for opening in openings]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.history)

    @property
    def unstable_tokens(self) -> int | None:
        """How many of its last tokens may change when the next image leaves. None if no image can leave."""
        if self._window:
            return len(self.history) - self._oldest_image()[1] + self._placeholders(self._window[0][1])[0]
        stable = self._whole.tokens_before_images() if self.keep_images else None
        return None if stable is None else max(len(self) - stable, 0)

    def advance(self, reply: Reply, messages: Observation) -> None:
        """To the next turn, whose observation is `messages`."""
        self.history += Prompt(reply.token_ids)
        self._recent.append(exchange := _Exchange(reply.text, messages))
        if isinstance(messages, WholeContext):
            self._become(messages)
            return
        if self._family.chat.rewrites(reply.text, messages):
            self._rewrite_recent_turns()
        else:
            self.dropped, self.observation = PromptSize(), self._family.render_next(reply.token_ids[-1], messages)
            self.history += self.observation
        new_images = self.observation.images[self.dropped.images :]
        self.image_sizes += tuple(map(self._family.seen_size, new_images))
        if self.keep_images is not None and new_images:
            self._window.append((exchange, self._family.lay_out_next(messages)))
            excess = sum(len(visuals_in(one.messages)) for one, _ in self._window) - self.keep_images
            while excess > 0:
                excess -= self._remove_oldest_images(excess)

    def _rewrite_recent_turns(self) -> None:
        """A short question stands for all that came before them, so the cost does not grow with the episode."""
        family, whole = self._family, self.prompt + self.history
        tokens, images = self._recent_start
        old = family.render((QUESTION,)) + Prompt(whole.token_ids[tokens:], whole.images[images:])
        recent = (message for one in self._recent for message in (Message(OWN_REPLY, (one.reply,)), *one.messages))
        self._replace_end(old, family.render((QUESTION, *recent)))

    def _replace_end(self, old: Prompt, new: Prompt) -> None:
        """The context ends as `old` does, and is to end as `new` does."""
        kept = common_prefix([old, new], self._family.placeholder_ids)
        self.dropped, self.observation = old.after(kept).size, new.after(kept)
        whole = (self.prompt + self.history).without_last(self.dropped)
        if len(whole) < len(self.prompt):
            self.prompt = self._prompts.setdefault(len(whole), whole)
        whole += self.observation
        self.history, self._recent, self._recent_start = whole.after(self.prompt), [], whole.size

    def _become(self, messages: Observation) -> None:
        """The opening's images are those that `messages` begin with, as far as they are the first request's."""
        if self.keep_images is not None:
            visuals = visuals_in(messages)
            leading = self._family.render((Message("user", visuals[: len(self._opening.images)]),)).images
            own = _shared(leading, self._opening.images)
            messages = _without_images(messages, range(own, len(visuals) - self.keep_images))
        self._replace_end(self.prompt + self.history, whole := self._whole.render(messages))
        self.image_sizes = tuple(map(self._family.seen_size, whole.images))
        self._lasting_images, self._window = len(whole.images), deque()

    def _remove_oldest_images(self, most: int) -> int:
        """From one observation. Returns how many. Only its own tokens change, so replies keep the sampled ones."""
        exchange, old = self._window.popleft()
        held = len(visuals_in(exchange.messages))
        exchange.messages = _without_images(exchange.messages, range(most))
        new = self._family.lay_out_next(exchange.messages)
        if held > most:
            self._window.appendleft((exchange, new))

        # Templates also write something around an image, so the two renderings show what has to change.
        lead, (first, place) = self._placeholders(old)[0], self._oldest_image()
        head = _shared(old.token_ids[:lead], new.token_ids)
        tail = _shared(old.token_ids[head:][::-1], new.token_ids[head:][::-1])
        start, stop, gone = place - lead + head, place - lead + len(old) - tail, len(old.images) - len(new.images)
        ids, images = self.history.token_ids, self.history.images

        kept = self.history.without_last(self.observation.size)
        if start < len(kept):
            further = PromptSize(len(kept) - start, len(kept.images) - first)
            self.dropped = PromptSize(self.dropped.tokens + further.tokens, self.dropped.images + further.images)
            kept = kept.without_last(further)
        ids = ids[:start] + new.token_ids[head : len(new) - tail] + ids[stop:]
        self.history = Prompt(ids, images[:first] + images[first + gone :])
        self.observation = self.history.after(kept)
        if exchange not in self._recent:
            tokens, earlier_images = self._recent_start
            self._recent_start = PromptSize(tokens + len(new) - len(old), earlier_images - gone)
        return min(held, most)

    def _oldest_image(self) -> tuple[int, int]:
        """Of the first image in `history` that is not the opening's: its index, and that of its first placeholder."""
        first = self._lasting_images - len(self.prompt.images)
        return first, self._placeholders(self.history)[sum(one.num_tokens for one in self.history.images[:first])]

    def _placeholders(self, tokens: Prompt) -> list[int]:
        return np.flatnonzero(np.isin(tokens.token_ids, self._family.placeholder_ids)).tolist()

    def fork(self) -> "Context":
        forked = copy(self)
        forked._recent = list(self._recent)
        return forked


class _WholeContexts:
    """Tokenises each as the episode that would have led to it, so that earlier replies keep their sampled tokens."""

    def __init__(self, family: ModelFamily) -> None:
        self._family = family
        self._last: list[tuple[Observation, Context]] = []  # the last one's turns, which the next may begin with

    def render(self, messages: Observation) -> Prompt:
        starts = [0, *(place for place, one in enumerate(messages) if place and one.token_ids), len(messages)]
        for number, turn in enumerate(messages[start:stop] for start, stop in pairwise(starts)):
            if number < len(self._last) and self._last[number][0] == turn:
                continue
            if number:
                context = self._last[number - 1][1].fork()
                context.advance(self._as_sampled(turn[0]), turn[1:])
            else:
                [context] = Context.of_group(self._family, [self._family.render(turn)])
            self._last[number:] = [(turn, context)]
        context = self._last[len(starts) - 2][1]
        return context.prompt + context.history

    def tokens_before_images(self) -> int | None:
        """In the last one: up to the first turn after its opening that shows an image."""
        pairs = pairwise(context for _, context in self._last)
        before = next((one for one, later in pairs if len(later.image_sizes) > len(one.image_sizes)), None)
        return None if before is None else len(before) - self._family.chat.unstable_tokens

    def _as_sampled(self, message: Message) -> Reply:
        family, text, token_ids = self._family, text_of((message,)), message.token_ids
        said = token_ids[:-1] if token_ids[-1] in family.stop_ids else token_ids
        if family.chat.reply_text(said) != text:
            token_ids = (*family.chat.reply_keeping(text, said), family.end_of_turn_id)
        return Reply(text, token_ids)


def _shared(ours: Sequence[object], theirs: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, ours, theirs)))


def _without_images(messages: Observation, numbers: range) -> Observation:
    """Images and videos are numbered together, from 0."""
    seen = count()

    def stays(part: object) -> bool:
        return isinstance(part, str) or next(seen) not in numbers

    return with_messages(messages, (replace(one, content=tuple(filter(stays, one.content))) for one in messages))
