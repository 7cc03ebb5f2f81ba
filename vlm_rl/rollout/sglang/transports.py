"""Three ways to carry a bucket of weights to an SGLang server."""

import base64
import pickle
from pathlib import Path
from typing import Any

from vlm_rl.rollout.server.client import ServerClient
from vlm_rl.rollout.server.transports import BroadcastGroup, handles, on_disk
from vlm_rl.rollout.server.weights import Bucket


def serialized(tensors: object, server_ranks: int) -> list[str]:
    """For each of the server's ranks: the bytes of tensors on the host."""
    return [base64.b64encode(pickle.dumps(tensors)).decode()] * server_ranks


def send_tensors(client: ServerClient, server_ranks: int, same_gpus: bool, bucket: Bucket) -> None:
    if same_gpus:
        payload = handles(bucket, server_ranks)
    else:
        payload = serialized([(name, tensor.cpu()) for name, tensor in bucket.items()], server_ranks)
    client.call("update_weights_from_tensor", {"serialized_named_tensors": payload, "flush_cache": False})


def send_file(client: ServerClient, folder: Path, bucket: Bucket) -> None:
    with on_disk(folder, bucket) as scratch:
        client.call("update_weights_from_disk", {"model_path": scratch, "load_format": "auto", "flush_cache": False})


class Broadcast(BroadcastGroup):
    def _server_joins(self, address: str, port: int, size: int) -> None:
        place = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        self._client.call("init_weights_update_group", place | {"backend": backend, "group_name": self._name})

    def _server_receives(self, layout: dict[str, Any]) -> None:
        self._client.call("update_weights_from_distributed", layout | {"flush_cache": False, "group_name": self._name})

    def _server_leaves(self, seconds: float) -> None:
        self._client.call("destroy_weights_update_group", {"group_name": self._name}, timeout=seconds)
