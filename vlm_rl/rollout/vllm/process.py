"""The command line and environment of a vLLM server that the run starts."""

import json
from pathlib import Path
from typing import Any

from vlm_rl.errors import UserError
from vlm_rl.models.policy import Policy
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.server.process import (
    GRAPHED_SEQUENCES,
    LaunchedProcess,
    as_arguments,
    cache_tokens,
    inherited_environment,
    memory_fraction,
    token_bytes,
)
from vlm_rl.rollout.vllm.client import Client
from vlm_rl.rollout.vllm.families import family_flags, lora_targets, max_sequences
from vlm_rl.settings import Settings

EXTENSION = "vlm_rl_vllm.WeightReceiver"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def lora_capacity(rank: int) -> int:
    """Return the smallest --max-lora-rank that vLLM accepts and that is at least `rank`."""
    if rank > _LORA_RANKS[-1]:
        raise UserError(f"vLLM cannot load an adapter of rank {rank}: set model.lora.rank to {_LORA_RANKS[-1]} or less")
    return min(one for one in _LORA_RANKS if one >= rank)


def server_arguments(settings: Settings, source: ModelSource, policy: Policy, gpu: int | None) -> list[str]:
    """`gpu` is the index of the server's first GPU, or None on a CPU."""
    rollout, text_config, size = settings.rollout, policy.family.text_config, settings.rollout.tensor_parallel
    flags: dict[str, Any] = {
        "revision": source.revision,
        "dtype": source.dtype,
        "load-format": "dummy",  # the trainer sends the weights, so a checkpoint's layout on disk does not matter
        "tensor-parallel-size": size,
        "distributed-executor-backend": "mp" if size > 1 else "uni",
        "max-model-len": settings.sampling.max_episode_tokens or "auto",  # the model's, or else what the cache holds
        "logprobs-mode": "processed_logprobs",  # after the bias and the temperature
        "generation-config": "vllm",  # and not the model's own top-k and penalties
        "worker-extension-cls": EXTENSION,
        "middleware": "vlm_rl_vllm.RequireKey",
        "enforce-eager": gpu is None or not rollout.cuda_graphs,
        "disable-uvicorn-access-log": True,
        "disable-log-stats": True,
        **family_flags(policy, source.dtype, on_gpu=gpu is not None),
    }
    if rollout.kv_cache_mb or gpu is None:
        tokens = cache_tokens(rollout, text_config, source.dtype)
        flags["kv-cache-memory-bytes"] = tokens * token_bytes(text_config, source.dtype)
    if source.lora.rank:
        flags |= {"enable-lora": True, "max-lora-rank": lora_capacity(source.lora.rank)}
        flags["lora-target-modules"] = lora_targets(text_config, gpu)
    if gpu is None:
        flags["compilation-config"] = json.dumps({"custom_ops": ["none"]})
        flags["gpu-memory-utilization"] = 0.01  # it would want this share of the host's memory free, and use none
    else:
        flags["device-ids"] = ",".join(map(str, range(gpu, gpu + size)))
        flags["gpu-memory-utilization"] = share = memory_fraction(rollout) or 0.9  # its 1 leaves no room for a bucket
        flags["max-num-seqs"] = max_sequences(policy, rollout, gpu, share)
        flags["max-cudagraph-capture-size"] = GRAPHED_SEQUENCES if rollout.cuda_graphs else None
        flags["enable-sleep-mode"] = rollout.shares_gpus
    return ["serve", source.base, *as_arguments(flags), *rollout.server_args]


def server_environment(on_gpu: bool) -> dict[str, str]:
    environment = inherited_environment(on_gpu) | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    environment["VLLM_RELOAD_MODE"] = "layerwise"  # the other mode wants every weight in every update
    environment.setdefault("VLLM_MAX_STOP_STRINGS", "1024")
    if not on_gpu:
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # if it is empty, vLLM expects a GPU later and keeps Triton
        environment.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return environment


class ServerProcess(LaunchedProcess):
    module, plugins = "vllm.entrypoints.cli.main", Path(__file__).with_name("server_side")

    @property
    def loses_weights_asleep(self) -> bool:
        """With LoRA, the weights are offloaded to host memory. In full training most are sent again anyway."""
        return "--enable-sleep-mode" in self.arguments and "--enable-lora" not in self.arguments

    def _variables(self, key: str) -> dict[str, str]:
        return {Client.key_variable: key}
