"""bitsandbytes' AdamW, whose two moments take a byte each."""

from collections.abc import Collection
from typing import Any

from bitsandbytes.optim import AdamW8bit
from torch import Tensor


class AdamW8bitExceptEmbeddings(AdamW8bit):
    """Embeddings keep 32-bit moments, as in transformers' Trainer: their rows' gradients differ too much in size."""

    def __init__(self, groups: Any, embeddings: Collection[Tensor], **options: Any) -> None:
        super().__init__(groups, **options)
        self._embeddings = set(embeddings)

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        config = super().get_config(gindex, pindex, group)
        return config | {"optim_bits": 32} if group["params"][pindex] in self._embeddings else config
