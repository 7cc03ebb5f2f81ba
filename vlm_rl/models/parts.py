"""Chooses which parameters train: the language model or its LoRA adapters, the vision tower and the projector."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from vlm_rl.errors import UserError
from vlm_rl.settings import LoraSettings, ModelSettings

_PROJECTOR = re.compile(r"merger|connector|projector|aligner")


def vision_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters of the vision tower and the projector, which are all but the language model's."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in language}


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def choose_trainable(model: Any, settings: ModelSettings) -> None:
    model.requires_grad_(True)
    if settings.lora.rank:
        add_lora(model, settings.lora)
    vision = vision_parameters(model)
    if settings.train_projector and not any(map(_PROJECTOR.search, vision)):
        raise UserError(f"model.train_projector: no projector was found in {settings.path}; set it to false")
    if settings.lora.vision:
        return
    for name, parameter in vision.items():
        parameter.requires_grad_(
            not settings.freeze_vision or (settings.train_projector and bool(_PROJECTOR.search(name)))
        )


def lora_layers(model: Any, settings: LoraSettings) -> list[str]:
    """Return the names of the layers that get an adapter."""
    eligible = set((model if settings.vision else model.get_decoder()).modules()) - {model.get_output_embeddings()}
    names = [name for name, module in model.named_modules() if module in eligible and isinstance(module, nn.Linear)]
    for wanted in settings.target_modules or []:
        if not any(name.endswith(f".{wanted}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UserError(f"model.lora.target_modules: no linear layer is named {wanted!r}; choose from {known}")
    if settings.target_modules:
        names = [name for name in names if name.endswith(tuple(f".{wanted}" for wanted in settings.target_modules))]
    return names


def add_lora(model: Any, settings: LoraSettings, full_precision: bool = False) -> Any:
    """Put adapters into `model`, in place, and freeze the rest. Returns peft's wrapper of it."""
    from peft import LoraConfig, get_peft_model

    names = lora_layers(model, settings)
    alpha = 2 * settings.rank if settings.alpha is None else settings.alpha
    # A pattern, because peft shortens a long list to suffixes.
    pattern = "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)) for name in names}))
    config = LoraConfig(r=settings.rank, lora_alpha=alpha, target_modules=pattern)
    wrapper = get_peft_model(model, config, autocast_adapter_dtype=full_precision)
    for name, weight in model.named_parameters() if not full_precision else ():
        if is_adapter(name):  # peft goes by the layer's dtype, which is another if it is about to be quantized
            weight.data = weight.data.to(model.get_input_embeddings().weight.dtype)
    return wrapper


@contextmanager
def lora_switched_off(model: nn.Module) -> Iterator[None]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers: list[Any] = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for layer in layers:
        layer.enable_adapters(False)
    for weight in trained:  # peft has frozen the adapters, and FSDP fixes the gradients' dtype in its first pass
        weight.requires_grad_()
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
