"""A simulated CUDA device, for machines with none. Call `install()` before building any model.

Tensors stay on the CPU, but the product sees a GPU and takes its real CUDA branches. With `values=False`, the device's
floats are meta tensors and its integers stay real, so a full-size job runs with its real control flow. Every float
then reads as 0, and `torch.cuda.max_memory_allocated()` gives the peak of live tensors.

A test must assert that `state.refusals` is empty, because the product catches errors in its fast paths and falls back.
The simulation cannot show stream races, NCCL, CUDA IPC, fragmentation, real kernels' numerics, or speed.
"""

import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import JITFunction

from tests.simulated_gpu.cuda_kernels import call_triton_function, run_triton_kernel
from tests.simulated_gpu.dispatch import Dispatch
from tests.simulated_gpu.graphs import CUDAGraph, capturing
from tests.simulated_gpu.python_view import PythonView
from tests.simulated_gpu.state import CUDA, current, memory, note_wait, options, place, resize_storage

_H100 = {
    "name": "simulated H100",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "shared_memory_per_block_optin": 227 << 10,
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
}
_T4 = {
    "name": "simulated T4",
    "major": 7,
    "minor": 5,
    "multi_processor_count": 40,
    "shared_memory_per_block_optin": 64 << 10,
    "memory_clock_rate": 5_001_000,
    "memory_bus_width": 256,
}
_CARDS = {"H100": _H100, "T4": _T4}


class _Idle:
    """Streams and events. Everything here runs in order, so a race between streams never shows."""

    device, cuda_stream = CUDA, 0

    def __init__(self, *_, **__):
        pass

    def _nothing(self, *_, **__):
        return self

    record = wait = wait_event = wait_stream = record_event = synchronize = query = __enter__ = _nothing

    def is_capturing(self):
        return current.graph is not None

    def __exit__(self, *_):
        pass


def install(**chosen):
    """For the rest of the process, and in every thread that it starts. `chosen` are `state.options`."""
    with suppress(ImportError):
        import bitsandbytes  # noqa: F401 (once it sees a GPU, it would look for CUDA's libraries)
    vars(options).update(chosen)
    torch.compiler.set_stance("force_eager")
    for name, patch in _torch_cuda().items():  # dynamo wants each to be an object of its own
        setattr(torch.cuda, name, type(name, (patch,), {}) if isinstance(patch, type) else partial(patch))
    torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()  # Megatron saves it when it recomputes
    torch.accelerator.current_stream = lambda *_: _Idle()
    torch.cuda.default_generators = (torch.Generator(),)
    torch.Tensor.record_stream = lambda *_: None
    torch.UntypedStorage.resize_ = resize_storage
    # Hooks on saved tensors run inside a torch call, where the function mode is off.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: dict(shape=x.shape, dtype=x.dtype, at=place(x))
    JITFunction.run, JITFunction.__call__ = run_triton_kernel, call_triton_function
    dist.init_process_group = _by_gloo(dist.init_process_group)
    dist.device_mesh.new_group = _by_gloo(dist.device_mesh.new_group)

    def in_thread(thread, run=threading.Thread._bootstrap_inner):
        with PythonView(), Dispatch():
            run(thread)

    threading.Thread._bootstrap_inner = in_thread
    PythonView().__enter__()
    Dispatch().__enter__()


def _torch_cuda():
    def card():
        return _CARDS[options.card]

    answers = {
        **dict.fromkeys(["is_available", "is_initialized"], True),
        **dict.fromkeys(["_lazy_init", "set_device", "set_stream", "empty_cache", "ipc_collect", "manual_seed_all"]),
        "current_device": 0,
        "current_stream": _Idle(),
        "graph_pool_handle": (0, 1),
        "memory_stats": {},
    }
    return {
        **{name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
        **dict.fromkeys(["Stream", "Event", "stream", "device"], _Idle),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: memory.now),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda *_: memory.peak),
        "reset_peak_memory_stats": lambda *_: setattr(memory, "peak", memory.now),
        "mem_get_info": lambda *_: (options.total_memory - memory.now, options.total_memory),
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=options.total_memory, **card()),
        "get_device_name": lambda *_: card()["name"],
        "get_device_capability": lambda *_: (card()["major"], card()["minor"]),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card()["major"] >= 8,
        "device_count": lambda: options.gpus,
        "synchronize": lambda *_: note_wait("sync", "synchronize"),
        "CUDAGraph": CUDAGraph,
        "graph": capturing,
        "is_current_stream_capturing": lambda: current.graph is not None,
    }


def _by_gloo(function):
    def call(*args, **kwargs):
        args, kwargs = tree_map_only(str, lambda name: "gloo" if "nccl" in name else name, (args, kwargs))
        return function(*args, **kwargs)

    return call
