"""Estimates a job's peak memory in each phase, its host memory and its disk space. No weights are read."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from vlm_rl.check.plan.job import Job, MemoryUse, count_trained, largest
from vlm_rl.check.plan.sampling import sampling_memory, server_shortfall
from vlm_rl.check.plan.update import update_memory
from vlm_rl.job.memory import count, moment_bytes
from vlm_rl.models.families import pixel_cache

PHASES = ("start-up", "sampling", "update")
_MIXED_UPDATE = "update, mixed lengths"
USABLE_FRACTION = 0.9  # of a device's memory. The rest is for the CUDA context, NCCL and the allocator
_RANKS_PER_MACHINE = 8  # at most
_PROCESS_BYTES = 2 << 30  # of Python, torch and CUDA's libraries, on the host


@dataclass(frozen=True)
class Plan:
    job: Job

    @cached_property
    def phases(self) -> dict[str, MemoryUse]:
        """The peak memory of the most loaded rank in each of `PHASES`, if every episode has the maximum length.

        Shorter episodes can need more, since they fill a pack better, and the engine may then keep its cache.
        """
        job = self.job
        usage = self._start_up(), job.resident() | sampling_memory(job), update_memory(job)
        return dict(zip(PHASES, usage, strict=True)) | {_MIXED_UPDATE: update_memory(job, mixed=True)}

    @property
    def peaks(self) -> dict[str, float]:
        return {phase: sum(usage.values()) for phase, usage in self.phases.items()}

    @property
    def peak(self) -> float:
        return max(self.peaks.values())

    @property
    def peak_phase(self) -> str:
        return max(self.peaks, key=self.peaks.__getitem__)

    def fits(self, device_bytes: int) -> bool:
        return self.peak <= USABLE_FRACTION * device_bytes and not server_shortfall(self.job)

    @property
    def local_ranks(self) -> int:
        return min(self.job.ranks, _RANKS_PER_MACHINE)

    @property
    def host(self) -> MemoryUse:
        """The first machine's host memory. Loading and saving never overlap, so only the larger of the two counts."""
        job, rollout, local = self.job, self.job.settings.rollout, self.local_ranks
        rows = max(2 * job.own_groups, job.evaluation_rows) + rollout.max_staleness * job.own_groups
        decoded = rows * job.episode.decoded_bytes
        preprocessed = min(1.5 * decoded, pixel_cache.MAX_BYTES)  # six bytes a pixel for Qwen, against four
        usage: MemoryUse = {
            "processes": local * _PROCESS_BYTES,
            "images": local * (decoded + preprocessed),
            "image features": local * job.host_features,
            "offloaded state": local * job.state().get("offloaded", 0),
        }
        if not job.is_embedded and rollout.shares_gpus and job.settings.model.lora.rank:
            servers = rollout.replicas or max(local // rollout.tensor_parallel, 1)
            usage["sleeping servers' weights"] = servers * job.model_bytes
        # Weights that are quantized go from their memory-mapped file to the device.
        loading = (job.model_bytes - job.size * count(job.model.quantized)) * (local if job.is_embedded else 1)
        moments = moment_bytes(job.model, job.settings)
        saving = max(moments, 4 * count(job.model.trained)) * local / job.ranks  # each rank assembles a file in memory
        return usage | ({"writing a checkpoint": saving} if saving > loading else {"loading the model": loading})

    @property
    def disk(self) -> MemoryUse:
        job, trainer = self.job, self.job.settings.trainer
        kept = trainer.keep_checkpoints + 2  # with the best, and the one being written
        if trainer.keep_checkpoints < 0:
            kept = math.ceil(trainer.total_steps / (trainer.checkpoint_interval or trainer.total_steps))
        kept = kept if trainer.epochs else min(kept, trainer.total_steps)
        published = getattr(job.family.files.config, "dtype", None)
        size = published.itemsize if isinstance(published, torch.dtype) else 2
        return {
            "the base model": size * job.model_bytes / job.size,
            f"{kept} checkpoint(s)": kept * (4 * count(job.model.trained) + moment_bytes(job.model, job.settings)),
            "the warm start's weights": 4 * count(job.model.trained) * bool(trainer.sft_steps),
            "weights for the servers": job.model_bytes if job.settings.rollout.sync == "disk" else 0,
        }

    def _start_up(self) -> MemoryUse:
        """The memory before any server starts. FSDP loads one whole unit at a time, and then shards it."""
        job = self.job
        usage = job.resident() | {"optimiser": 0, "image features": 0}
        if job.is_megatron:
            masters = job.state()["optimiser"] / 3 if job.size < 4 else 0
            reading = job.size * largest(job.model.weights) - masters - usage["gradients"]  # before those two exist
            return usage | {"optimiser": masters, "loading": max(reading, 0)}
        unit = max(job.units, key=count)
        whole = job.size * count(unit) + (4 - job.size) * count_trained(unit)
        received = 0 if job.is_embedded else job.size * largest(unit)
        offloaded = whole * job.share if job.settings.backend.cpu_offload else 0
        return usage | {"loading": whole + max(received, offloaded)}
