"""What a model sees at each turn of an episode."""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise

from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.families.chat import OWN_REPLY, QUESTION
from vlm_rl.models.prefix_tree import common_prefix
from vlm_rl.types import Message, Observation, Prompt, PromptSize, Reply, WholeContext, text_of


class Context:
    """It is `prompt + history`. Turns are appended, and tokenised again only where the chat template rewrites them."""

    def __init__(self, family: ModelFamily, opening: Prompt, prompts: dict[int, Prompt]) -> None:
        """`prompts` is the group's prompt by its length. Shortened ones are added, so that episodes share them."""
        self._family, self._prompts = family, prompts
        self.prompt = prompts[max(prompts)]
        # With `dropped`, this is how the context differs from the last one and its reply.
        self.observation = self.history = opening.after(self.prompt)
        self.dropped = PromptSize()
        self._recent: list[Message] = []  # since the template last rewrote the history
        self._recent_start = (self.prompt + self.history).size
        self._whole = _WholeContexts(family)

    @classmethod
    def of_group(cls, family: ModelFamily, openings: Sequence[Prompt]) -> list["Context"]:
        """The group's prompt is what the openings share. The rest of each is its first observation."""
        prompt = common_prefix(openings, family.placeholder_ids)
        prompts = {len(prompt): prompt}
        return [cls(family, opening, prompts) for opening in openings]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.history)

    def advance(self, reply: Reply, messages: Observation) -> None:
        """To the next turn, whose observation is `messages`."""
        self.history += Prompt(reply.token_ids)
        self._recent += [Message(OWN_REPLY, (reply.text,)), *messages]
        if isinstance(messages, WholeContext):
            self._replace_end(self.prompt + self.history, self._whole.render(messages))
        elif self._family.chat.rewrites(reply.text, messages):
            self._rewrite_recent_turns()
        else:
            self.dropped, self.observation = PromptSize(), self._family.render_next(reply.token_ids[-1], messages)
            self.history += self.observation

    def _rewrite_recent_turns(self) -> None:
        """A short question stands for all that came before them, so the cost does not grow with the episode."""
        family, whole = self._family, self.prompt + self.history
        tokens, images = self._recent_start
        old = family.render((QUESTION,)) + Prompt(whole.token_ids[tokens:], whole.images[images:])
        self._replace_end(old, family.render((QUESTION, *self._recent)))

    def _replace_end(self, old: Prompt, new: Prompt) -> None:
        """The context ends as `old` does, and is to end as `new` does."""
        kept = common_prefix([old, new], self._family.placeholder_ids)
        self.dropped, self.observation = old.after(kept).size, new.after(kept)
        whole = (self.prompt + self.history).without_last(self.dropped)
        if len(whole) < len(self.prompt):
            self.prompt = self._prompts.setdefault(len(whole), whole)
        whole += self.observation
        self.history, self._recent, self._recent_start = whole.after(self.prompt), [], whole.size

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

    def _as_sampled(self, message: Message) -> Reply:
        family, text, token_ids = self._family, text_of((message,)), message.token_ids
        said = token_ids[:-1] if token_ids[-1] in family.stop_ids else token_ids
        if family.chat.reply_text(said) != text:
            token_ids = (*family.chat.reply_keeping(text, said), family.end_of_turn_id)
        return Reply(text, token_ids)
