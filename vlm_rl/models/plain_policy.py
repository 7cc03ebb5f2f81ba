"""The policy of a model on the plain path: its own forward pass, on one unpadded row at a time."""

from collections.abc import Sequence

import torch

from vlm_rl.models.families.plain import PlainFamily
from vlm_rl.models.policy import Bundle, Policy, target_ids
from vlm_rl.models.scores import Scores


class PlainPolicy(Policy):
    family: PlainFamily

    def forward(self, bundles: Sequence[Bundle], temperature: float, top_k: int = 0) -> Scores:
        logprobs, entropy, hidden, ids = [], [], [], []
        remaining = target_ids(bundles).to(self.device)
        for bundle in bundles:
            for tokens, sampled in (one for episode in bundle.episodes for one in episode.transcripts(bundle.prompt)):
                output = self.model(
                    **self.family.inputs(tokens, self.model),
                    use_cache=False,
                    logits_to_keep=len(tokens) - sampled[0] + 1,
                    output_hidden_states=self.value_head is not None,
                )
                from_end = [index - len(tokens) - 1 for index in sampled]
                log_p = (output.logits[0, from_end].float() / temperature + self.bias).log_softmax(-1)
                targets, remaining = remaining[: len(sampled)], remaining[len(sampled) :]
                if top_k:
                    ids.append(log_p.topk(top_k).indices)
                    targets = torch.cat([targets, ids[-1]], dim=1)
                logprobs.append(log_p.gather(1, targets))
                entropy.append(-(log_p.exp() * log_p).sum(-1))
                if self.value_head:
                    hidden.append(output.hidden_states[-1][0, from_end])
        values = self.value_head(torch.cat(hidden)) if self.value_head else None
        return Scores.of(torch.cat(logprobs), torch.cat(entropy), values, torch.cat(ids) if top_k else None)
