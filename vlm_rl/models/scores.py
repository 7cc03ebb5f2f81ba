"""What a model's forward pass returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Scores:
    """Each tensor has one float32 value for each sampled token, with the episodes end to end."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None = None
    candidates: Tensor | None = None  # [tokens, k]: the log-probs of the bundles' candidate tokens, if they have any
    candidate_ids: Tensor | None = None  # only where the model chose the candidates itself
    views: Mapping[str, Tensor] = field(default_factory=dict)  # the log-probs of the views in the same forward pass

    @classmethod
    def of(cls, columns: Tensor, entropy: Tensor, values: Tensor | None, ids: Tensor | None = None) -> "Scores":
        """`columns` has the log-prob of the sampled token first, and then those of the candidates."""
        return cls(columns[:, 0], entropy, values, columns[:, 1:] if columns.shape[1] > 1 else None, ids)
