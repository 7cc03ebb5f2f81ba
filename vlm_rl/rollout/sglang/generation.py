"""Translates a group's request for SGLang's API."""

from functools import cache
from typing import Any

from PIL import Image

from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.families.smolvlm import SmolVLM
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.rollout.server.client import Refused, ServerClient
from vlm_rl.rollout.server.generation import Answer, ServerGeneration, refuse_unless_served
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt, PromptFrames, PromptImage


def check_family(family: ModelFamily, has_video: bool = False) -> None:
    resamples = has_video and not isinstance(family, SmolVLM)  # whose frames go as images
    reason = "the server samples and resizes its video again, to other pixels and positions than the trainer's"
    refuse_unless_served(family, "sglang", reason if resamples else None)


class Generation(ServerGeneration):
    image_flags = "--mm-process-config and --mm-preprocess-cache-size-mb"

    def _ask(self, client: ServerClient, request: Request, sampling: SamplingSettings) -> list[Answer]:
        pictures = cache(self._pictures)
        prompts = [request.prompt + sample.history for sample in request.samples]

        def ask(prompts: list[Prompt], parameters: list[dict[str, Any]]) -> list[Answer]:
            shown = [[picture for image in prompt.images for picture in pictures(image)] for prompt in prompts]
            body = {
                "input_ids": list(map(self._collapsed, prompts)),
                "sampling_params": parameters,
                "lora_path": self._adapter,
                "return_logprob": True,
                "return_prompt_token_ids": True,
            }
            if any(shown):
                body["image_data"] = shown
            return list(map(_answer, client.call("generate", body)))

        if len(prompts) > 1 and not request.samples[0].history:
            # Samples that arrive together would each compute the prompt. SGLang's own `n` would give them one seed.
            ask([request.prompt], [{"max_new_tokens": 1, "temperature": 0}])
        return ask(prompts, [self._parameters(sample, sampling) for sample in request.samples])

    def _pictures(self, image: PromptImage) -> list[str]:
        """Return the exact pixels that the trainer's vision tower sees, so that the server does not resize them."""
        family = self._family
        if isinstance(family, SmolVLM):
            tiles = list(map(Image.fromarray, family.tile_pixels(image)))
        else:
            check_family(family, has_video=isinstance(image, PromptFrames))
            tiles = [image.image.resize(family.seen_size(image), family.image_processor.resample)]
        return list(map(self._encoded, tiles))

    def _parameters(self, sample: SampleRequest, sampling: SamplingSettings) -> dict[str, Any]:
        # At top_k=1 SGLang reports log-probs without the temperature. A tiny top-p picks the same token.
        top_k, top_p = (-1, 1e-9) if sampling.top_k == 1 else (sampling.top_k or -1, sampling.top_p)
        return self._stop_parameters(sample, sampling) | {
            "max_new_tokens": sample.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": top_k,
            "top_p": top_p,
            "sampling_seed": sample.seed,
            "logit_bias": self._bias,
        }


def _answer(reply: dict[str, Any]) -> Answer:
    info = reply["meta_info"]
    if (finish := info["finish_reason"]).get("status_code") == 400:
        raise Refused(f"a reply was aborted: {finish}")
    scored = info.get("output_token_logprobs") or []
    return Answer(
        [token_id for _, token_id, *_ in scored],
        [logprob for logprob, *_ in scored],
        finish["type"] == "abort",
        reply.get("prompt_token_ids") or (),
        {info.get("weight_version")},
        isinstance(finish.get("matched"), int),
    )
