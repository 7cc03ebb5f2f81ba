"""The `rollout` section: the engine that samples."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat

from vlm_rl.errors import UserError, refuse_any
from vlm_rl.settings.fields import (
    PositiveInt,
    one_of,
)

_LAUNCH_KEYS = ("python", "tensor_parallel", "replicas", "placement", "memory_fraction", "server_args")
_SERVER_KEYS = (*_LAUNCH_KEYS, "url", "sync", "start_timeout", "request_timeout", "retries")
# In reverse, so that the last line for a name is the copy that Python imports.
_LIST_PACKAGES = (
    "import importlib.metadata as m\nfor p in list(m.distributions())[::-1]: print(f'{p.name}=={p.version}')"
)


class _Server(NamedTuple):
    title: str
    oldest: str
    own_flags: str  # the trainer relies on its own values of these


_OWN_FLAGS = "--model --host --port --api-key --tensor-parallel-size"
_SERVERS = {
    "sglang": _Server("SGLang", "0.5.23", f"{_OWN_FLAGS} --model-path --admin-api-key --tp --tp-size"),
    "vllm": _Server(
        "vLLM", "0.35.0", f"{_OWN_FLAGS} -tp --uds --logprobs-mode --worker-extension-cls --weight-transfer-config"
    ),
}


@dataclass(slots=True)
class RolloutSettings:
    name: Annotated[str, one_of("embedded", "sglang", "vllm")] = "embedded"  # the engine; `rollout=NAME` sets it
    kv_cache_mb: PositiveInt | None = None  # None: 4 GB on a CPU; half of a GPU's free memory, or a server's choice
    cuda_graphs: bool = True  # replay decoding from CUDA graphs
    max_staleness: NonNegativeInt = 0  # steps that servers may sample ahead; above 1, replies span weight updates

    python: str | None = None  # the interpreter that has vLLM or SGLang; None: this one
    url: Any = None  # a running server, or a list of them, in place of the run's own
    tensor_parallel: PositiveInt = 1  # GPUs for each server
    replicas: PositiveInt | None = None  # servers on each machine; None: as many as the placement's GPUs hold
    # the servers' GPUs; auto: shared with the trainer, but dedicated if they sample ahead
    placement: Annotated[str, one_of("auto", "shared", "dedicated")] = "auto"
    # a server's share of a GPU; None: half if shared, else 0.9 or SGLang's choice
    memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    server_args: list[str] = field(default_factory=list)  # more flags for the servers, which win over the run's own
    # how weights travel; auto: tensors on shared GPUs, else broadcast, and disk if that cannot work
    sync: Annotated[str, one_of("auto", "broadcast", "tensors", "disk")] = "auto"
    start_timeout: PositiveFloat = 900  # seconds for a server to start
    request_timeout: PositiveFloat = 1800  # seconds for a server to answer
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
        if self.name == "embedded":
            self._refuse_set(_SERVER_KEYS, "is not an option of embedded: set rollout=vllm or sglang, or remove it")
        elif self.urls:
            reason = "is for servers that the run starts, and rollout.url names running ones: remove one of the two"
            self._refuse_set((*_LAUNCH_KEYS, "kv_cache_mb", "cuda_graphs"), reason)
        for url in self.urls:
            if not re.fullmatch(r"https?://[^/\s]+", url):
                raise UserError(f"rollout.url={url} is not a server's address: write it as http://127.0.0.1:30000")
        for flag in (argument.split("=")[0] for argument in self.server_args):
            if flag.replace("_", "-") in _SERVERS[self.name].own_flags.split():
                raise UserError(f"rollout.server_args cannot hold {flag}, which the run sets itself: remove it")
        ahead = f"rollout.max_staleness={self.max_staleness}"
        refuse_any(
            (len(set(self.urls)) < len(self.urls), "rollout.url names a server twice: remove one"),
            (
                self.max_staleness > 0 and self.name == "embedded",
                f"{ahead} needs an engine with weights of its own: set rollout=vllm or rollout=sglang",
            ),
            (
                self.max_staleness > 0 and self.shares_gpus,
                f"{ahead} samples while the trainer uses its GPUs: set rollout.placement=dedicated",
            ),
        )
        if self.python:
            self.check_installed()

    def check_installed(self, on_gpu: bool = False) -> None:
        """Whether this machine can start the servers. It imports nothing, so it takes an instant."""
        if self.name != "embedded" and not self.urls:
            packages = self.server_packages()
            if on_gpu and self.name == "sglang":
                _check_nvcc(self.interpreter, packages)

    def server_packages(self) -> Mapping[str, str]:
        """The version of each package in the environment of the run's own servers."""
        return _check_interpreter(self.name, self.interpreter)

    def _refuse_set(self, keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if getattr(self, key) != getattr(RolloutSettings(), key):
                raise UserError(f"rollout.{key} {reason}")


@cache  # a refusal is not kept
def _check_interpreter(name: str, python: str) -> Mapping[str, str]:
    """Returns the versions of its packages."""
    title = _SERVERS[name].title
    if not shutil.which(python):
        raise UserError(f"rollout.python={python} is not a program: give the path of {title}'s bin/python")
    try:
        answer = subprocess.run([python, "-c", _LIST_PACKAGES], capture_output=True, text=True).stdout
    except OSError as error:
        raise UserError(f"rollout.python={python} does not run ({error}): give {title}'s bin/python") from None
    versions = dict(re.findall(r"(?m)^(\S+)==(\S+)$", answer.lower().replace("_", "-")))
    if name not in versions:
        raise UserError(
            f"rollout={name}, but {python} has no {title}: `pip install {name}` in an environment of its own and "
            "set rollout.python to its bin/python, or set rollout=embedded"
        )
    check_server_version(name, versions[name], python)
    return versions


def _check_nvcc(python: str, packages: Mapping[str, str]) -> None:
    """Where SGLang looks for it. From 1.0 it installs its own, and a ROCm build has another compiler."""
    folders = [os.path.dirname(shutil.which(python) or python), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        folders = [os.path.join(home, "bin")]
    elif "nvidia-cuda-nvcc" in packages and not packages["sglang"].startswith("0."):
        return
    if not shutil.which("nvcc", path=os.pathsep.join(folders)) and not shutil.which("hipcc"):
        raise UserError(
            "rollout=sglang compiles GPU kernels when it starts, and finds no nvcc: install the CUDA toolkit and set "
            "CUDA_HOME to its folder, or unset CUDA_HOME and use SGLang 1.0 or later, or set rollout=embedded"
        )


def check_server_version(name: str, version: str, where: str) -> None:
    title, oldest, _ = _SERVERS[name]
    found, needed = (tuple(map(int, re.findall(r"\d+", one)[:3])) for one in (version, oldest))
    if found < needed:
        raise UserError(f"{where} has {title} {version}: upgrade it to {oldest} or later")
