"""The settings that decide what a model sees. A checkpoint stores them, so it is used as it was trained."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from vlm_rl.settings import ModelSettings, VideoSettings


@dataclass(frozen=True, slots=True)
class ModelInput:
    """Each field is the `model` key of that name, except for `sampling.keep_images`."""

    family: str | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    video: VideoSettings = field(default_factory=VideoSettings)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    keep_images: int | None = None

    @classmethod
    def of(cls, settings: ModelSettings) -> "ModelInput":
        return cls.from_json(asdict(settings))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ModelInput":
        """Keys that are not fields are ignored."""
        own = {one.name: stored[one.name] for one in fields(cls) if one.name in stored}
        own["video"] = VideoSettings(**own.get("video", {}))
        return cls(**own)

    def put_in(self, settings: ModelSettings) -> ModelSettings:
        own = [one.name for one in fields(self) if hasattr(settings, one.name)]
        return replace(settings, **{name: getattr(self, name) for name in own})

    def by_key(self) -> dict[str, Any]:
        """Return the values that are set, by config key, such as `model.video.fps`."""
        items: dict[str, Any] = {}
        for name, value in asdict(self).items():
            inner = {f"{name}.{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
            section = "sampling" if name == "keep_images" else "model"
            items |= {f"{section}.{key}": one for key, one in inner.items() if one is not None}
        return items

    def over(self, stored: "ModelInput") -> "ModelInput":
        """Fill the unset fields from `stored`. A template argument of None removes the stored one."""
        arguments = stored.chat_template_kwargs | self.chat_template_kwargs
        return ModelInput(
            self.family or stored.family,
            self.min_pixels or stored.min_pixels,
            self.max_pixels or stored.max_pixels,
            replace(stored.video, **{key: value for key, value in asdict(self.video).items() if value}),
            {name: value for name, value in arguments.items() if value is not None},
            stored.keep_images if self.keep_images is None else self.keep_images,
        )

    def only(self, keys: Collection[str]) -> "ModelInput":
        """Return a copy in which only these config keys, and the keys below them, are set."""

        def kept(section: Mapping[str, Any], path: str) -> dict[str, Any]:
            named = {key: value for key, value in section.items() if {path, f"{path}.{key}"} & set(keys)}
            return {key: kept(one, f"{path}.{key}") for key, one in section.items() if isinstance(one, dict)} | named

        return self.from_json(kept(asdict(self), "model"))
