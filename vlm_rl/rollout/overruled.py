"""Says once that an agent's request asks for other sampling settings than the run's."""

import logging

from vlm_rl.settings import SamplingSettings
from vlm_rl.types import WholeContext

log = logging.getLogger(__name__)

_said: set[str] = set()


def warn_if_overruled(context: WholeContext, sampling: SamplingSettings) -> None:
    asked = {key: value for key, value in context.sampling.items() if value != getattr(sampling, key, None)}
    if (context.max_tokens or 0) > sampling.max_new_tokens:
        asked["max_tokens"] = context.max_tokens
    if new := [f"{key}={value!r:.40}" for key, value in asked.items() if key not in _said]:
        _said.update(asked)
        log.warning(
            f"The program asks for {', '.join(new)}, which is not applied: replies follow the run's own sampling "
            f"settings, such as sampling.temperature and sampling.max_new_tokens={sampling.max_new_tokens}"
        )
