"""The `rollout` section: the engine that samples."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

from vlm_rl.errors import UserError, refuse_any
from vlm_rl.settings.limits import NonNegativeInt, PositiveFloat, PositiveInt, check_limits, one_of

_LAUNCH_KEYS = ("python", "tensor_parallel", "replicas", "placement", "memory_fraction", "server_args")
_SGLANG_KEYS = (*_LAUNCH_KEYS, "url", "sync", "start_timeout", "request_timeout", "retries")
# The trainer relies on its own values of these.
_OWN_FLAGS = "--model-path --model --host --port --api-key --admin-api-key --tp --tp-size --tensor-parallel-size"
_OLDEST_SGLANG = (0, 5, 23)


@dataclass(slots=True)
class RolloutSettings:
    name: Annotated[str, one_of("embedded", "sglang")] = "embedded"
    kv_cache_mb: PositiveInt | None = None  # None: 4 GB on a CPU; a quarter of a GPU, or what SGLang's share leaves
    cuda_graphs: bool = True
    max_staleness: int = 0  # 1: the next batch is sampled while this one trains

    python: str | None = None  # the interpreter that has SGLang; None: this one
    url: Any = None  # a running server, or a list of them, in place of the run's own
    tensor_parallel: PositiveInt = 1  # GPUs for each server
    replicas: PositiveInt | None = None  # servers on each machine; None: as many as the placement's GPUs hold
    # auto: shared with the trainer, but dedicated for overlap
    placement: Annotated[str, one_of("auto", "shared", "dedicated")] = "auto"
    memory_fraction: float | None = None  # of a GPU's free memory; None: half if shared, else SGLang's choice
    server_args: list[str] = field(default_factory=list)
    # auto: tensors on shared GPUs, else broadcast, and disk if that does not work
    sync: Annotated[str, one_of("auto", "broadcast", "tensors", "disk")] = "auto"
    start_timeout: PositiveFloat = 900  # seconds
    request_timeout: PositiveFloat = 1800
    retries: NonNegativeInt = 2  # of a request, and of a lost server within one step

    @property
    def urls(self) -> list[str]:
        return [str(url).rstrip("/") for url in (self.url if isinstance(self.url, list) else [self.url]) if url]

    @property
    def shares_gpus(self) -> bool:
        return not self.urls and (self.placement == "shared" or (self.placement == "auto" and not self.max_staleness))

    @property
    def interpreter(self) -> str:
        return os.path.expanduser(self.python or sys.executable)

    def validate(self) -> None:
        check_limits(self, "rollout.")
        if self.name != "sglang":
            self._refuse_set(_SGLANG_KEYS, f"is not an option of {self.name}: set rollout=sglang, or remove it")
        elif self.urls:
            reason = "is for servers that the run starts, and rollout.url names running ones: remove one of the two"
            self._refuse_set((*_LAUNCH_KEYS, "kv_cache_mb", "cuda_graphs"), reason)
        for url in self.urls:
            if not re.fullmatch(r"https?://[^/\s]+", url):
                raise UserError(f"rollout.url={url} is not a server's address: write it as http://127.0.0.1:30000")
        for flag in (argument.split("=")[0] for argument in self.server_args):
            if flag in _OWN_FLAGS.split():
                raise UserError(f"rollout.server_args cannot hold {flag}, which the run sets itself: remove it")
        refuse_any(
            (len(set(self.urls)) < len(self.urls), "rollout.url names a server twice: remove one"),
            (
                self.memory_fraction is not None and not 0 < self.memory_fraction < 1,
                f"rollout.memory_fraction={self.memory_fraction} is out of range: set it between 0 and 1",
            ),
            (self.max_staleness not in (0, 1), "rollout.max_staleness takes 0, or 1 to overlap sampling and training"),
            (
                self.max_staleness > 0 and self.name == "embedded",
                "rollout.max_staleness=1 needs an engine with weights of its own: set rollout=sglang",
            ),
            (
                self.max_staleness > 0 and self.shares_gpus,
                "rollout.max_staleness=1 samples while the trainer uses its GPUs: set rollout.placement=dedicated",
            ),
        )
        if self.python:
            self.check_installed()

    def check_installed(self, on_gpu: bool = False) -> None:
        """Whether this machine can start the servers. It imports nothing, so it takes an instant."""
        if self.name == "sglang" and not self.urls:
            _check_interpreter(self.interpreter)
            if on_gpu:
                _check_nvcc(self.interpreter)

    def _refuse_set(self, keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if getattr(self, key) != getattr(RolloutSettings(), key):
                raise UserError(f"rollout.{key} {reason}")


@cache  # a refusal is not kept
def _check_interpreter(python: str) -> None:
    if not shutil.which(python):
        raise UserError(f"rollout.python={python} is not a program: give the path of SGLang's bin/python")
    ask = "from importlib.metadata import version; print(version('sglang'))"
    try:
        version = subprocess.run([python, "-c", ask], capture_output=True, text=True).stdout.strip()
    except OSError as error:
        raise UserError(f"rollout.python={python} does not run ({error}): give SGLang's bin/python") from None
    if not version:
        raise UserError(
            f"rollout=sglang, but {python} has no SGLang: `pip install sglang` in an environment of its own and "
            "set rollout.python to its bin/python, or set rollout=embedded"
        )
    check_sglang_version(version, python)


def _check_nvcc(python: str) -> None:
    """Where SGLang looks for it. A ROCm build has another compiler."""
    folders = [os.path.dirname(shutil.which(python) or python), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        folders = [os.path.join(home, "bin")]
    if not shutil.which("nvcc", path=os.pathsep.join(folders)) and not shutil.which("hipcc"):
        raise UserError(
            "rollout=sglang compiles GPU kernels when it starts, and finds no nvcc: "
            "install the CUDA toolkit and set CUDA_HOME to its folder, or set rollout=embedded"
        )


def check_sglang_version(version: str, where: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST_SGLANG:
        raise UserError(f"{where} has SGLang {version}: upgrade it to {'.'.join(map(str, _OLDEST_SGLANG))} or later")
