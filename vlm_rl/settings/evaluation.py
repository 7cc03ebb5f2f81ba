"""The `eval`, `sample` and `tracking` sections: looking at what a model does."""

from dataclasses import dataclass


@dataclass(slots=True)
class EvalSettings:
    num_episodes: int = -1
    temperature: float = 0.0
    baseline: str | None = None
    replies: str | None = None
    shuffled_images: bool = True

    def validate(self) -> None: ...


@dataclass(slots=True)
class SampleSettings:
    def validate(self) -> None: ...


@dataclass(slots=True)
class TrackingSettings:
    def validate(self) -> None: ...
