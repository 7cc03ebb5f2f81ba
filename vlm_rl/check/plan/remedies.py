"""Finds overrides that make a job fit in memory. Each suggestion is estimated and validated before it is shown."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

from vlm_rl.check.plan import Plan
from vlm_rl.check.plan.job import Job
from vlm_rl.check.plan.sampling import cache_limit, min_server_share
from vlm_rl.config.validation import validate
from vlm_rl.errors import UserError
from vlm_rl.job.precision import check_training
from vlm_rl.models.families.base import FastFamily
from vlm_rl.models.precision import has_experts
from vlm_rl.rollout.server.process import memory_fraction

Overrides = dict[str, Any]

_MAX_RANKS = 128
_GROUPS = {"rollout.name": "rollout"}  # chosen on the command line by a config group
_SLOWER = "slower, with the same result"


class Remedy(NamedTuple):
    overrides: Overrides
    cost: str
    plan: Plan

    @property
    def command_line(self) -> str:
        """The overrides as they are typed on the command line."""
        return " ".join(f"{_GROUPS.get(key, key)}={str(value).lower()}" for key, value in self.overrides.items())


def remedies(job: Job, device_bytes: int) -> list[Remedy]:
    """Return one remedy that only costs speed, if there is one. Otherwise return one of each kind that fits."""
    found = []
    for cost, ladder in _kinds(job):
        attempts = (_fitted(job, base, cost, device_bytes) for base in ladder)
        if remedy := next(filter(None, attempts), None):
            if remedy.cost == _SLOWER:
                return [remedy]
            found.append(remedy)
    return found


def smallest(job: Job) -> Remedy:
    """Return the smallest job on the same hardware: the fewest trainable weights, and every memory saving."""
    lora, frozen = _fewer_weights(job)
    overrides = reduce(or_, _savings(job), lora | frozen | _four_bits(job))
    return Remedy(overrides, "too large even so", _planned(job, overrides) or Plan(job))


def _fewer_weights(job: Job) -> tuple[Overrides, Overrides]:
    model = job.settings.model
    frozen: Overrides = {} if model.freeze_vision else {"model.freeze_vision": True}
    frozen |= {"model.lora.vision": False} if model.lora.vision else {}
    return {} if model.lora.rank else {"model.lora.rank": 16}, frozen


def _four_bits(job: Job) -> Overrides:
    is_possible = job.is_embedded and not job.is_megatron and not has_experts(job.family.text_config)
    return (
        {"model.quantization": "nf4"} if job.gpu_bytes and is_possible and not job.settings.model.quantization else {}
    )


def _kinds(job: Job) -> Iterator[tuple[str, list[Overrides]]]:
    """Yield each kind of change with its options, the mildest first."""
    backend = job.settings.backend
    yield _SLOWER, [{}]
    offload: Overrides = {"backend.cpu_offload": True}
    if job.gpu_bytes and not job.is_megatron and not backend.cpu_offload:
        yield "the same result, with the training state in the host's memory", [offload]
    lora, frozen = _fewer_weights(job)
    rate = "; adapters need about ten times the learning rate" if lora else ""
    if lora or frozen:
        yield f"fewer weights train{rate}", [lora, lora | frozen]
    if job.gpu_bytes and lora:
        yield "the optimiser's state in 8 bits", [{"optim.name": "adamw_8bit"}]
    if four_bits := _four_bits(job):
        yield f"a 4-bit decoder, which is a little less accurate{rate}", [lora | four_bits, lora | four_bits | frozen]
    if job.gpu_bytes:
        counts = [job.ranks << doublings for doublings in range(1, 8) if job.ranks << doublings <= _MAX_RANKS]
        yield "more GPUs", [{"nproc": ranks} | engine for ranks in counts for engine in _engines(job, ranks)]


def _engines(job: Job, ranks: int) -> Iterator[Overrides]:
    """Yield the job's own inference engine, and then servers with more and more tensor parallelism."""
    yield {}
    rollout, family = job.settings.rollout, job.family
    if rollout.urls or not isinstance(family, FastFamily) or (family.sglang_refusal and family.vllm_refusal):
        return
    server: Overrides = {"rollout.name": "vllm" if family.sglang_refusal else "sglang"} if job.is_embedded else {}
    yield server
    for size in (2, 4, 8):
        if rollout.tensor_parallel < size <= ranks and family.text_config.num_attention_heads % size == 0:
            yield server | {"rollout.tensor_parallel": size}


def _savings(job: Job) -> list[Overrides]:
    """Return the memory savings that do not change the result, the cheapest first."""
    settings, rollout, pack = job.settings, job.settings.rollout, job.settings.backend.max_tokens_per_pack
    # A server gets the largest share that it can, and never one that is too small for it.
    least, own = min_server_share(job), memory_fraction(rollout) or 0
    shares = [tenths / 10 for tenths in range(8, 0, -1) if least <= tenths / 10 and (tenths / 10 < own or own < least)]
    steps: list[Overrides] = (
        [] if settings.backend.gradient_checkpointing else [{"backend.gradient_checkpointing": True}]
    )
    for level in range(8):
        if pack >> (level + 1) >= 512:
            steps.append({"backend.max_tokens_per_pack": pack >> (level + 1)})
        if job.is_embedded and 512 <= (cache := 16384 >> level) < cache_limit(job) >> 20:
            steps.append({"rollout.kv_cache_mb": cache})
        if least and rollout.shares_gpus:
            steps += [{"rollout.memory_fraction": share} for share in shares[level : level + 1]]
    return [*steps, {"model.vision_cache_mb": 256}] if settings.model.vision_cache_mb > 256 else steps


def _fitted(job: Job, base: Overrides, cost: str, device_bytes: int) -> Remedy | None:
    """Add to `base` as few savings as it needs to fit. Return None if it cannot fit."""

    def fitting(overrides: Overrides) -> Plan | None:
        return plan if (plan := _planned(job, overrides)) and plan.fits(device_bytes) else None

    if not (start := _planned(job, base)):
        return None
    ladder = list(accumulate(_savings(start.job), or_, initial=Overrides()))
    if not fitting(base | ladder[-1]):
        return None
    savings, plan = next((one, plan) for one in ladder if (plan := fitting(base | one)))
    for key in list(savings):
        fewer = {other: value for other, value in savings.items() if other != key}
        if simpler := fitting(base | fewer):
            savings, plan = fewer, simpler
    return Remedy(base | savings, cost, plan)


def _planned(job: Job, overrides: Overrides) -> Plan | None:
    settings, ranks = job.settings, overrides.get("nproc", job.ranks)
    for key, value in overrides.items():
        settings = _with(settings, key.split("."), value)
    try:
        validate(settings)
        check_training(settings, ranks, job.dtype)
        settings.backend.check_ranks(ranks)
    except UserError:
        return None
    return Plan(replace(job, settings=settings, ranks=ranks))


def _with(section: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    return replace(section, **{name: _with(getattr(section, name), rest, value) if rest else value})
