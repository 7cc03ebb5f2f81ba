"""Caches image features between passes, and across steps and jobs if the vision tower is frozen."""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from PIL.Image import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

_FORMAT_VERSION = 1
HOST_MULTIPLE = 8  # of a GPU's cap: how much host memory may hold the features that it has no room for


class VisionCache:
    """The key is the image's digest. Clear the cache when the processor or the vision weights change.

    Long episodes show more images in one step than `max_bytes` hold. So the features of an image that is still in use
    move to host memory, up to `host_bytes`, and the update does not encode it again.
    """

    def __init__(self, max_bytes: int, folder: Path | None = None, host_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._folder = folder
        self._entries: OrderedDict[str, Tensor] = OrderedDict()
        self._host_bytes, self._on_host = host_bytes, dict[str, Tensor]()
        self._images: WeakValueDictionary[str, Image] = WeakValueDictionary()

    def __contains__(self, digest: str) -> bool:
        is_in_memory = digest in self._entries or digest in self._on_host
        return is_in_memory or bool(self._folder and (self._folder / f"{digest}.safetensors").exists())

    def get(self, digest: str, device: torch.device) -> Tensor | None:
        if digest in self._entries:
            self._entries.move_to_end(digest)
            return self._entries[digest]
        if digest in self._on_host:
            return self._on_host[digest].to(device)
        if self._folder is None:
            return None
        try:
            features = load_file(self._folder / f"{digest}.safetensors")["features"].to(device)
        except (FileNotFoundError, SafetensorError):
            return None
        self._remember(digest, features)
        return features

    def put(self, digest: str, features: Tensor, transient: bool = False, image: Image | None = None) -> None:
        if image is not None:
            self._images[digest] = image
        features = features.clone()  # a view would keep its whole batch alive
        self._remember(digest, features)
        if self._folder is not None and not transient:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = self._folder / f".{digest}.{os.getpid()}"
            save_file({"features": features.contiguous()}, partial)
            partial.replace(self._folder / f"{digest}.safetensors")

    def clear(self) -> None:
        self._entries.clear()
        self._on_host.clear()
        self.bytes = 0

    def _remember(self, digest: str, features: Tensor) -> None:
        self._entries[digest] = features
        self.bytes += features.nbytes
        while self.bytes > self.max_bytes:
            oldest, evicted = self._entries.popitem(last=False)
            self.bytes -= evicted.nbytes
            if self._host_bytes and oldest in self._images:
                self._move_to_host(oldest, evicted)

    def _move_to_host(self, digest: str, features: Tensor) -> None:
        self._on_host = {own: one for own, one in self._on_host.items() if own in self._images}
        if features.nbytes + sum(one.nbytes for one in self._on_host.values()) <= self._host_bytes:
            self._on_host[digest] = features.cpu()


def cache_folder_for(root: str, weights: Iterable[Tensor], settings: str) -> Path:
    """Return a folder that is unique to these vision weights and processor settings."""
    digest = hashlib.blake2b(settings.encode(), digest_size=16)
    for weight in weights:
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return Path(root).expanduser() / f"v{_FORMAT_VERSION}-{digest.hexdigest()}"
