"""The embedded engine for models off the fast path: transformers' `generate`, with our choice of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from vlm_rl.models.plain_policy import PlainPolicy
from vlm_rl.models.weights import WeightSource, refresh
from vlm_rl.rollout.embedded.sampling import choose_tokens, random_draws
from vlm_rl.rollout.engine import Completion, Engine, Request, SampleRequest
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt


class PlainEngine(Engine):
    def __init__(self, policy: PlainPolicy) -> None:
        self._policy = policy
        # The checkpoint's own defaults, such as a repetition penalty, would change the policy.
        stop_ids = sorted(policy.family.stop_ids) or None
        pad = policy.family.end_of_turn_id
        policy.model.generation_config = GenerationConfig(eos_token_id=stop_ids, pad_token_id=pad)

    def sync_weights(self, source: WeightSource | None = None) -> None:
        refresh(self._policy, source)

    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        # One at a time: to return several, some transformers releases repeat a row's images in the wrong order.
        return [
            [self._complete(request.prompt, sample, sampling) for sample in request.samples] for request in requests
        ]

    def _complete(self, prompt: Prompt, sample: SampleRequest, sampling: SamplingSettings) -> Completion:
        policy = self._policy
        draws = random_draws(sample.seed, sample.max_new_tokens).to(policy.device)
        strings = StopStrings([*sampling.stop, *sample.stop], policy.family)
        chosen: list[tuple[int, float]] = []

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            token, logprob = choose_tokens(logits, policy.bias, draws[None, len(chosen)], sampling)
            chosen.append((int(token), float(logprob)))
            return torch.full_like(logits, -torch.inf).scatter_(1, token[:, None], 0)

        def at_stop_string(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([strings.ends([token for token, _ in chosen])], device=policy.device)

        inputs = policy.family.inputs(prompt + sample.history, policy.model)
        hooks = {"logits_processor": [force_our_choice], "stopping_criteria": [at_stop_string] if strings else []}
        policy.model.generate(**inputs, **hooks, max_new_tokens=sample.max_new_tokens)
        chosen = chosen[: strings.end_in([token for token, _ in chosen])]
        stops = (count for count, (token, _) in enumerate(chosen, 1) if token in policy.family.stop_ids)
        return Completion(*zip(*chosen[: next(stops, None)], strict=True))
