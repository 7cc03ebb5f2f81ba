"""A function mode that tells Python what it would see on a GPU, and turns moves between devices into copies."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.state import (
    CPU,
    CUDA,
    META,
    current,
    note_wait,
    options,
    place,
    refuse,
    storage_of,
    tensors_in,
)

_ANSWERS = {
    Tensor.device.__get__: {"cuda": CUDA, "cpu": CPU, "meta": META}.get,
    Tensor.is_cuda.__get__: "cuda".__eq__,
    Tensor.is_cpu.__get__: "cpu".__eq__,
    Tensor.is_meta.__get__: "meta".__eq__,
    Tensor.get_device: lambda where: 0 if where == "cuda" else -1,
}
_UNTOUCHED = {torch.device, torch._C._nn._parse_to, Tensor.untyped_storage, Tensor.dim, Tensor.size, Tensor.__len__}
_UNTOUCHED |= {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.__hash__}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_FROM_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


@contextmanager
def _creating_on(where):
    before, current.place = current.place, where
    try:
        yield
    finally:
        current.place = before


def _move(tensor, where, dtype=None, non_blocking=False, copy=False, memory_format=None):
    keywords = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
    if where == place(tensor) or where is None:
        with _creating_on(place(tensor)):
            return tensor.to(copy=copy, **keywords)
    if where == "cuda" and not non_blocking:
        note_wait("upload", "a copy from the host")
    if where == "cpu" and place(tensor) == "cuda" and not non_blocking:
        note_wait("sync", "a copy to the host")
    with _creating_on(("move", where)):
        return tensor.to(copy=True, **keywords)


def _pinned(tensor):
    storage_of(tensor).simulated_pinned = True
    return tensor


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    """For meta tensors torch would take its plain kernel, and hold a matrix of scores that no GPU holds."""
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout_p, is_causal, scale=scale)[0]


class PythonView(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _UNTOUCHED:
            return func(*args, **kwargs)
        if func in _ANSWERS:
            return _ANSWERS[func](place(args[0]))
        if func in _BACKWARD:  # hooks, custom functions and recomputation must see the device too
            with _creating_on(place(next(tensors_in(*args)))), self:
                return redispatch_function(func, types, args, kwargs)
        if func is Tensor.to:
            rest, copy = list(args[1:]), kwargs.pop("copy", False)
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*rest, **kwargs)
            where = place(rest[0]) if rest and isinstance(rest[0], Tensor) else device and device.type
            return _move(args[0], where, dtype, non_blocking, copy, layout)
        if func in (Tensor.cpu, Tensor.cuda):
            return _move(args[0], func.__name__)
        if func is Tensor.type_as:
            return _move(args[0], place(args[1]), args[1].dtype)
        if func is Tensor.pin_memory:  # FSDP's offloading silently stops training if is_pinned then says no
            with _creating_on("cpu"):
                return _pinned(args[0].clone())
        if func is Tensor.is_pinned:
            return hasattr(storage_of(args[0]), "simulated_pinned")
        if func is Tensor.type and len(args) == 1 and not kwargs and place(args[0]) == "cuda":
            return f"torch.cuda.{func(*args).rpartition('.')[2]}"
        places = {place(one) for one in tensors_in(*args, *kwargs.values())}
        if "cuda" in places:
            if func in (Tensor.numpy, Tensor.__array__):
                refuse("can't convert a cuda tensor to numpy")
            if func is Tensor.tolist:
                return _move(args[0].detach(), "cpu").tolist()
            if func is Tensor.__deepcopy__ and type(args[0]) is Tensor:
                return args[1].setdefault(id(args[0]), args[0].detach().clone().requires_grad_(args[0].requires_grad))
            if func is Tensor.__reduce_ex__:
                refuse("a cuda tensor is pickled, and would arrive on the sender's GPU")
            if func is F.scaled_dot_product_attention and options.card == "T4" and args[0].shape[1] != args[1].shape[1]:
                refuse("no fused attention kernel of a T4 takes shared heads, so all scores would be held")
            if func is F.scaled_dot_product_attention and not options.values:
                func = _fused_attention
        where = "cuda" if "cuda" in places else "meta" if "meta" in places else "cpu"
        if kwargs.get("device") is not None:
            where = "cuda" if isinstance(kwargs["device"], int) else torch.device(kwargs["device"]).type
        if kwargs.get("pin_memory"):
            with _creating_on("cpu"):
                return _pinned(func(*args, **{**kwargs, "pin_memory": False}))
        if where == "cuda":
            if kwargs.get("generator") is not None:
                refuse("Expected a 'cuda' device type for generator but found 'cpu'")
            if func in _FROM_DATA:
                if func is Tensor.new_tensor:
                    func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, **kwargs}
                if isinstance(args[0], Tensor):
                    return _move(args[0], "cuda", kwargs.get("dtype"))
                args = args if options.values else tree_map_only(Tensor, lambda one: 0.0 if one.is_meta else one, args)
                with _creating_on("cpu"):
                    return _move(func(*args, **{**kwargs, "device": CPU}), "cuda")
            if "device" in kwargs:
                kwargs = {**kwargs, "device": CPU}
        with _creating_on(where):
            return func(*args, **kwargs)
