"""Stands in for SGLang's compiled kernels, which need a GPU or AMX. It replaces none of a model's arithmetic."""

import numpy as np
import torch


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)
    return _missing


def _missing(*arguments, **keywords):
    raise NotImplementedError("SGLang called a compiled kernel, and this environment has none")


def _seeded_noise(seeds, positions, columns):
    """Like the real hash, uniform and a function of seed and position alone."""
    generators = map(np.random.default_rng, zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(np.stack([each.integers(1 << 32, size=len(columns)) for each in generators]))


_library = torch.library.Library("sgl_kernel", "FRAGMENT")
_library.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_library.impl("murmur_hash32_cpu", _seeded_noise, "CPU")
# Looked up, but never called, by a model that the Qwen-VL processor imports.
for _name in ("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate", "qkvzba_split_reshape_cat_contiguous"):
    _library.define(f"fused_{_name}_cpu() -> ()")


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords)


# LoRA pins memory, and memory release asks for the accelerator. A CPU has neither.
for _name in ("tensor", "zeros", "empty"):
    setattr(torch, _name, _unpinned(getattr(torch, _name)))
torch.Tensor.pin_memory = lambda tensor: tensor
torch.get_device_module = lambda device=None: torch.cpu
