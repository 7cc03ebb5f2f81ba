"""How an SGLang server sleeps, wakes and takes weights."""

from contextlib import suppress

from vlm_rl.rollout.server.client import ServerError
from vlm_rl.rollout.server.server import ADAPTER, ManagedServer
from vlm_rl.rollout.server.weights import Adapter, Bucket
from vlm_rl.rollout.sglang.transports import Broadcast, send_file, send_tensors, serialized


class Server(ManagedServer):
    broadcast_type = Broadcast

    def _take_over(self) -> tuple[int, str]:
        self.client.call("freeze_gc", {})  # its warm-up would have; every flush collects garbage
        if not self.process:  # whatever an interrupted run has left
            self.client.abort_all()
            with suppress(ServerError):
                self.client.call("end_weight_update", {})
        info = self.client.call("server_info")
        return info["tp_size"], info["device"]

    def _release_memory(self) -> None:
        self.client.flush()  # releasing a busy server would kill it
        self.client.call("release_memory_occupation", {})

    def _reclaim_memory(self) -> None:
        self.client.call("resume_memory_occupation", {})

    def _begin_update(self, method: str) -> None:
        if not self._updating and method != "disk":
            self.client.call("begin_weight_update", {})
            self._updating = True

    def _send_file(self, bucket: Bucket) -> None:
        send_file(self.client, self.folder, bucket)

    def _send_tensors(self, bucket: Bucket, same_gpus: bool) -> None:
        send_tensors(self.client, self._ranks, same_gpus, bucket)

    def _end_update(self, version: str, adapter: Adapter | None) -> None:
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
