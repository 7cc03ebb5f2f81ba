"""A group's request in SGLang's terms, and its answers, checked."""

import base64
import io
from functools import cache
from itertools import pairwise
from typing import Any

from PIL import Image, PngImagePlugin

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.models.families.smolvlm import SmolVLM
from vlm_rl.models.policy import Policy
from vlm_rl.rollout.engine import Completion, Fork, Request
from vlm_rl.rollout.sglang.client import Client, Refused, ServerError
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt, PromptFrames, PromptImage


def check_family(family: ModelFamily, has_video: bool = False) -> None:
    reason = family.sglang_refusal if isinstance(family, FastFamily) else "it is on the plain path"
    if not reason and has_video and not isinstance(family, SmolVLM):  # whose frames go as images
        reason = "the server samples and resizes its video again, to other pixels and positions than the trainer's"
    if reason:
        raise UserError(f"rollout=sglang cannot serve {family.files.name}, because {reason}: set rollout=embedded")


class Generation:
    """Samples from one `version` of the weights, whose tower is `tower_version`."""

    def __init__(self, policy: Policy, adapter: str | None, version: str, tower_version: str) -> None:
        self._family, self._adapter, self._version, self._tower_version = policy.family, adapter, version, tower_version
        banned = policy.bias.nonzero()[:, 0]
        self._bias = dict(zip(map(str, banned.tolist()), policy.bias[banned].tolist(), strict=True))

    def complete(self, client: Client, request: Request, sampling: SamplingSettings) -> list[Completion]:
        pictures = cache(self._pictures)
        prompts = [request.prompt + fork.history for fork in request.forks]

        def ask(prompts: list[Prompt], parameters: list[dict[str, Any]]) -> Any:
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
            return client.call("generate", body)

        if len(prompts) > 1 and not request.forks[0].history:
            # Forks that arrive together would each compute the prompt. SGLang's own `n` would give them one seed.
            ask([request.prompt], [{"max_new_tokens": 1, "temperature": 0}])
        answers = ask(prompts, [self._parameters(fork, sampling) for fork in request.forks])
        stops = StopStrings(sampling.stop, self._family)
        return [self._checked(*one, stops) for one in zip(answers, prompts, request.forks, strict=True)]

    def _collapsed(self, prompt: Prompt) -> list[int]:
        """One placeholder for each picture. The server expands them, and hangs if they are expanded already."""
        placeholder = self._family.image_token_id
        return [id_ for before, id_ in pairwise((-1, *prompt.token_ids)) if not before == id_ == placeholder]

    def _pictures(self, image: PromptImage) -> list[str]:
        """The very pixels that the trainer's tower sees, so that the server has nothing to resize."""
        family = self._family
        if isinstance(family, SmolVLM):
            tiles = list(map(Image.fromarray, family.tile_pixels(image)))
        else:
            check_family(family, has_video=isinstance(image, PromptFrames))
            tiles = [image.image.resize(family.seen_size(image), family.image_processor.resample)]
        return list(map(self._encoded, tiles))

    def _encoded(self, picture: Image.Image) -> str:
        """SGLang caches image features by the file's bytes, even across weight updates. So the file names the tower."""
        notes = PngImagePlugin.PngInfo()
        notes.add_text("tower", self._tower_version)
        picture.info.clear()  # the server would act on a transparent colour
        picture.save(file := io.BytesIO(), "PNG", compress_level=1, pnginfo=notes)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _parameters(self, fork: Fork, sampling: SamplingSettings) -> dict[str, Any]:
        # At top_k=1 SGLang reports log-probs without the temperature. A tiny top-p picks the same token.
        top_k, top_p = (-1, 1e-9) if sampling.top_k == 1 else (sampling.top_k or -1, sampling.top_p)
        return {
            "max_new_tokens": fork.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": top_k,
            "top_p": top_p,
            "sampling_seed": fork.seed,
            "stop_token_ids": sorted(self._family.stop_ids),
            "stop": sampling.stop or None,
            "ignore_eos": not self._family.stop_ids,
            "logit_bias": self._bias,
        }

    def _checked(self, answer: dict[str, Any], prompt: Prompt, fork: Fork, stops: StopStrings) -> Completion:
        info, token_ids = answer["meta_info"], tuple(answer["output_ids"])
        if (finish := info["finish_reason"])["type"] == "abort":
            raise (Refused if finish.get("status_code") == 400 else ServerError)(f"a reply was aborted: {finish}")
        if info["weight_version"] != self._version:
            raise ServerError("its weights are not the ones that this run sent")
        if tuple(seen := answer["prompt_token_ids"]) != prompt.token_ids:
            raise Refused(
                f"it read a prompt as {len(seen)} tokens that are not the trainer's {len(prompt)}. "
                "Start it with the same model, and with --mm-process-config and --mm-preprocess-cache-size-mb as in "
                "docs/servers.md"
            )
        end = stops.end_in(token_ids)
        if len(token_ids) < fork.max_new_tokens and not (end or self._family.stop_ids.intersection(token_ids[-1:])):
            raise Refused(
                f"it cut a reply off at {len(token_ids)} of {fork.max_new_tokens} tokens, after a prompt of "
                f"{len(prompt)}. Give it more memory or context, or set sampling.max_episode_tokens"
            )
        return Completion(token_ids[:end], tuple(logprob for logprob, *_ in info["output_token_logprobs"][:end]))
