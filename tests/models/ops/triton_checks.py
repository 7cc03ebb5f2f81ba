"""`interpreted` runs as a program, because Triton chooses between its compiler and its interpreter on import."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from tests.models.ops.pages import paged_error
from vlm_rl.models.ops import decode_ops, self_check
from vlm_rl.models.ops.paged_attention import in_triton

CPU = torch.device("cpu")
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int64: "*i64"}


def on_a_gpu(processors, shared_kib):
    properties = SimpleNamespace(multi_processor_count=processors, shared_memory_per_block_optin=shared_kib << 10)
    return patch.object(torch.cuda, "get_device_properties", lambda _: properties)


def interpreted():
    errors = []
    for size, processors, shared_kib in (
        (8, 1, 227),
        (48, 24, 20),
    ):  # whole sequences, then three parts and small tiles
        with on_a_gpu(processors, shared_kib):
            errors.append(paged_error(in_triton, size=size))
    with patch.dict(self_check._TOLERANCE, {torch.float32: 1e-6}):
        ops = [
            self_check.fastest_decode_ops(*sizes, torch.float32, CPU) for sizes in ((40, 6, 2, 24), (1500, 8, 4, 128))
        ]
    return {"attention_error": max(errors), "layer_agrees": ops == [decode_ops.in_triton()] * 2}


def compiled(capability, shared_kib, dtype, *head_sizes):
    """The KiB of shared memory of each kernel that decoding launches, compiled as for aligned tensors."""
    found, dtype = [], getattr(torch, dtype)

    def compile_only(kernel, *values, grid, warmup, **options):
        types, constants, aligned = {}, {}, {}
        for place, (parameter, value) in enumerate(zip(kernel.params, values, strict=True)):
            if parameter.is_constexpr:
                types[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                types[parameter.name], aligned[place,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
            else:
                types[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        binary = triton.compile(
            ASTSource(kernel, types, constants, aligned), GPUTarget("cuda", capability, 32), options
        )
        found.append((kernel.fn.__name__, binary.metadata.shared / 1024))

    def launch_only(name, fast, plain):
        return bool(fast())

    with (
        on_a_gpu(132, shared_kib),
        patch.object(JITFunction, "run", compile_only),
        patch.object(self_check, "agrees", launch_only),
        patch.object(self_check.paged_attention, "in_c", in_triton),
        patch.object(self_check.native, "takes", lambda *_: True),
    ):
        for size in head_sizes:
            self_check.paged_kernel(16, 2, size, dtype, CPU)
        self_check.fastest_decode_ops(3584, 28, 4, 128, dtype, CPU)
    return found


if __name__ == "__main__":
    print(json.dumps(interpreted()))
