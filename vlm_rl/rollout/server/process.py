"""Starts and stops a server process, and builds the arguments and environment that all servers share."""

import math
import os
import re
import shutil
import signal
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from vlm_rl.models.families.base import kv_shape
from vlm_rl.rollout.server.client import ServerError
from vlm_rl.settings import RolloutSettings

GRAPHED_SEQUENCES = 512
SERVER_WORK_SHARE = 0.1  # of its GPU: a server's activations and graphs, and a cache that is worth having
_WATCHDOG = Path(__file__).with_name("watchdog.py")
_CPU_CACHE_MB, _CPU_CACHE_TOKENS = 4096, 1 << 17
# A server is not a rank of the training job, and it can only release memory with torch's default allocator.
_TRAINER_ONLY = ("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_")
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """True gives a flag without a value. None and False leave the flag out."""
    arguments = []
    for flag, value in flags.items():
        if value is not None and value is not False:
            arguments += [f"--{flag}", *([] if value is True else value if isinstance(value, list) else [str(value)])]
    return arguments


def memory_fraction(settings: RolloutSettings) -> float | None:
    return settings.memory_fraction or (0.5 if settings.shares_gpus else None)


def token_bytes(text_config: Any, dtype: str) -> int:
    """The bytes of one token's keys and values in all layers."""
    return 2 * math.prod(kv_shape(text_config)) * (4 if dtype == "float32" else 2)


def cache_tokens(settings: RolloutSettings, text_config: Any, dtype: str) -> int:
    """The size of the KV cache in tokens. It is used on a CPU, and whenever `kv_cache_mb` is set."""
    tokens = ((settings.kv_cache_mb or _CPU_CACHE_MB) << 20) // token_bytes(text_config, dtype)
    return tokens if settings.kv_cache_mb else min(tokens, _CPU_CACHE_TOKENS)


def inherited_environment(on_gpu: bool) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith((*_TRAINER_ONLY, *_ALLOCATOR))}
    on_cpu = {} if on_gpu else {"TORCHDYNAMO_DISABLE": "1"}
    return {"NCCL_SOCKET_IFNAME": "lo"} | kept | {"GLOO_SOCKET_IFNAME": "lo"} | on_cpu


@dataclass
class LaunchedProcess(ABC):
    module: ClassVar[str]  # the module that the server's interpreter runs
    plugins: ClassVar[Path]  # our folder that is added to its PYTHONPATH

    python: str
    arguments: list[str]
    environment: dict[str, str]
    log: Path
    _process: subprocess.Popen | None = None

    @property
    @abstractmethod
    def loses_weights_asleep(self) -> bool: ...

    @abstractmethod
    def _variables(self, key: str) -> dict[str, str]:
        """Return the environment variables that change at each start."""

    def start(self, key: str) -> str:
        """Start the server and return its URL, without waiting for it to be ready."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        environment = self.environment | self._variables(key)
        # Kernels are compiled with a bare `ninja`, which lies beside the interpreter, not beside its link's target.
        programs = Path(shutil.which(self.python) or self.python).absolute().parent
        environment["PATH"] = os.pathsep.join([str(programs), environment.get("PATH", os.defpath)])
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.plugins), environment.get("PYTHONPATH")]))
        command = [self.python, str(_WATCHDOG), str(os.getpid()), self.module, *self.arguments]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env=environment,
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

    def last_lines(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        # A worker's error is followed by the tracebacks of the processes that waited for it.
        earlier_errors = [line for line in lines[-200:-20] if re.search(r"(^|[])] +)[\w.]+Error: ", line)][-3:]
        shown = [*earlier_errors, *["..."] * bool(earlier_errors), *lines[-20:]]
        return "\n    ".join([f"The end of {self.log}:", *(line[:300] for line in shown)])
