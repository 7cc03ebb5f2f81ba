"""What differs for the turns of an agent, each of which brings its whole context."""

import logging
from collections import Counter
from weakref import WeakKeyDictionary

from vlm_rl.models.families.base import ModelFamily
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Message, Observation, Prompt, WholeContext, new_messages, text_of
from vlm_rl.utils.seeds import derive_seed

log = logging.getLogger(__name__)

_overruled = WeakKeyDictionary[ModelFamily, set[str]]()  # a run has one family, and names each parameter once


class AgentTurns:
    """Of one episode."""

    def __init__(self, opening: Observation, seed: int) -> None:
        self._seed, self._times_asked = seed, Counter[int]()
        self._logged = set(map(_wording, opening))

    def next_seed(self, context: Prompt) -> int:
        """By the context and not by the turn, since requests that are made at the same time arrive in any order."""
        content = derive_seed(hash(context.token_ids), *(image.digest for image in context.images))
        self._times_asked[content] += 1
        return derive_seed(self._seed, content, self._times_asked[content])

    def text_to_log(self, messages: WholeContext) -> str:
        """What follows the last reply, and any earlier message that is new, such as a summary."""
        news = new_messages(messages)
        earlier = messages[: len(messages) - len(news)]
        changed = [one for one in earlier if not one.token_ids and _wording(one) not in self._logged]
        self._logged.update(map(_wording, messages))
        return text_of((*changed, *news))


def warn_if_overruled(context: WholeContext, sampling: SamplingSettings, family: ModelFamily) -> None:
    asked = {key: value for key, value in context.sampling.items() if value != getattr(sampling, key, None)}
    if (context.max_tokens or 0) > sampling.max_new_tokens:
        asked["max_tokens"] = context.max_tokens
    if new := [f"{key}={value!r:.40}" for key, value in asked.items() if key not in _overruled.get(family, ())]:
        _overruled.setdefault(family, set()).update(asked)
        log.warning(
            f"The program asks for {', '.join(new)}, which is not applied: replies follow the run's own sampling "
            f"settings, such as sampling.temperature and sampling.max_new_tokens={sampling.max_new_tokens}"
        )


def _wording(message: Message) -> str:
    return "".join(part for part in message.content if isinstance(part, str))
