"""A server that the run starts: its command line, its environment and its life."""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_rl.models.families.base import ModelFamily, kv_shape
from vlm_rl.models.families.smolvlm import SmolVLM
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.sglang.client import ServerError
from vlm_rl.settings import Settings

_SERVE = Path(__file__).with_name("server_side") / "serve.py"
_CONTEXT_MARGIN = 16  # SGLang keeps the last few places of its context to itself
_CPU_CACHE_MB, _CPU_CACHE_TOKENS = 4096, 1 << 17
_GRAPHED_SEQUENCES = 512
# A server is no rank of the trainer's job, and memory release needs torch's default allocator.
_TRAINER_ONLY = ("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "PYTORCH_CUDA_ALLOC")


def server_arguments(settings: Settings, source: ModelSource, text_config: Any, gpu: int | None) -> list[str]:
    """`gpu` is the server's first, or None on a CPU."""
    rollout = settings.rollout
    context = settings.sampling.max_episode_tokens or text_config.max_position_embeddings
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
        numbers = 2 * math.prod(kv_shape(text_config))
        tokens = ((rollout.kv_cache_mb or _CPU_CACHE_MB) << 20) // (numbers * (4 if source.dtype == "float32" else 2))
        flags["max-total-tokens"] = tokens if rollout.kv_cache_mb else min(tokens, _CPU_CACHE_TOKENS)
    if source.lora.rank:
        flags |= {"enable-lora": True, "max-lora-rank": source.lora.rank, "max-loras-per-batch": 2}
        flags["lora-target-modules"] = ["qkv_proj", "o_proj"]
        if not getattr(text_config, "num_experts", 0):
            flags["lora-target-modules"] += ["gate_up_proj", "down_proj"]
    if gpu is None:
        flags |= {"device": "cpu", "attention-backend": "torch_native", "max-running-requests": 128}
        flags["lora-backend"] = "torch_native" if source.lora.rank else None
    else:
        flags["base-gpu-id"] = gpu
        flags["mem-fraction-static"] = rollout.memory_fraction or (0.5 if rollout.shares_gpus else None)
        flags["cuda-graph-max-bs-decode"] = _GRAPHED_SEQUENCES if rollout.cuda_graphs else None
        flags["prefill-decode-interval"] = 0  # a batch arrives all at once, and nobody waits for a first token
        flags["enable-memory-saver"] = rollout.shares_gpus
        # Under LoRA, released weights wait in the host's memory. In full training most would only be overwritten.
        flags["enable-weights-cpu-backup"] = rollout.shares_gpus and source.lora.rank > 0
    arguments = []
    for flag, value in flags.items():
        if value is not None and value is not False:
            arguments += [f"--{flag}", *([] if value is True else value if isinstance(value, list) else [str(value)])]
    return arguments + rollout.server_args


def server_environment(
    family: ModelFamily, on_gpu: bool, tensor_parallel: int = 1, shares_gpus: bool = False
) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_TRAINER_ONLY)}
    environment.pop("PYTORCH_ALLOC_CONF", None)
    environment |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if on_gpu and shares_gpus:
        environment.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")  # graphs are released with the rest
        environment.setdefault("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")  # pipeline stages differ in size
        environment.setdefault("TMS_RETAIN_CPU_BACKUP", "1")  # a backup's memory is pinned once
    if not on_gpu:
        environment |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    if not on_gpu and tensor_parallel > 1:  # SGLang would want a NUMA node for each rank
        cores = sorted(os.sched_getaffinity(0))
        shares = (",".join(map(str, cores[rank::tensor_parallel] or cores)) for rank in range(tensor_parallel))
        environment.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(shares))
    if isinstance(family, SmolVLM):
        environment["SGLANG_EXTERNAL_MM_MODEL_ARCH"] = family.files.config.architectures[0]
        for kind in ("MODEL", "MM_PROCESSOR"):
            environment[f"SGLANG_EXTERNAL_{kind}_PACKAGE"] = "vlm_rl_plugin"
    return environment


@dataclass
class ServerProcess:
    python: str
    arguments: list[str]
    environment: dict[str, str]
    log: Path
    _process: subprocess.Popen | None = None

    @property
    def loses_weights_asleep(self) -> bool:
        return "--enable-memory-saver" in self.arguments and "--enable-weights-cpu-backup" not in self.arguments

    def start(self, key: str) -> str:
        """Returns its URL at once. It answers there when it is ready."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        # Through a file, because SGLang's rendezvous port would listen on every interface.
        self._rendezvous = self.log.with_name(f".rendezvous_{uuid.uuid4().hex}").absolute()
        own = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._rendezvous}", "SGLANG_ADMIN_API_KEY": key}
        # SGLang compiles kernels with a bare `ninja`, which lies beside the interpreter, not beside its link's target.
        programs = Path(shutil.which(self.python) or self.python).absolute().parent
        own["PATH"] = os.pathsep.join([str(programs), self.environment.get("PATH", os.defpath)])
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [self.python, _SERVE, str(os.getpid()), *self.arguments, "--host", "127.0.0.1", "--port", str(port)],
                env=self.environment | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C reaches the trainer alone, and one signal its whole tree
            )
        return f"http://127.0.0.1:{port}"

    def check_running(self) -> None:
        if self._process and self._process.poll() is not None:
            raise ServerError(f"it exited with code {self._process.returncode}")

    def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            self._rendezvous.unlink(missing_ok=True)

    def last_lines(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-20:]
        return "\n    ".join([f"The end of {self.log}:", *(line[:300] for line in lines)])
