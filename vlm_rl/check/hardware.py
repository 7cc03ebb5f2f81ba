"""The memory that a job needs, against what this machine has."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from vlm_rl.job.memory import estimate, frozen_bytes
from vlm_rl.models.loading import ModelLoader
from vlm_rl.settings import Settings

_ROOM = 0.75  # the rest is for the sampler's cache, the images and the allocator
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def describe_memory(loader: ModelLoader, settings: Settings, ranks: int, others: Iterable[ModelLoader] = ()) -> str:
    """Never an error: the figures are rough, and the job may be meant for another machine."""
    parts = estimate(loader.family.files.config, settings, ranks, loader.dtype)
    if frozen := sum(frozen_bytes(other.family.files.config, other.dtype) for other in others):
        parts["views' models"] = frozen
    needed = sum(parts.values())
    lines = [f"Memory on each of {ranks} rank(s), estimated for {loader.dtype}:"]
    lines += [f"  {part:<16}{size_of(amount):>11}" for part, amount in [*parts.items(), ("total", needed)]]
    if loader.device.type == "cuda":
        available = torch.cuda.get_device_properties(loader.device).total_memory
        lines.append(f"  This machine has {torch.cuda.device_count()} GPU(s) of {size_of(available)}.")
        if settings.nproc > torch.cuda.device_count():
            lines.append(f"  Warning: nproc={settings.nproc} needs as many GPUs.")
    else:
        available = host_memory() // settings.nproc
        hint = " For a GPU's figures, add model.dtype=bfloat16." if loader.dtype == "float32" else ""
        lines.append(f"  No GPU is in use, and the host has {size_of(available)} for each rank.{hint}")
    if needed > _ROOM * available:
        verdict = "does not fit" if needed > available else "leaves little room for sampling"
        lines.append(f"  Warning: this {verdict} here. Try:")
        lines += [f"    {remedy}" for remedy in _remedies(parts, settings, loader.device.type == "cuda")]
    return "\n".join(lines)


def host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _remedies(parts: dict[str, int], settings: Settings, on_gpu: bool) -> list[str]:
    model, backend = settings.model, settings.backend
    large_activations = parts.get("activations", 0) > 0.1 * sum(parts.values())
    remedies = {
        "model.lora.rank=16, which needs almost no gradients, optimiser or reference": not model.lora.rank,
        "model.freeze_vision=true": not model.freeze_vision,
        "backend.gradient_checkpointing=true": large_activations and not backend.gradient_checkpointing,
        "a lower backend.max_tokens_per_pack": large_activations,
        "algorithm.kl_coef=0, which needs no reference": "reference" in parts,
        "more GPUs (nproc), which share the gradients and the optimiser": on_gpu,
        "backend.cpu_offload=true": on_gpu and backend.name == "fsdp" and not backend.cpu_offload,
        "a higher backend.tensor_parallel or backend.pipeline_parallel": on_gpu and backend.name == "megatron",
        "a smaller model": True,
    }
    return [remedy for remedy, helps in remedies.items() if helps]


def size_of(amount: int) -> str:
    return f"{amount / 2**30:,.1f} GiB" if amount >= 2**30 else f"{amount / 2**20:,.1f} MiB"
