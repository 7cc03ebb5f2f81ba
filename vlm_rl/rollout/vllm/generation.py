"""Translates a group's request for vLLM's API."""

from collections import defaultdict
from functools import cache, partial
from typing import Any

from vlm_rl.models.families.qwen_vl import QwenVL
from vlm_rl.models.policy import Policy
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.rollout.server.client import ServerClient
from vlm_rl.rollout.server.generation import Answer, ServerGeneration
from vlm_rl.rollout.vllm.features import Features
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt, PromptFrames, PromptImage
from vlm_rl.utils.background import results_of_all

_SEEDS = 1 << 62  # vLLM adds a choice's number to the seed, and dies at 2**63


class Generation(ServerGeneration):
    image_flags = "--mm-processor-kwargs"

    def __init__(self, policy: Policy, adapter: str | None, version: str, tower_version: str) -> None:
        super().__init__(policy, adapter, version, tower_version)
        self._dtype = policy.model.dtype

    def _ask(self, client: ServerClient, request: Request, sampling: SamplingSettings) -> list[Answer]:
        """Samples that differ in their seeds alone are the choices of one request, which carries the images once."""
        alike: dict[tuple[Prompt, int, tuple[str, ...]], list[int]] = defaultdict(list)
        for place, sample in enumerate(request.samples):
            alike[sample.history, sample.max_new_tokens, sample.stop].append(place)
        picture, features = cache(self._picture), Features(self._family, self._dtype)

        def shown(prompt: Prompt) -> dict[str, Any]:
            """Send PNG files if the server gets the trainer's pixels from them, since tensors are far larger."""
            if not prompt.images:
                return {"token_ids": prompt.token_ids}
            if isinstance(self._family, QwenVL) and not any(isinstance(one, PromptFrames) for one in prompt.images):
                return {"token_ids": self._collapsed(prompt), "content_parts": list(map(picture, prompt.images))}
            return {"token_ids": prompt.token_ids, "features": features.of(prompt)}

        def ask(inputs: dict[str, Any], sample: SampleRequest, count: int) -> list[Answer]:
            choices = count if sampling.temperature else 1  # it refuses several greedy ones
            parameters = self._parameters(sample, sampling) | {"n": choices}
            body = inputs | {"model": self._adapter, "return_token_ids": True, "sampling_params": parameters}
            return _answers(client.call("inference/v1/generate", body), choices) * (count // choices)

        calls = [
            partial(ask, shown(request.prompt + history), request.samples[places[0]], len(places))
            for (history, *_), places in alike.items()
        ]
        by_place = {
            place: answer
            for places, answers in zip(alike.values(), results_of_all(calls), strict=True)
            for place, answer in zip(places, answers, strict=True)
        }
        return [by_place[place] for place in range(len(request.samples))]

    def _picture(self, image: PromptImage) -> dict[str, str]:
        resized = image.image.resize(self._family.seen_size(image), self._family.image_processor.resample)
        return {"type": "image_url", "url": self._encoded(resized)}

    def _parameters(self, sample: SampleRequest, sampling: SamplingSettings) -> dict[str, Any]:
        return self._stop_parameters(sample, sampling) | {
            "max_tokens": sample.max_new_tokens,
            "temperature": sampling.temperature,
            "seed": sample.seed % _SEEDS,
            "logprobs": 0,  # of the sampled token, and of no others
            "logit_bias": self._bias,
            "detokenize": bool(sampling.stop or sample.stop),
            "skip_special_tokens": False,
        }


def _answers(reply: dict[str, Any], count: int) -> list[Answer]:
    """A choice that was aborted before it began may be missing."""
    answers = [Answer((), (), True, (), set())] * count
    for choice in reply["choices"]:
        if choice["token_ids"]:
            answers[choice["index"]] = Answer(
                choice["token_ids"],
                [token["logprob"] for token in choice["logprobs"]["content"]],
                choice["finish_reason"] == "abort",
                reply["prompt_token_ids"],
                {span["version"] for span in choice["weight_versions"]},
                choice["finish_reason"] == "stop",
            )
    return answers
