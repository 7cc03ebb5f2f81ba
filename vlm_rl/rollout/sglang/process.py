"""The command line and environment of an SGLang server that the run starts."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.families.smolvlm import SmolVLM
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.server.process import (
    GRAPHED_SEQUENCES,
    LaunchedProcess,
    as_arguments,
    cache_tokens,
    inherited_environment,
    memory_fraction,
)
from vlm_rl.rollout.server.weights import fused_lora_targets
from vlm_rl.rollout.sglang.client import Client
from vlm_rl.settings import Settings

_CONTEXT_MARGIN = 16  # SGLang reserves the last few tokens of its context


def server_arguments(settings: Settings, source: ModelSource, text_config: Any, gpu: int | None) -> list[str]:
    """`gpu` is the index of the server's first GPU, or None on a CPU."""
    rollout = settings.rollout
    context = settings.sampling.episode_limit(text_config.max_position_embeddings)
    flags: dict[str, Any] = {
        "model-path": source.base,
        "revision": source.revision,
        "dtype": source.dtype,
        "load-format": "dummy",  # the trainer sends the weights, so a checkpoint's layout on disk does not matter
        "tp-size": rollout.tensor_parallel,
        "context-length": context + _CONTEXT_MARGIN,
        "mm-process-config": json.dumps({"image": {"do_resize": False}}),  # the trainer has done it
        "image-processor-backend": "pil",  # the other one takes GPU memory that is never released
        "mm-preprocess-cache-size-mb": 512,  # a group's requests all carry the same images
        "disable-prefill-cuda-graph": not rollout.cuda_graphs,
        "disable-decode-cuda-graph": not rollout.cuda_graphs,
        "skip-server-warmup": True,
        "sleep-on-idle": True,
        "log-level": "warning",
    }
    if rollout.kv_cache_mb or gpu is None:
        flags["max-total-tokens"] = cache_tokens(rollout, text_config, source.dtype)
    if source.lora.rank:
        flags |= {"enable-lora": True, "max-lora-rank": source.lora.rank, "max-loras-per-batch": 2}
        flags["lora-target-modules"] = fused_lora_targets(text_config)
    if gpu is None:
        flags |= {"device": "cpu", "attention-backend": "torch_native", "max-running-requests": 128}
        flags["lora-backend"] = "torch_native" if source.lora.rank else None
    else:
        flags["base-gpu-id"] = gpu
        flags["mem-fraction-static"] = memory_fraction(rollout)
        flags["cuda-graph-max-bs-decode"] = GRAPHED_SEQUENCES if rollout.cuda_graphs else None
        flags["prefill-decode-interval"] = 0  # a batch arrives all at once, and nobody waits for a first token
        flags["enable-memory-saver"] = rollout.shares_gpus
        # Under LoRA, released weights wait in the host's memory. In full training most would only be overwritten.
        flags["enable-weights-cpu-backup"] = rollout.shares_gpus and source.lora.rank > 0
    return as_arguments(flags) + rollout.server_args


def server_environment(
    family: ModelFamily, on_gpu: bool, tensor_parallel: int = 1, shares_gpus: bool = False
) -> dict[str, str]:
    environment = inherited_environment(on_gpu) | {"SGLANG_HOST_IP": "127.0.0.1"}
    environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if on_gpu and shares_gpus:
        environment.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")  # graphs are released with the rest
        environment.setdefault("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")  # pipeline stages differ in size
        environment.setdefault("TMS_RETAIN_CPU_BACKUP", "1")  # a backup's memory is pinned once
    if not on_gpu:
        environment |= {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    if not on_gpu and tensor_parallel > 1:  # SGLang would want a NUMA node for each rank
        cores = sorted(os.sched_getaffinity(0))
        shares = (",".join(map(str, cores[rank::tensor_parallel] or cores)) for rank in range(tensor_parallel))
        environment.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(shares))
    if isinstance(family, SmolVLM):
        environment["SGLANG_EXTERNAL_MM_MODEL_ARCH"] = family.files.config.architectures[0]
        for kind in ("MODEL", "MM_PROCESSOR"):
            environment[f"SGLANG_EXTERNAL_{kind}_PACKAGE"] = "vlm_rl_plugin"
    return environment


class ServerProcess(LaunchedProcess):
    module, plugins = "vlm_rl_sglang", Path(__file__).with_name("server_side")
    _rendezvous: Path | None = None

    @property
    def loses_weights_asleep(self) -> bool:
        return "--enable-memory-saver" in self.arguments and "--enable-weights-cpu-backup" not in self.arguments

    def _variables(self, key: str) -> dict[str, str]:
        # Through a file, because SGLang's rendezvous port would listen on every interface.
        self._rendezvous = self.log.with_name(f".rendezvous_{uuid.uuid4().hex}").absolute()
        return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._rendezvous}", Client.key_variable: key}

    def stop(self) -> None:
        super().stop()
        if self._rendezvous:
            self._rendezvous.unlink(missing_ok=True)
