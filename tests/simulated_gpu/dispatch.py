"""A dispatch mode that carries the device from inputs to outputs, refuses what CUDA refuses, and counts launches."""

from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.cuda_kernels import STAND_INS
from tests.simulated_gpu.state import (
    CPU,
    META,
    backing_device,
    current,
    mark,
    note_launch,
    note_wait,
    options,
    place,
    refuse,
    tensors_in,
)

aten = torch.ops.aten

_COPIES = {aten.copy_.default, aten._foreach_copy_.default}
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_TAKES_HOST_SCALARS = ("_foreach_", "fill", "masked_fill", "where", "index_fill")
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "unique_consecutive"}
_READS |= {"unique_dim", "_linalg_check_errors"}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "set_", "resize_", "_record_function", "wait_tensor")
_SHAPES = {}


@cache
def _facts(func):
    name, has = func.overloadpacket.__name__, torch._C._dispatch_has_kernel_for_dispatch_key
    known = torch._C._dispatch_has_kernel(func.name())
    on_cuda = not known or torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CUDA")
    # A CPU build of torch does not know which kernels CUDA has, and bitsandbytes registers its own only on a real GPU.
    if not torch.version.cuda or func.namespace == "bitsandbytes":
        on_cuda = "mkldnn" not in func.name()
    return SimpleNamespace(
        name=name,
        imitates=name.startswith("new_") or name.endswith("_like"),
        composite=known and has(func.name(), "CompositeImplicitAutograd"),
        free=func.is_view or name.startswith(_NO_KERNEL) or torch.Tag.inplace_view in func.tags or not known,
        writes=[(at, one.name) for at, one in enumerate(func._schema.arguments) if one.is_write],
        scalars=torch.Tag.pointwise in func.tags or name.startswith(_TAKES_HOST_SCALARS),
        cpu_only=not on_cuda and "for_cpu" not in name,
    )


