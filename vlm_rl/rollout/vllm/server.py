"""Puts a vLLM server to sleep, wakes it, and sends it weights."""

import base64
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save

from vlm_rl.rollout.server.client import ServerError
from vlm_rl.rollout.server.server import ADAPTER, ManagedServer
from vlm_rl.rollout.server.transports import BroadcastGroup, handles, on_disk
from vlm_rl.rollout.server.weights import Adapter, Bucket


class Broadcast(BroadcastGroup):
    def _server_joins(self, address: str, port: int, size: int) -> None:
        place = {"address": address, "port": port, "size": size, "prefixes": self._prefixes}
        self._client.on_workers("join_trainer", **place, kind=self._device.type, seconds=self._client.timeout)

    def _server_receives(self, layout: dict[str, Any]) -> None:
        self._client.on_workers("receive_broadcast", **layout)

    def _server_leaves(self, seconds: float) -> None:
        replace(self._client, timeout=seconds).on_workers("leave_trainer")


class Server(ManagedServer):
    broadcast_type = Broadcast
    _lacks_cache = False

    def _take_over(self) -> tuple[int, str]:
        self._lacks_cache = False
        model = self.client.on_workers("get_model_inspection")
        if model.startswith("Gemma3") and "backend=CPUAttentionBackendImpl" in model:  # a GPU's kernels are checked
            raise ServerError("its CPU kernels read Gemma 3's images causally: use a GPU, or set rollout=embedded")
        self.client.on_workers("update_config", overrides={"load_config": {"load_format": "auto"}})  # not "dummy"
        if self.process:  # /server_info takes seconds
            return self.settings.tensor_parallel, self.device.type
        config = self.client.info()["vllm_config"]
        return config["parallel_config"]["tensor_parallel_size"], config["device_config"]["device"]

    def _release_memory(self) -> None:
        self.client.call(f"sleep?level={2 if self._weights_lost else 1}", {})

    def _reclaim_memory(self) -> None:
        self.client.call("wake_up?tags=weights", {})  # the buckets may need the cache's room
        self._lacks_cache = True

    def _begin_update(self, method: str | None = None) -> None:
        if not self._updating:
            self.client.call("pause", {})  # the one call that clears the prefix, image and encoder caches together
            self._updating = True

    def _send_file(self, bucket: Bucket) -> None:
        with on_disk(self.folder, bucket) as scratch:
            self.client.on_workers("reload_weights", weights_path=scratch)

    def _send_tensors(self, bucket: Bucket, same_gpus: bool) -> None:
        if same_gpus:
            self.client.on_workers("receive_handles", handles=handles(bucket, self._ranks), key=self.client.key)
        else:
            self.client.on_workers("receive_bytes", safetensors=base64.b64encode(save(bucket)).decode())

    def _end_update(self, version: str, adapter: Adapter | None) -> None:
        self._begin_update()
        if adapter:
            config, tensors = adapter
            with on_disk(self.folder, tensors, "adapter_model.safetensors") as scratch:
                Path(scratch, "adapter_config.json").write_text(json.dumps(config))
                body = {"lora_name": ADAPTER, "lora_path": scratch, "load_inplace": True}
                self.client.call("v1/load_lora_adapter", body)
        self.client.call("update_weight_version", {"new_version": version})
        if self._lacks_cache:
            self.client.call("wake_up?tags=kv_cache", {})
            self._lacks_cache = False
        self.client.call("resume", {})
