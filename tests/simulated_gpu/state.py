"""Where each tensor is, and what the simulated GPU has counted and refused.

A mark on a tensor's storage says that it is on "cuda", so views, parameters, autograd and DTensor need no help.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

CUDA, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
_PRODUCT = "/vlm_rl/"
_BLOCK = 512  # bytes; CUDA's caching allocator rounds up to it

options = SimpleNamespace(values=True, total_memory=80 << 30, gpus=1, card="H100")
counts = Counter()  # launch (by the host), replayed (inside graphs), sync, upload, capture, replay
launches = Counter()  # by kernel
waits = Counter()  # syncs and uploads, by source line
refusals = []  # every one, since the product catches some and falls back
memory = SimpleNamespace(now=0, peak=0, where="")


class _Current(threading.local):
    place = None  # where a tensor made inside the current torch call belongs, or ("move", where) during a copy
    graph = None  # the one being captured


current = _Current()


class CudaWouldRefuse(RuntimeError):
    pass


def source_line(depth=1):
    """The innermost lines of the product on the stack."""
    frame, found = sys._getframe(), []
    while frame and len(found) < depth:
        if _PRODUCT in (name := frame.f_code.co_filename):
            found.append(f"{name.rpartition(_PRODUCT)[2]}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(found)


def refuse(why):
    refusals.append(f"{why} at {source_line(2)}")
    raise CudaWouldRefuse(why)


def note_wait(kind, what):
    """A read by the host ("sync"), or a copy from pageable memory ("upload"). Both drain the stream."""
    if current.graph:
        refuse(f"{what} while a CUDA graph is captured")
    counts[kind] += 1
    waits[kind, source_line()] += 1


def note_launch(name, function, args, kwargs, result):
    if current.graph:
        current.graph.record(function, args, kwargs, result)
    else:
        counts["launch"] += 1
    launches[name] += 1


@contextmanager
def unobserved():
    """Inside, tensors are the CPU or meta tensors that they really are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def storage_of(tensor):
    while (kind := type(tensor).__name__) in ("DTensor", "AsyncCollectiveTensor"):
        tensor = tensor._local_tensor if kind == "DTensor" else tensor.elem
    return tensor.untyped_storage()


def place(tensor):
    """One of "cuda", "cpu" and, for a tensor that the program itself made so, "meta"."""
    return getattr(storage_of(tensor), "simulated_place", None) or ("meta" if tensor.is_meta else "cpu")


def mark(tensor, where):
    storage = storage_of(tensor)
    if not hasattr(storage, "simulated_place") and (where == "cuda" or (where == "cpu" and tensor.is_meta)):
        storage.simulated_place, storage.simulated_graph = where, current.graph and current.graph.token
        if where == "cuda":
            storage.simulated_bytes = held = [0]
            _account(held, storage.nbytes())
            weakref.finalize(storage, _account, held, 0).atexit = False
    return tensor


def resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """This is how FSDP frees gathered weights."""
    if hasattr(storage, "simulated_bytes"):
        _account(storage.simulated_bytes, size)
    return resize(storage, size)


def _account(held, size):
    size = -(-size // _BLOCK) * _BLOCK
    memory.now += size - held[0]
    held[0] = size
    if memory.now > memory.peak:
        memory.peak, memory.where = memory.now, "" if options.values else source_line(3)


def tensors_in(*things):
    for thing in things:
        if isinstance(thing, Tensor):
            yield thing
        elif isinstance(thing, (list, tuple)):
            yield from tensors_in(*thing)


def backing_device(dtype):
    is_bulk = dtype is None or dtype.is_floating_point or dtype == torch.uint8  # FSDP gathers mixed types as bytes
    return META if is_bulk and not options.values else CPU
