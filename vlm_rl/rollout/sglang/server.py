"""One server, as the rank that looks after it sees it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from vlm_rl.rollout.sglang.client import Client, ServerError
from vlm_rl.rollout.sglang.process import ServerProcess
from vlm_rl.rollout.sglang.transports import Broadcast, send_file, send_tensors, serialized
from vlm_rl.rollout.sglang.weights import Bucket
from vlm_rl.settings import RolloutSettings

ADAPTER = "policy"


@dataclass
class Server:
    client: Client
    process: ServerProcess | None  # None: it is someone else's
    settings: RolloutSettings
    device: torch.device
    folder: Path
    fault: str | None = None
    version: str | None = None  # of the weights that it holds; None: they are not this run's
    _released: bool = False
    _updating: bool = False
    _broadcast: Broadcast | None = None
    _weights_lost: bool = False

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Ranks must stay in step, so a failure is kept for when they next compare notes."""
        try:
            yield
        except (ServerError, RuntimeError, OSError, SafetensorError) as error:
            self.fault = self.fault or str(error)

    @property
    def needs_frozen_weights(self) -> bool:
        return self.version is None or self._weights_lost

    def describe(self, fault: str) -> str:
        return f"SGLang at {self.client.url}: {fault}" + (f"\n{self.process.last_lines()}" if self.process else "")

    def check(self) -> None:
        if self.version and self.client.call("model_info")["weight_version"] != self.version:
            raise ServerError("its weights are not the ones that this run sent")

    def revive(self) -> None:
        """Start afresh, unless it is well and holds this run's weights."""
        if self.version and not self.fault:
            return
        self.close()
        self.fault, self.version, self._released = None, None, False
        if self.process:
            self.client = replace(self.client, url=self.process.start(self.client.key))

    def wake(self) -> None:
        if self._released:
            self.client.call("resume_memory_occupation", {})
            self._released = False
        if self.version:
            return
        deadline = time.monotonic() + self.settings.start_timeout
        while not self.client.is_up():
            if self.process:
                self.process.check_running()
            if time.monotonic() > deadline:
                raise ServerError(f"it was not ready within rollout.start_timeout={self.settings.start_timeout:g} s")
        self.client.call("freeze_gc", {})  # its warm-up would have; every flush collects garbage
        info = self.client.call("server_info")
        self._ranks, self._on_gpu = info["tp_size"], info["device"] == self.device.type == "cuda"
        if not self.process:  # whatever an interrupted run has left
            self.client.call("abort_request", {"abort_all": True})
            with suppress(ServerError):
                self.client.call("end_weight_update", {})

    def sleep(self) -> None:
        self.client.flush()  # releasing a busy server would kill it
        self.client.call("release_memory_occupation", {})
        self._released = True
        self._weights_lost = bool(self.process and self.process.loses_weights_asleep)

    def send(self, bucket: Bucket, method: str) -> None:
        if method == "disk":
            return send_file(self.client, self.folder, bucket)
        if not self._updating:
            self.client.call("begin_weight_update", {})
            self._updating = True
        if method == "tensors":
            return send_tensors(self.client, self._ranks, self._on_gpu and self.settings.shares_gpus, bucket)
        if self._broadcast is None:
            self._broadcast = Broadcast(self.client, self._ranks, self.device if self._on_gpu else torch.device("cpu"))
        self._broadcast.send(bucket)

    def finish(self, version: str, adapter: tuple[dict[str, Any], Bucket] | None) -> None:
        if self._updating:
            self.client.call("end_weight_update", {})
        if adapter:
            with suppress(ServerError):  # there may be none yet
                self.client.call("unload_lora_adapter", {"lora_name": ADAPTER})
            config, tensors = adapter
            body = {"config_dict": config, "serialized_named_tensors": serialized(tensors, self._ranks)}
            self.client.call("load_lora_adapter_from_tensors", body | {"lora_name": ADAPTER})
        self.client.flush()
        self.client.call("update_weight_version", {"new_version": version, "abort_all_requests": False})
        self.version, self._updating, self._weights_lost = version, False, False

    def close(self) -> None:
        if self.process:
            self.process.stop()
        if self._broadcast:
            self._broadcast.close()
        self._broadcast, self._updating = None, False
