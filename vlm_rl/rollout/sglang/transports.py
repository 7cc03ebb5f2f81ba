"""Three ways to carry a bucket of weights to one server."""

import base64
import os
import pickle
import re
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import as_completed
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from vlm_rl.rollout.sglang.client import Client, ServerError
from vlm_rl.rollout.sglang.weights import Bucket
from vlm_rl.utils.background import in_background


def serialized(tensors: object, server_ranks: int) -> list[str]:
    """For each of the server's ranks: the bytes of tensors on the host."""
    return [base64.b64encode(pickle.dumps(tensors)).decode()] * server_ranks


@contextmanager
def shareable_memory() -> Iterator[None]:
    """Around making and sending handles. Those to expandable segments need a system call that containers often deny."""
    options = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    plain = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", options)
    if plain != options:
        torch._C._accelerator_setAllocatorSettings(plain)
    try:
        yield
    finally:
        if plain != options:
            torch._C._accelerator_setAllocatorSettings(options)
        torch.cuda.ipc_collect()  # or the last bucket stays


def send_tensors(client: Client, server_ranks: int, same_gpus: bool, bucket: Bucket) -> None:
    if same_gpus:  # handles to the GPU's memory, each good for one reader
        payload = [base64.b64encode(ForkingPickler.dumps(list(bucket.items()))).decode() for _ in range(server_ranks)]
    else:
        payload = serialized([(name, tensor.cpu()) for name, tensor in bucket.items()], server_ranks)
    client.call("update_weights_from_tensor", {"serialized_named_tensors": payload, "flush_cache": False})


def send_file(client: Client, folder: Path, bucket: Bucket) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".weights_") as scratch:
        save_file(bucket, Path(scratch, "model.safetensors"))
        client.call("update_weights_from_disk", {"model_path": scratch, "load_format": "auto", "flush_cache": False})


class Broadcast:
    """A process group of this rank and one server, so that a lost server takes no other with it.

    It is built by hand, unknown to `torch.distributed`, because the trainer may have a default group or none.
    """

    def __init__(self, client: Client, server_ranks: int, device: torch.device) -> None:
        self._client, self._device, self._name = client, device, f"vlm_rl_{uuid.uuid4().hex}"
        self._group: Any = None
        server, size, timeout = urlsplit(client.url), server_ranks + 1, timedelta(seconds=client.timeout)
        with socket.create_connection((server.hostname, server.port or socket.getservbyname(server.scheme))) as probe:
            address = probe.getsockname()[0]  # the one that faces the server; nothing listens on the others
            listener = socket.create_server((address, 0), family=probe.family)
        port = listener.getsockname()[1]
        store: Any = dist.TCPStore(
            address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        for prefix in (self._name, f"{self._name}/", f"{device.type}/"):  # as the server's torch nests them
            store = dist.PrefixStore(prefix, store)

        def join() -> None:
            backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            options = backend.Options() if device.type == "cuda" else backend._Options()
            options._timeout = timeout
            if device.type == "cpu":
                options._devices = [backend.create_device(hostname=address)]
            self._group = backend(store, 0, size, options)

        place = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        self._meet(join, "init_weights_update_group", place | {"backend": "nccl" if device.type == "cuda" else "gloo"})

    def send(self, bucket: Bucket) -> None:
        def broadcast() -> None:
            for tensor in bucket.values():
                self._group.broadcast(tensor.to(self._device), 0).wait()

        body = {
            "names": list(bucket),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [tensor.shape for tensor in bucket.values()],
            "flush_cache": False,
        }
        self._meet(broadcast, "update_weights_from_distributed", body)

    def close(self) -> None:
        self._group.abort()
        with suppress(ServerError):
            self._client.call("destroy_weights_update_group", {"group_name": self._name}, timeout=10)

    def _meet(self, own_part: Callable[[], None], path: str, body: dict[str, Any]) -> None:
        """Each side blocks until the other comes, so the first to fail must end the wait."""
        theirs = partial(self._client.call, path, body | {"group_name": self._name})
        for part in as_completed([in_background(own_part), in_background(theirs)]):
            part.result()
