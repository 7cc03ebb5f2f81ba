"""Estimates the activation memory of the decoder and the vision tower.

The factors count the tensors that transformers' layers hold at once, without fused kernels. The tests compare the
totals with those of real passes on a simulated GPU.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from PIL import Image
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_rl.job.memory import Shapes
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.parts import is_adapter


@dataclass(frozen=True, slots=True)
class Stack:
    """A stack of layers, and its activation memory in bytes per token."""

    depth: int
    hidden: float  # a layer's input, which is all that gradient checkpointing keeps
    forward: float  # the peak of a pass without gradients
    saved: float  # what the average layer keeps for the backward pass
    backward: float  # the peak inside one layer's backward pass, with what that layer kept

    def kept(self, checkpointing: bool) -> float:
        """The bytes per token that all layers hold at the end of the forward pass."""
        return self.depth * (self.hidden if checkpointing else self.saved)


def key_bytes(text: Any, size: int) -> int:
    """The bytes of one token's keys and values in one layer."""
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return 2 * size * heads * _head_size(text)


@lru_cache(maxsize=1)  # each entry keeps a tokenizer alive, and a sweep loads one for each job
def decoder_stack(shapes: Shapes, family: ModelFamily, size: int) -> Stack:
    text, layers = family.text_config, shapes.model.get_decoder().layers
    hidden, queries = text.hidden_size, text.num_attention_heads * _head_size(text)
    names = [name for name, _ in layers[-1].named_parameters()]
    has_adapters = any(map(is_adapter, names))

    experts = getattr(text, "num_experts_per_tok", 0) or 0
    width = getattr(text, "intermediate_size", 4 * hidden)
    if experts:
        width = experts * getattr(text, "moe_intermediate_size", width)
        width += getattr(text, "shared_expert_intermediate_size", 0)
    routed = experts * hidden  # each expert gets its own copy of a token
    mlp_forward = size * ((4 if has_adapters else 3) * width + 4 * routed)
    mlp_saved = size * (4 * width + 2 * routed)

    # A norm keeps its input in float32, and the layer after it keeps the output.
    norm = 4 + size * (1 if has_adapters else 2)
    norms_saved = norm * hidden * sum(name.endswith("layernorm.weight") for name in names)
    heads_norm = norm - size if any("q_norm" in name for name in names) else 0
    attention_saved = 2 * size * queries + heads_norm * (queries + key_bytes(text, 1) / 2)

    recurrent = len(getattr(family, "recurrent_layers", ())) / len(layers)
    values = text.linear_num_value_heads * text.linear_value_head_dim if recurrent else 0
    scan_forward, scan_saved = 4 * 19 * values, 4 * 24 * values  # the delta rule works in float32
    saved = norms_saved + mlp_saved
    return Stack(
        depth=len(layers),
        hidden=size * hidden,
        forward=4 * size * hidden + max(mlp_forward, 14 * queries, scan_forward),
        saved=saved + (1 - recurrent) * attention_saved + recurrent * scan_saved,
        backward=saved + max(attention_saved, scan_saved) + size * (2 * width + 2 * routed + 3 * hidden),
    )


@lru_cache(maxsize=1)
def tower_stack(shapes: Shapes, family: ModelFamily, size: int) -> Stack:
    """The vision tower's memory per image token of the decoder. Each such token comes from several patches."""
    blocks = [one for one in shapes.model.modules() if isinstance(one, GradientCheckpointingLayer)]
    blocks = [block for block in blocks if not shapes.vision.isdisjoint(block.parameters())]
    linears = [one for block in blocks[:1] for name, one in block.named_modules() if _is_base_linear(name, one)]
    if not linears:
        return Stack(0, 0, 0, 0, 0)
    hidden, width = (choose(one.in_features for one in linears) for choose in (min, max))
    config = getattr(family.files.config, "vision_config", None)
    side = getattr(config, "patch_size", 14)
    patch = side**2 if isinstance(side, int) else side[0] * side[1]
    image = family.lay_out(Image.new("RGB", (448, 448)))
    patches = max(family.seen_size(image)[0] * family.seen_size(image)[1] / patch / image.num_tokens, 1)

    pixels = 3 * patch * getattr(config, "temporal_patch_size", 1)
    is_gated = any("gate_proj" in name for name, _ in blocks[0].named_modules())
    rotary = 30 * hidden if hasattr(config, "spatial_merge_size") else 0  # Qwen's, in float32
    forward = (4 + size) * pixels + 4 * size * hidden + max(size * width * (3 if is_gated else 2), rotary)
    saved = size * (8 * hidden + 2 * width) + (2 * size * width + 8 * hidden if is_gated else 0)
    return Stack(
        depth=len(blocks),
        hidden=patches * size * (hidden + pixels / len(blocks)),
        forward=patches * forward,
        saved=patches * saved,
        backward=patches * (saved + max(2 * size * width, rotary)),
    )


def feature_bytes(family: ModelFamily, size: int) -> int:
    """The bytes of the features that the vision tower outputs for one image token."""
    deepstack = getattr(getattr(family.files.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    return size * family.text_config.hidden_size * (1 + len(deepstack))


def _head_size(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _is_base_linear(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not is_adapter(name)
