"""A model that only scores, such as a teacher. Each rank holds it whole, so it serves any backend and layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vlm_rl.backends.micro_batches import micro_batches
from vlm_rl.models.policy import Bundle, Policy
from vlm_rl.models.scores import Scores
from vlm_rl.types import Group
from vlm_rl.utils.collectives import shared_errors


@dataclass(frozen=True, slots=True)
class FrozenModel:
    policy: Policy
    max_tokens_per_pack: int
    temperature: float
    top_k: int = 0  # also score this many of its likeliest tokens at each position

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> Scores:
        """Every rank calls it, with its own groups."""
        logprobs, entropy = [torch.zeros(0)], [torch.zeros(0)]
        top, ids = [torch.zeros(0, self.top_k)], [torch.zeros(0, self.top_k, dtype=torch.long)]
        with shared_errors():
            bundles = [Bundle(group.prompt, group.episodes) for group in groups]
            for batch in micro_batches(bundles, self.max_tokens_per_pack):
                scores = self.policy(batch, self.temperature, self.top_k)
                logprobs.append(scores.logprobs.cpu())
                entropy.append(scores.entropy.cpu())
                if scores.candidates is not None and scores.candidate_ids is not None:
                    top.append(scores.candidates.cpu())
                    ids.append(scores.candidate_ids.cpu())
        candidates = (torch.cat(top), torch.cat(ids)) if self.top_k else (None, None)
        return Scores(torch.cat(logprobs), torch.cat(entropy), None, *candidates)
