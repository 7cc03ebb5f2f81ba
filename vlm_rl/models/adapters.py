"""A folder that peft saved, as a model: its base, with the adapter added."""

import json
import warnings
from pathlib import Path
from typing import Any

from safetensors import safe_open

from vlm_rl.errors import UserError

_WEIGHTS = "adapter_model.safetensors"


def is_adapter_folder(folder: Path) -> bool:
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / "adapter_config.json").is_file() and not has_own_weights


def base_of(folder: Path) -> tuple[str, str | None]:
    """Its absolute path or hub id, and its revision."""
    path = folder / "adapter_config.json"
    try:
        config = json.loads(path.read_bytes())
        base, kind = config["base_model_name_or_path"].strip(), config["peft_type"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} does not name its base model: set base_model_name_or_path and peft_type") from None
    if kind != "LORA":
        raise UserError(f"{folder} is a {kind} adapter, and only LoRA is read: merge it with peft, and name that model")
    if not (folder / _WEIGHTS).is_file():
        raise UserError(f"{folder} has no {_WEIGHTS}: save the adapter again with peft. A .bin pickle is never read")
    for place in (Path(base).expanduser(), folder / base, folder.parent / base):
        if (place / "config.json").is_file():
            return str(place.resolve()), None
    if base.startswith((".", "/", "~")) or base.count("/") > 1:
        raise UserError(f"{path}: its base model {base} is not there: correct base_model_name_or_path")
    return base, config.get("revision")


def with_adapter(model: Any, folder: Path) -> tuple[Any, set[str]]:
    """The model with the adapter merged in, and the names of the weights that the adapter changes."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    from vlm_rl.models.parts import is_adapter

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            wrapper = PeftModel.from_pretrained(model, str(folder))
    except (Warning, RuntimeError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{folder} does not fit its base model ({reason:.400}): check adapter_config.json") from None
    with safe_open(folder / _WEIGHTS, "pt") as file:
        stored = sum(map(is_adapter, file.keys()))
    if stored != (placed := sum(is_adapter(name) for name, _ in model.named_parameters())):
        raise UserError(f"{folder} holds {stored} LoRA weights, and its base has a place for {placed}: check both")
    changed = [
        name for name, one in model.named_modules() if isinstance(one, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    has_biases = wrapper.active_peft_config.bias == "all"
    model = wrapper.merge_and_unload()
    prefixes = tuple(f"{name.replace('.base_layer', '')}." for name in changed)
    return model, {
        name for name, _ in model.named_parameters() if name.startswith(prefixes) or (has_biases and "bias" in name)
    }
