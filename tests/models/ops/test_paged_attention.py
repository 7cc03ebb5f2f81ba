import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.models.ops.pages import paged_error
from tests.processes import ROOT, require
from vlm_rl.models.ops.paged_attention import in_torch, in_triton

INTERPRETED = """
from tests.models.ops.pages import paged_error
from vlm_rl.models.ops.paged_attention import in_triton
print(max(paged_error(in_triton, size=size) for size in (8, 48)))
"""
COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from vlm_rl.models.ops.triton_attention import _attend

shared = []
for dtype, queries, is_last in (("*bf16", 64, False), ("*bf16", 16, True), ("*fp32", 16, False)):
    constants = [2, 8, 128, 128, 32, queries, 64, is_last]
    types = [*[dtype] * 3, *["*i64"] * 3, "*fp32", "*fp32", dtype, "fp32", *["i32"] * 3, *["constexpr"] * 8]
    source = ASTSource(_attend, dict(zip(_attend.arg_names, types)), dict(zip(_attend.arg_names[-8:], constants)))
    shared.append(triton.compile(source, GPUTarget("cuda", 90, 32)).metadata.shared)
print(max(shared))
"""


def printed(script, **environment):
    require(find_spec("triton"), "needs triton")
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return float(result.stdout)


@pytest.mark.parametrize("rounded", [False, True])
def test_torch_equals_the_plain_formula(device, rounded):
    assert paged_error(in_torch, device=device, rounded=rounded) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("size", [48, 128])
def test_the_gpu_kernel_equals_the_plain_formula(size, dtype, tolerance):
    assert paged_error(in_triton, size, dtype, "cuda") < tolerance


def test_the_gpu_kernel_equals_it_in_tritons_interpreter():
    assert printed(INTERPRETED, TRITON_INTERPRET="1") < 1e-5


def test_the_gpu_kernel_compiles_for_an_h100_and_fits_its_shared_memory(tmp_path):
    assert 0 < printed(COMPILED, TRITON_CACHE_DIR=str(tmp_path)) <= 227 * 1024
