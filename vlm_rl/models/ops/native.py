"""Compiles and calls `native.c`. Where that cannot be done, its callers do the same work in torch."""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_FLAGS = ("-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")


@cache
def library() -> ctypes.CDLL | None:
    """It is built for this very CPU, in about a second, so it is not stored."""
    if sys.platform != "linux":  # elsewhere torch has another OpenMP runtime than gcc's
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".c"), Path(folder, "native.so")
            subprocess.run(["gcc", *_FLAGS, "-o", built, source, "-lm"], check=True, capture_output=True)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def takes(*tensors: Tensor | None) -> bool:
    """Whether the compiled code is there, and can work on these in place."""
    given = (tensor for tensor in tensors if tensor is not None)
    return all(one.is_cpu and one.dtype == torch.float32 and one.is_contiguous() for one in given) and bool(library())


def call(name: str, factor: float, *arguments: Tensor | int | None) -> None:
    """Nothing checks the shapes after this. A tensor that is written to must be contiguous."""
    held = [one.contiguous() if isinstance(one, Tensor) else one for one in arguments]
    words = [ctypes.c_int64(one.data_ptr() if isinstance(one, Tensor) else one or 0) for one in held]
    getattr(library(), name)(ctypes.c_int64(torch.get_num_threads()), ctypes.c_double(factor), *words)


def address(tensor: Tensor | None) -> int:
    """For a field of a C struct, which is a tensor of words. The caller keeps `tensor` alive."""
    return 0 if tensor is None else tensor.data_ptr()
