"""The GPU kernels with no GPU: in Triton's interpreter, and compiled for the cards that users have."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.processes import ROOT, require


@pytest.fixture(autouse=True)
def needs_triton():
    require(find_spec("triton"), "needs triton")


def test_the_kernels_equal_the_plain_formulas():
    command = [sys.executable, "-m", "tests.models.ops.triton_checks"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}))
    assert found["attention_error"] < 1e-5 and found["layer_agrees"]


@pytest.mark.parametrize(
    ("capability", "shared_kib"), [(80, 163), (89, 99), (90, 227)], ids=["A100", "RTX 4090", "H100"]
)
def test_the_kernels_fit_shared_memory_at_the_published_head_sizes(tmp_path, monkeypatch, capability, shared_kib):
    from tests.models.ops.triton_checks import compiled

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = compiled(capability, shared_kib, "bfloat16", 64, 128, 256)
    assert {name for name, _ in kernels} == {"_attend", "_merge", "_add_and_norm", "_rotate_and_store", "_swiglu"}
    assert 0 < max(kib for _, kib in kernels) <= shared_kib, kernels
