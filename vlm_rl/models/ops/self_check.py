"""Each fast kernel meets the plain one on a small input, on the user's own device, before it is trusted."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from vlm_rl.models.ops import attention, decode_ops, native, onednn, paged_attention
from vlm_rl.models.ops.attention import Lengths
from vlm_rl.models.ops.decode_ops import DecodeOps
from vlm_rl.models.ops.kernels import use_fused_kernels
from vlm_rl.models.ops.paged_attention import PagedKernel
from vlm_rl.models.ops.pages import PAGE, PageTable

log = logging.getLogger(__name__)

Results = Callable[[], Sequence[Tensor]]

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2, torch.float16: 1e-2}  # of a result's norm


def agrees(name: str, fast: Results, plain: Results) -> bool:
    """If not, it warns, and the caller falls back on the plain one."""
    expected = plain()
    try:
        errors = [
            ((actual.float() - wanted.float()).norm() / wanted.float().norm()).item() / _TOLERANCE[wanted.dtype]
            for actual, wanted in zip(fast(), expected, strict=True)
        ]
        if all(error <= 1 for error in errors):
            return True
        fault = "differs from plain torch"
    except Exception as error:
        fault = f"does not run ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
    log.warning(f"{name} {fault} on this device, so it is switched off. The run is as right without it, but slower.")
    return False


@cache
def check_flash_attention(
    heads: int, kv_heads: int, size: int, dtype: torch.dtype, device: torch.device, windows: bool = False
) -> None:
    """As packs use it, with more keys than queries, and as towers do; forward and backward."""
    if not attention.takes_flash(device, dtype):
        return
    own, seen = Lengths.of([150, 1, 40], device), Lengths.of([150, 151, 190], device)

    def results(kernel: Callable[..., Tensor]) -> list[Tensor]:
        def run(keys: Lengths, key_heads: int, causal: bool, window: int | None = None) -> list[Tensor]:
            shapes = [(sum(own.each), heads, size), *[(sum(keys.each), key_heads, size)] * 2]
            call = partial(kernel, queries=own, keys=keys, scale=size**-0.5, causal=causal, window=window)
            return with_gradients(call, noise(shapes, dtype, device))

        sliding = run(seen, kv_heads, True, 24) + run(seen, kv_heads, False, 24) if windows else []
        return run(seen, kv_heads, causal=True) + run(own, heads, causal=False) + sliding

    kernels = (attention.flash_attention, attention.looped_attention)
    if not agrees("FlashAttention", *(partial(results, kernel) for kernel in kernels)):
        attention.WITHOUT_FLASH.add(device)


def fused_kernels_agree(decoder: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """On small layers of the decoder's own classes, since its weights may be only shapes."""
    config = copy.copy(decoder.config)
    config.hidden_size, config.intermediate_size = 64, 96
    dense = [type(layer.mlp) for layer in decoder.layers if hasattr(layer.mlp, "gate_proj")]
    sizes = {"intermediate_size": 96} if dense and "intermediate_size" in signature(dense[0]).parameters else {}
    with torch.device("meta"):
        plain = nn.Sequential(type(decoder.norm)(64), *(mlp(config, **sizes) for mlp in dense[:1]))
    shapes = {name: weight.shape for name, weight in plain.state_dict().items()}
    plain.load_state_dict(dict(zip(shapes, noise(list(shapes.values()), dtype, device), strict=True)), assign=True)
    use_fused_kernels(fused := copy.deepcopy(plain))

    def results(layers: nn.Module) -> list[Tensor]:
        return with_gradients(layers, noise([(1, 33, 64)], dtype, device), list(layers.parameters()))

    return agrees("The fused norm and MLP", partial(results, fused), partial(results, plain))


def onednn_agrees() -> bool:
    """Whether to use it, which is also only where it is faster."""

    def results(use: bool) -> list[Tensor]:
        layer = nn.Linear(48, 80, device="meta")
        inputs, weight, bias = noise([(2, 33, 48), (80, 48), (80,)], torch.float32, torch.device("cpu"))
        layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        if use:
            onednn.use_for_linear_layers(layer)
        return with_gradients(layer, [inputs], list(layer.parameters()))

    if onednn.is_faster() and not agrees("oneDNN's matrix product", partial(results, True), partial(results, False)):
        onednn.is_faster = cache(lambda: False)
    return onednn.is_faster()


def paged_kernel(heads: int, kv_heads: int, size: int, dtype: torch.dtype, device: torch.device) -> PagedKernel:
    """The fastest that works here."""
    wide = 64  # readers of a prompt, so that it takes the largest tile
    query, pool = noise([(4, heads, size), (2, kv_heads, 9, PAGE, size)], dtype, device)
    if device.type == "cpu" and (size % 16 or not native.takes(pool)):
        return paged_attention.in_torch
    tables = (
        ([[0, 1, 2, *[-1] * (wide - 3)], [3, *[-1] * (wide - 1)]], [2 * PAGE + 5, 1], [[3, 1, 8], [2, 0, 0]]),
        ([[0], [1], [2], [3]], [1, PAGE, PAGE + 1, 7], [[4, 0], [5, 0], [7, 6], [8, 0]]),
    )
    prompts, own = (PageTable(*(torch.tensor(part, device=device) for part in table)) for table in tables)
    fast = paged_attention.in_c if device.type == "cpu" else paged_attention.in_triton

    def results(kernel: PagedKernel) -> list[Tensor]:
        return [kernel(query, pool, prompts, own, size**-0.5)]

    works = agrees("The paged attention kernel", partial(results, fast), partial(results, paged_attention.in_torch))
    return fast if works else paged_attention.in_torch


def fastest_decode_ops(
    hidden_size: int, heads: int, kv_heads: int, size: int, dtype: torch.dtype, device: torch.device
) -> DecodeOps:
    """The GPU kernels, if they work here."""

    def results(load: Callable[[], DecodeOps]) -> list[Tensor]:
        ops, slots = load(), torch.tensor([PAGE + 1, 0, 7], device=device)
        hidden, update, gain = noise([(3, hidden_size), (3, hidden_size), (hidden_size,)], dtype, device)
        found = [*ops.add_and_norm(hidden, update, gain, 1e-6), ops.swiglu(hidden, update)]
        widths = [(3, count * size) for count in (heads, kv_heads, kv_heads)]
        *projected, gains, rotary = noise([*widths, (2, size), (2, 3, size)], dtype, device)
        for norms in ((), [gain.clone() for gain in gains]):
            pool = hidden.new_zeros(2, kv_heads, 2, PAGE, size)
            found += [ops.rotate_and_store(projected, norms, 1e-6, rotary, pool, slots), pool]
        return found

    fast, plain = decode_ops.in_triton, decode_ops.in_torch
    return fast() if agrees("The fused decoding layer", partial(results, fast), partial(results, plain)) else plain()


def noise(shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    dice = torch.Generator().manual_seed(0)  # the run's own random numbers stay as they are
    return [torch.randn(shape, generator=dice).to(device, dtype) for shape in shapes]


def with_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], weights: Sequence[Tensor] = ()
) -> list[Tensor]:
    with torch.enable_grad():
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        [upstream] = noise([output.shape], output.dtype, output.device)
        return [output.detach(), *torch.autograd.grad(output, [*inputs, *weights], upstream.flip(0))]