def _check(func, facts, args, kwargs, inputs, written):
    hosts = [one for one in inputs if place(one) == "cpu"]
    if facts.cpu_only:
        refuse(f"{func} has no CUDA kernel")
    if options.card == "T4" and ("varlen_attn" in facts.name or any(one.dtype == torch.bfloat16 for one in written)):
        refuse(f"{func}: a T4 has neither FlashAttention nor bfloat16")
    if func in _COPIES:
        if hosts and not (args[2:] and args[2]):
            note_wait(
                "sync" if any(place(one) == "cpu" for one in written) else "upload", "a copy between host and device"
            )
    elif func in _INDEXING:
        indices = list(tensors_in(args[1]))
        if place(args[0]) == "cpu" or (args[2:] and place(args[2]) == "cpu" and args[2].dim()):
            refuse(f"{func}: indices or values are not on the indexed tensor's device")
        if any(place(one) == "cpu" for one in indices):
            note_wait("upload", "indexing by a host tensor")
        elif any(one.dtype == torch.bool for one in indices) and not (args[2:] and args[2].numel() == 1):
            note_wait("sync", "boolean indexing")
    elif any(one.dim() or not facts.scalars for one in hosts) or any(place(one) == "cpu" for one in written):
        refuse(f"{func}: Expected all tensors to be on the same device, but found cuda:0 and cpu")
    if facts.name == "_grouped_mm" and args[0].dtype != torch.bfloat16:  # an H100 has a kernel for bfloat16 alone
        note_wait("sync", "a grouped product, which reads its offsets on the host,")
    if facts.name in _READS or (func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        note_wait("sync", f"{facts.name}, a read by the host,")


def _describe(thing):
    if isinstance(thing, Tensor):
        return thing.shape, thing.stride(), thing.dtype
    return tuple(map(_describe, thing)) if isinstance(thing, (list, tuple)) else (type(thing), thing)


def _shapes_only(func, facts, args, kwargs, written):
    """Meta kernels are slow Python, so their answers are remembered. A real tensor keeps its values."""
    if func is aten._local_scalar_dense.default:
        return 0.0 if args[0].is_floating_point() else 0
    if facts.free:
        return func(*args, **kwargs)
    if func is aten.masked_select.default and not args[1].is_meta:
        return args[0].new_empty(int(args[1].sum()))
    if written and func.namespace != "c10d":
        return written[0] if func._schema.returns else None
    if func.namespace == "c10d" and "coalesced" in facts.name:  # they have no meta kernels, and return only a handle
        return func(*tree_map_only(Tensor, lambda one: torch.empty(0, dtype=one.dtype), args), **kwargs)
    key = None if func.namespace == "c10d" else (func, _describe(args), _describe(list(kwargs.items())))
    if key not in _SHAPES:
        args, kwargs = tree_map_only(Tensor, lambda one: one.to(META), (args, kwargs))
        result = func(*args, **kwargs | ({"device": META} if "device" in kwargs else {}))
        given = [one.untyped_storage() for one in tensors_in(*args, *kwargs.values())]
        if key is None or any(one.untyped_storage() in given for one in tensors_in(result)):  # it returns a view
            return result
        _SHAPES[key] = tree_map_only(Tensor, Tensor.detach, result)
    return _new_like(_SHAPES[key])


def _new_like(thing):
    if isinstance(thing, Tensor):
        return torch.empty_strided(thing.shape, thing.stride(), dtype=thing.dtype, device=META)
    return type(thing)(map(_new_like, thing)) if isinstance(thing, (list, tuple)) else thing


class Dispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):  # nothing is compiled here, and the wrapper is slow
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # they come back as plain tensors
        kwargs, facts = dict(kwargs or {}), _facts(func)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor works out global shapes so
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if isinstance(current.place, tuple) and facts.name in ("to", "_to_copy"):
                return self._moved(args[0], kwargs.get("dtype") or next(iter(args[1:2]), None), current.place[1])
            if facts.composite:  # they arrive whole in inference mode
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return self._run(func, facts, args, kwargs)

    def _moved(self, tensor, dtype, where):
        dtype = dtype if isinstance(dtype, torch.dtype) else tensor.dtype
        if tensor.is_meta and where == "cpu" and tensor.numel() < 1 << 20:
            return torch.zeros(tensor.shape, dtype=dtype)
        device = META if where == "meta" or tensor.is_meta else backing_device(dtype) if where == "cuda" else CPU
        return mark(aten._to_copy(tensor, dtype=dtype, device=device), where)

    def _run(self, func, facts, args, kwargs):
        inputs = list(tensors_in(*args, *kwargs.values()))
        places, makes = {place(one) for one in inputs}, False
        where = "cuda" if "cuda" in places else "meta" if "meta" in places else "cpu"
        if func is aten.lift_fresh.default:  # a Python list or number inside a call, as in x[[1, 2]] = 0
            if (where := current.place if args[0].dim() else "cpu") == "cuda":
                note_wait("upload", "indexing by a list")
        elif makes := facts.imitates or (not inputs and func.namespace == "aten"):
            if kwargs.get("device") is not None:
                where = "cuda" if kwargs["device"].type == "cuda" else current.place or where
            if where == "cuda":
                counts_up = facts.name == "arange" and all(isinstance(one, int) for one in args)
                dtype = kwargs.get("dtype") or (inputs[0].dtype if inputs else torch.long if counts_up else None)
                kwargs["device"] = backing_device(dtype)
        written = list(tensors_in(*(args[at] if at < len(args) else kwargs.get(name) for at, name in facts.writes)))
        if "cuda" in places and not (facts.free or makes):
            _check(func, facts, args, kwargs, inputs, written)
        if not options.values and not makes and where != "meta" and any(one.is_meta for one in inputs):
            result = _shapes_only(func, facts, args, kwargs, written)
        else:
            function = STAND_INS.get(func, func) if where == "cuda" else func
            if where == "cuda" and current.graph:
                current.graph.keep(written)
            result = function(*args, **kwargs)
        if not written:
            for one in tensors_in(result):
                mark(one, where)
        if where == "cuda" and not facts.free and facts.name != "_local_scalar_dense":
            note_launch(facts.name, STAND_INS.get(func, func), args, kwargs, None if written else result)
        return result
