"""Writes an export's config files, so that plain transformers prepares inputs and decodes as the run did."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_rl.models.adapters import has_own_tokenizer, own_template
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.models.families.loading import PLAIN
from vlm_rl.models.inputs import ModelInput
from vlm_rl.models.trained import ModelSource

_TOKENIZER_FILES = ["*token*.json", "vocab.*", "merges.txt", "*.model"]
PROCESSOR_FILES = [*_TOKENIZER_FILES, "*processor*.json", "chat_template*"]


def write_config(base: Path, model: Any, folder: Path) -> None:
    """Edit the base's config. Serving stacks pin transformers 4.57, which cannot read the layout of version 5."""
    config, dtype = _read(base / "config.json"), str(model.dtype).removeprefix("torch.")
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.update({key: dtype for key in ("torch_dtype", "dtype") if key in section})
    config.update({} if "dtype" in config else {"torch_dtype": dtype})
    # An adapter may have changed these two.
    then, now, text = type(model.config).from_pretrained(base), model.config, config.get("text_config", config)
    if then.tie_word_embeddings and not now.tie_word_embeddings:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if (rows := len(model.get_input_embeddings().weight)) != then.get_text_config().vocab_size:
        text["vocab_size"] = rows
        config.update({"vocab_size": rows} if "vocab_size" in config else {})
    _write(folder / "config.json", config)


def write_generation_config(base: Path, family: ModelFamily, rows: int, folder: Path) -> None:
    """Write greedy decoding with the run's stop tokens. The run never used the base's sampling defaults."""
    path = folder / "generation_config.json"
    stored = _read(base / path.name) or _read(path)
    config = {key: stored[key] for key in ("bos_token_id", "pad_token_id") if key in stored} | {
        "eos_token_id": sorted(family.stop_ids, key=lambda id_: (id_ != family.end_of_turn_id, id_)),
        "suppress_tokens": sorted({*family.placeholder_ids, *range(family.chat.vocab_size, rows)}),
        "do_sample": False,
    }
    _write(path, config)


def write_processor(base: Path, adapter: Path | None, family: ModelFamily, source: ModelSource, folder: Path) -> None:
    """Copy the base's processor files, with the run's image limits and the adapter's tokenizer and template."""
    seen, has_own = source.input, adapter and has_own_tokenizer(adapter, family.files.tokenizer)
    for pattern in PROCESSOR_FILES:
        for path in (adapter if adapter and has_own and pattern in _TOKENIZER_FILES else base).glob(pattern):
            shutil.copyfile(path, folder / path.name)
    template = (own_template(adapter, family.files) if adapter else None) or family.files.chat_template
    defaults = "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in seen.chat_template_kwargs.items()
    )
    if defaults + template != family.files.chat_template:
        _write_template(defaults + template, folder)
    limits_images = bool(seen.min_pixels or seen.max_pixels)
    samples_video = source.saw_video or seen.video != ModelInput().video
    # Without a file of its own, the video processor would read the limits of images.
    if family.video_marker and (limits_images or samples_video):
        config = family.video_processor_config(seen.video if samples_video else None)
        _write(folder / "video_preprocessor_config.json", config)
        _replace(folder / "processor_config.json", "video_processor", config)
    if limits_images:
        _write_image_limits(json.loads(family.image_processor.to_json_string()), folder)


def steps_left_to_the_user(family: ModelFamily, seen: ModelInput) -> Iterator[str]:
    """Yield a note for each preprocessing step of the run that transformers' files cannot express."""
    if seen.max_pixels and not (isinstance(family, FastFamily) and family.processor_limits_pixels):
        yield f"Outside vlm_rl, scale images down to {seen.max_pixels:,} pixels, as the run did: its processor cannot."
    if seen.keep_images is not None:
        yield f"Outside vlm_rl, keep only the first prompt's images and the latest {seen.keep_images}, as the run did."
    if seen.family not in (None, PLAIN):
        yield f"The run's input was laid out by model.family={seen.family}, which only vlm_rl reads."


def _write_template(template: str, folder: Path) -> None:
    (folder / "chat_template.json").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for name in ("tokenizer_config.json", "processor_config.json"):
        _replace(folder / name, "chat_template", template)


def _write_image_limits(trained: dict[str, Any], folder: Path) -> None:
    for path in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        stored = _read(path)
        if section := stored if path.name.startswith("pre") else stored.get("image_processor"):
            section |= {key: trained[key] for key in ("size", "do_image_splitting", "max_patches") if key in trained}
            for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                if key in section:  # Qwen's older spelling, which wins over `size`
                    section[key] = trained["size"][edge]
            _write(path, stored)


def _replace(path: Path, key: str, value: Any) -> None:
    if key in (stored := _read(path)):
        _write(path, stored | {key: value})


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2))
