"""Replacements for layers' forward methods: fused ones, and recomputation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_rl.models.ops import onednn


def use_fused_kernels(decoder: nn.Module) -> None:
    """Fuse the decoder's RMS norms and SwiGLU activations. On a GPU that takes liger-kernel."""
    module: Any
    for module in decoder.modules():
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            module.forward = partial(_fused_rms_norm, module)
        elif hasattr(module, "gate_proj") and "silu" in type(module.act_fn).__name__.lower():
            module.forward = partial(_fused_mlp, module)


def _fused_rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    if hidden.is_cpu:
        return _RmsNorm.apply(hidden, norm.weight, norm.variance_epsilon)
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(hidden, norm.weight, norm.variance_epsilon, in_place=False)


def _fused_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    if hidden.is_cpu and type(mlp.down_proj) is nn.Linear and mlp.down_proj.bias is None:
        return _SwiGluDown.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden), mlp.down_proj.weight)
    if hidden.is_cpu:
        return mlp.down_proj(_SwiGlu.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))
    from liger_kernel.transformers.functional import liger_swiglu

    return mlp.down_proj(liger_swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


class _RmsNorm(torch.autograd.Function):
    """Keeps only its input for the backward pass, which borrows layer norm's single kernel."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = context.saved_tensors
        grad, wanted = grad.contiguous(), [True, context.needs_input_grad[1], False]
        hidden_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # Layer norm takes away the gradient's mean, since it centres its input.
        return hidden_grad.add_((grad @ weight)[..., None] * scale / len(weight)), weight_grad, None


class _SwiGlu(torch.autograd.Function):
    """Computes the activation again in the backward pass, instead of keeping it."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


class _SwiGluDown(torch.autograd.Function):
    """With the projection after it, whose input then need not be kept either."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(gate, up, weight)
        return onednn.matmul(F.silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = context.saved_tensors
        opened = F.silu(gate)
        grad, weight_grad = onednn.linear_gradients(grad, opened * up, weight, context.needs_input_grad[2])
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), opened.mul_(grad), weight_grad


def recompute_layers(model: nn.Module) -> None:
    """Gradient checkpointing. transformers' own needs training mode, which would switch dropout on."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)
