"""What the user asked for, and the settings that follow from it and from the model's own record."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlm_rl.config import compose
from vlm_rl.config.prompting import Prompting, is_game, prompting_of
from vlm_rl.errors import UserError, refuse_any
from vlm_rl.models.trained import EXPORT_FILE, PROMPTING_FILE, find_checkpoint, with_command_line
from vlm_rl.settings import BackendSettings, EvalSettings, Settings
from vlm_rl.utils.tables import WRITERS

log = logging.getLogger(__name__)

_READ_KEYS = re.compile(
    r"(env|rollout|curriculum)\b.*|recipe|nproc|seed|eval\.temperature|sampling\.(?!temperature|top_).*"
    r"|model\.(?!path|lora|freeze_vision|train_projector).*"
    r"|data\.(system_prompt|prompt_template|max_prompt_tokens|ignore_columns|train)"
)
# The envs that import and start nothing which their options name.
_INERT_ENVS = re.compile(
    r"vlm_rl\.envs\.(BaseEnv|(caption|classify|extract|geo3k|geospot|grounding|nlvr2|ocr|tools|vqa|zoom)\.\w+Env)"
)
_VISION_CACHE_MB = 64  # most images are seen once, so a larger cache would only fill up


@dataclass(frozen=True)
class Options:
    """The command's arguments."""

    model: str
    source: Path
    out: Path
    prompt: str | None = None
    env: str | None = None
    batch_size: int | None = None
    trust_code: bool = False
    images: str | None = None
    column: Sequence[tuple[str, str]] | None = None
    encoding: str | None = None
    sheet: str | None = None

    def checked(self) -> "Options":
        source, out = self.source.expanduser().absolute(), self.out.expanduser().absolute()
        refuse_any(
            (not source.exists(), f"--source {source} does not exist: give a folder of photos, or a table"),
            (out.suffix.lower() not in WRITERS, f"--out {out} has no known ending: use {', '.join(WRITERS)}"),
            (
                self.prompt is not None and not self.prompt.strip(),
                "--prompt is empty: give a question, or leave it out",
            ),
            (self.batch_size is not None and self.batch_size < 1, "--batch-size must be at least 1"),
        )
        return replace(self, source=source, out=out)


def settings_for(options: Options, overrides: Sequence[str]) -> tuple[Settings, Prompting | None]:
    """The `Prompting` is None unless the model was trained here."""
    keys = [item.lstrip("+~").partition("=")[0] for item in overrides]
    if unread := [key for key in keys if not _READ_KEYS.fullmatch(key) or ".rewards" in key]:
        hint = ". To sample, set eval.temperature" * unread[0].startswith("sampling.")
        raise UserError(f"{unread[0]} would be ignored by predict: leave it out{hint}")
    checkpoint = find_checkpoint(options.model)
    folder = checkpoint or Path(options.model).expanduser()
    prompting = prompting_of(folder) if folder.is_dir() else _published_prompting(options.model, overrides)
    if prompting and "recipe" in keys:
        raise UserError(f"{options.model} is asked as it was in training: leave out +recipe")
    if not prompting and "recipe" not in keys and (checkpoint or (folder / EXPORT_FILE).is_file()):
        log.warning(
            f"{options.model} does not say how it was asked in training, so no system prompt, template or instruction "
            "is added. Give its run's folder instead, export it again, or add its +recipe."
        )
    is_trusted = checkpoint or options.trust_code
    base = None
    if prompting:
        base = {key: value for key, value in prompting.values.items() if key not in keys}
        base = replace(prompting, values=base).values_with_code(folder) if is_trusted and "env" in base else base
    plain = ["env=custom"] * (not prompting and "recipe" not in keys and "env" not in keys)
    settings = compose([*plain, f"model.vision_cache_mb={_VISION_CACHE_MB}", *overrides], base=base)
    if is_game(settings.env.get("mix", {}).get(options.env, settings.env)):
        raise UserError(
            f"the env of {options.model} makes its own tasks from seeds, so it cannot ask about your files. To let the "
            "model play, use vlm_rl.eval. To ask it about images without that env, add env=custom and --prompt"
        )
    if base and "env" in base and not is_trusted and _names_code(base["env"]):
        raise UserError(
            f"{options.model} was trained with an env that runs code of its own, which its {PROMPTING_FILE} names: "
            "if you trust it, add --trust-code. To ask without that env, set env=custom"
        )
    settings.model.path = str(checkpoint or options.model)  # a run's last checkpoint may change while this runs
    settings = with_command_line(settings, [*keys, "model.path"])
    # A recipe's own values for these are meant for training and its evaluation.
    settings.backend, settings.eval = BackendSettings(), EvalSettings(temperature=settings.eval.temperature)
    settings.data.train = settings.data.train if "data.train" in keys else None
    return settings, prompting


def _published_prompting(name: str, overrides: Sequence[str]) -> Prompting | None:
    """Of an export on the hub. A name that is none is left for the model's loader to explain."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    revision = next((item.partition("=")[2] for item in overrides if item.startswith("model.revision=")), None)
    try:
        return Prompting.read(Path(hf_hub_download(name, PROMPTING_FILE, revision=revision)))
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
        return None


def _names_code(env: Mapping[str, Any]) -> bool:
    """An export may come from anyone, and building its env must not run what they choose."""
    if "mix" in env:
        return any(map(_names_code, env["mix"].values()))
    has_tools = any(tool not in ("zoom", None) for tool in (env.get("tools") or {}).values())
    return has_tools or not _INERT_ENVS.fullmatch(str(env.get("_target_")))
