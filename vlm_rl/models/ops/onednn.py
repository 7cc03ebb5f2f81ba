"""Float32 products by oneDNN, on the CPUs where torch's default is slow: MKL leaves AMD's AVX-512 unused."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_ROWS = 32  # below this, setting it up takes what it saves


@cache
def is_faster() -> bool:
    """By the kind of CPU and not by a trial, so that a resumed run rounds as before."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


def takes(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and rows.shape[:-1].numel() >= _FEWEST_ROWS and is_faster()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for a matrix on the right."""
    if not takes(left) or (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)):
        return left @ right
    return _linear(left, right.T)


def use_for_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def linear_gradients(grad: Tensor, inputs: Tensor, weight: Tensor, of_weight: bool) -> tuple[Tensor, Tensor | None]:
    """Of a linear layer's inputs and weight."""
    weight_grad = matmul(grad.reshape(-1, len(weight)).T, inputs.reshape(-1, weight.shape[1])) if of_weight else None
    return matmul(grad, weight), weight_grad


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight if is_dense else weight.contiguous(), bias, "none", [], "")


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return (_Linear.apply if takes(inputs) else F.linear)(inputs, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        _, of_weight, of_bias = context.needs_input_grad
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if of_bias else None
        inputs, weight = context.saved_tensors
        return *linear_gradients(grad, inputs, weight, of_weight), bias_grad
