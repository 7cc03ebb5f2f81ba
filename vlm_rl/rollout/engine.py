"""The engine seam: tokens in, tokens out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from vlm_rl.errors import LastingFault, UserError
from vlm_rl.models.weights import WeightSource
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt


@dataclass(frozen=True, slots=True)
class Fork:
    """One continuation of a request's prompt."""

    seed: int
    max_new_tokens: int
    history: Prompt = field(default_factory=Prompt)  # its own earlier turns


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Prompt
    forks: Sequence[Fork]


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: tuple[int, ...]  # ends with a stop token, unless it was cut off
    logprobs: tuple[float, ...]  # after temperature, before top-k and top-p


class EngineDown(UserError):
    """`generate` could not finish. Every rank then calls `recover`, and the episodes are played again."""


class Engine(ABC):
    """Each rank calls `generate` for itself, perhaps on another thread. All ranks call the rest together."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        """A completion for each fork of each request. Temperature 0 is greedy."""

    @abstractmethod
    def sync_weights(self, source: WeightSource | None = None) -> None:
        """Sample from `source`'s current weights from now on. Called before the first batch and after each step."""

    def sleep(self) -> None:  # noqa: B027
        """Nothing is sampled until the next `sync_weights`, so the trainer may have the engine's memory."""

    def recover(self, error: EngineDown) -> None:
        """Be ready to sample from the current weights again, or raise `LastingFault`."""
        raise LastingFault(str(error))

    def close(self) -> None:  # noqa: B027
        """Stop whatever the engine has started. On a failure, a rank may call it alone."""
