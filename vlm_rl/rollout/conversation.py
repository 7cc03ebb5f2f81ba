"""The tokens of an episode that is under way: what to ask the engine for, and what to record."""

from collections.abc import Sequence
from dataclasses import replace

from vlm_rl.errors import BadRow
from vlm_rl.models.context import Context
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.rollout.agent_turns import AgentTurns, warn_if_overruled
from vlm_rl.rollout.engine import Completion, SampleRequest
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import (
    Episode,
    Observation,
    Prompt,
    Reply,
    StopReason,
    Transition,
    Turn,
    WholeContext,
    text_of,
    with_messages,
)
from vlm_rl.utils.seeds import derive_seed


class Conversation:
    def __init__(
        self,
        family: ModelFamily,
        sampling: SamplingSettings,
        context: Context,
        messages: Observation,
        seed: int,
        is_own: bool = True,
    ) -> None:
        """The first turn records the opening `messages` only if they are its own, and not the group's."""
        self.episode = Episode()
        self._family, self._sampling = family, sampling
        self._agent = AgentTurns(messages, seed)
        self._context, self._messages, self._seed = context, messages if is_own else with_messages(messages, ()), seed
        self._text = text_of(self._messages)

    @classmethod
    def of_group(
        cls,
        family: ModelFamily,
        sampling: SamplingSettings,
        openings: Sequence[tuple[Observation, Prompt]],
        seed: int,
    ) -> list["Conversation"]:
        """`openings` has each episode's messages and their tokens. If they are all alike, no turn records them."""
        window = family.image_window(sampling.keep_images)
        contexts = Context.of_group(family, [prompt for _, prompt in openings], window)
        are_alike = not any(context.observation for context in contexts)
        return [
            cls(family, sampling, context, messages, derive_seed(seed, sample), not are_alike)
            for sample, (context, (messages, _)) in enumerate(zip(contexts, openings, strict=True))
        ]

    @property
    def prompt(self) -> Prompt:
        """The part of the context that the group shares. At the start it is the group's prompt."""
        return self._context.prompt

    @property
    def room(self) -> int:
        """In tokens, for the next reply."""
        return self._sampling.episode_limit(self._family.context_length) - len(self._context)

    def request(self) -> tuple[Prompt, SampleRequest]:
        """The arguments of `Stream.add` for the next reply."""
        seed, asked = derive_seed(self._seed, len(self.episode.turns)), self._asked
        if isinstance(self._messages, WholeContext):
            seed = self._agent.next_seed(self.prompt + self._context.history)
            warn_if_overruled(asked, self._sampling, self._family)
        length = min(self._sampling.max_new_tokens, self.room, asked.max_tokens or self.room)
        history, unstable = self._context.history, self._context.unstable_tokens
        return self.prompt, SampleRequest(seed, length, history, stop=asked.stop, unstable_tokens=unstable)

    @property
    def _asked(self) -> WholeContext:
        """The limits of the next reply, which only an agent's request has."""
        return self._messages if isinstance(self._messages, WholeContext) else WholeContext(())

    def demonstration(self, text: str) -> Completion:
        """It is not cut to `max_new_tokens`, since half a demonstration would teach the model never to stop."""
        return Completion(self._family.render_reply(text)[: self.room], ())

    def reply(self, completion: Completion) -> Reply:
        token_ids = completion.token_ids
        said = token_ids[:-1] if token_ids[-1] in self._family.stop_ids else token_ids
        stops = StopStrings([*self._sampling.stop, *self._asked.stop], self._family)
        is_cut = len(said) == len(token_ids) and not stops.ends(token_ids)
        at_own_limit = is_cut and len(token_ids) == self._asked.max_tokens
        text, truncated = self._family.chat.reply_text(said), is_cut and not at_own_limit
        sizes, read = self._context.image_sizes, len(self._context)
        return Reply(text, token_ids, truncated, sizes, context_tokens=read, at_own_limit=at_own_limit)

    def record(self, reply: Reply, logprobs: tuple[float, ...], transition: Transition) -> None:
        context, messages = self._context, self._messages
        outcome = (transition.reward, transition.info)
        self.episode.turns.append(
            Turn(context.observation, reply, logprobs, *outcome, self._text, messages, context.dropped)
        )

    def observe(self, messages: Observation) -> StopReason | None:
        """Go on to the next turn, or say why the episode cannot."""
        episode, context = self.episode, self._context
        try:
            context.advance(episode.turns[-1].reply, messages)
        except BadRow as error:
            episode.turns[-1] = replace(episode.turns[-1], reward=None, info={"error": str(error)})
            return "error"
        self._messages = messages
        self._text = self._agent.text_to_log(messages) if isinstance(messages, WholeContext) else text_of(messages)
        # An observation enters whole or not at all, so no image is ever parted from its tokens.
        return "context" if self.room < 1 else None
