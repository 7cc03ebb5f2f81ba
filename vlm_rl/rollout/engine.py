"""The engine seam: tokens in, tokens out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from vlm_rl.errors import LastingFault, UserError
from vlm_rl.models.weights import WeightSource
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Metrics, Prompt


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """One continuation of a request's prompt."""

    seed: int
    max_new_tokens: int
    history: Prompt = field(default_factory=Prompt)  # its own earlier turns
    stop: tuple[str, ...] = ()  # strings that end it, beside `sampling.stop`
    unstable_tokens: int | None = None  # how many of the last tokens a later turn is expected to replace


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Prompt
    samples: Sequence[SampleRequest]


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: tuple[int, ...]  # ends with a stop token or string, unless it was cut off
    logprobs: tuple[float, ...]  # after temperature, before top-k and top-p


class EngineDown(UserError):
    """`generate` could not finish. Every rank then calls `recover`, and the episodes are run again."""


Futures = list[Future[Completion]]  # one for each sample of a request
Generate = Callable[[Sequence[Request]], list[list[Completion]]]


class Stream:
    """Takes samples at any time. This one completes all that have come in one call of `generate`."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._asked: dict[int, tuple[Prompt, list[SampleRequest], Futures]] = {}

    def add(self, prompt: Prompt, sample: SampleRequest) -> Future[Completion]:
        """Samples of the same `prompt` object that come together share its computation."""
        _, samples, futures = self._asked.setdefault(id(prompt), (prompt, [], []))
        samples.append(sample)
        futures.append(Future())
        return futures[-1]

    def work(self, is_wanted: Callable[[], bool] = bool) -> bool:
        """Do a piece of the sampling, and best return once the caller `is_wanted`. False if there is none here."""
        if asked := self._take():
            for (_, futures), completions in zip(asked, self._generate([one for one, _ in asked]), strict=True):
                for future, completion in zip(futures, completions, strict=True):
                    future.set_result(completion)
        return bool(asked)

    def forget(self, prompt: Prompt) -> None:
        """No further turn follows this prompt."""

    def abort(self) -> None:
        """After a failure, leave the engine ready for the next stream."""

    def _take(self) -> list[tuple[Request, Futures]]:
        asked, self._asked = self._asked, {}
        return [(Request(prompt, samples), futures) for prompt, samples, futures in asked.values()]


class Engine(ABC):
    """Each rank calls `generate` for itself, perhaps on another thread. All ranks call the rest together."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        """A completion for each sample of each request. Temperature 0 is greedy."""

    def stream(self, sampling: SamplingSettings) -> Stream:
        """For episodes that advance on their own. An engine that can take samples while it samples gives its own."""
        return Stream(lambda requests: self.generate(requests, sampling))

    @abstractmethod
    def sync_weights(self, source: WeightSource | None = None) -> None:
        """Sample from `source`'s current weights from now on. Called before the first batch and after each step.

        If `rollout.max_staleness` is above 1, other threads may be in `generate`, and their replies must go on.
        """

    def sleep(self) -> None:  # noqa: B027
        """Nothing is sampled until the next `sync_weights`, so the trainer may have the engine's memory."""

    def metrics(self) -> Metrics:
        """Since the last call."""
        return {}

    def recover(self, error: EngineDown) -> None:
        """Be ready to sample from the current weights again, or raise `LastingFault`."""
        raise LastingFault(str(error))

    def close(self) -> None:  # noqa: B027
        """Stop whatever the engine has started. On a failure, a rank may call it alone."""
