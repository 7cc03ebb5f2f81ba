"""Sends generation requests to any kind of server, and checks its responses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

from PIL import Image, PngImagePlugin

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.models.policy import Policy
from vlm_rl.rollout.engine import Completion, Request, SampleRequest
from vlm_rl.rollout.server.client import Refused, ServerClient, ServerError
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt
from vlm_rl.utils.data_urls import data_url
from vlm_rl.utils.seeds import derive_seed

OTHER_WEIGHTS = "its weights are not the ones that this run sent"
_STOP_STRINGS = 4  # that every server takes


def refuse_unless_served(family: ModelFamily, name: str, otherwise: str | None = None) -> None:
    """`name` is the value of `rollout`. `otherwise` is a reason to refuse even a family that is supported."""
    reason = getattr(family, f"{name}_refusal") if isinstance(family, FastFamily) else "it is on the plain path"
    if reason := reason or otherwise:
        raise UserError(f"rollout={name} cannot serve {family.files.name}, because {reason}: set rollout=embedded")


class Aborted(ServerError):
    def __init__(self, replies: list[Completion]) -> None:
        super().__init__("a reply was aborted")
        self.replies = replies  # as far as they came


class Answer(NamedTuple):
    """What a server says of one sample. An aborted one may have no tokens, and then nothing else."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    is_aborted: bool
    prompt_ids: Sequence[int]
    weight_versions: set[str]
    has_stopped: bool = False  # at a stop token or string, which may be one that only the server stops at


class ServerGeneration(ABC):
    """Samples from one `version` of the weights. `tower_version` is the version of the vision tower's weights."""

    image_flags: ClassVar[str]  # that keep the server from resizing images

    def __init__(self, policy: Policy, adapter: str | None, version: str, tower_version: str) -> None:
        self._family, self._adapter, self._version, self._tower_version = policy.family, adapter, version, tower_version
        banned = policy.bias.nonzero()[:, 0]
        self._bias = dict(zip(map(str, banned.tolist()), policy.bias[banned].tolist(), strict=True))

    def complete(self, client: ServerClient, request: Request, sampling: SamplingSettings) -> list[Completion]:
        return self.resume(client, request, sampling, [Completion((), ())] * len(request.samples))

    def resume(
        self, client: ServerClient, request: Request, sampling: SamplingSettings, replies: Sequence[Completion]
    ) -> list[Completion]:
        """Each sample's reply, sampled on from what it has."""
        stops = [StopStrings([*sampling.stop, *sample.stop], self._family) for sample in request.samples]
        replies = list(replies)
        # SGLang also stops at the language model's own end token, where SmolVLM in transformers goes on.
        while not all(map(self._is_whole, request.samples, replies, stops)):
            self._extend(client, request, sampling, replies, stops)
        return replies

    def _extend(
        self,
        client: ServerClient,
        request: Request,
        sampling: SamplingSettings,
        replies: list[Completion],
        stops: Sequence[StopStrings],
    ) -> None:
        rest = {
            place: _rest_of(sample, reply)
            for place, (sample, reply) in enumerate(zip(request.samples, replies, strict=True))
            if not self._is_whole(sample, reply, stops[place])
        }
        answers = self._ask(client, Request(request.prompt, list(rest.values())), sampling)
        for (place, sample), answer in zip(rest.items(), answers, strict=True):
            prompt, before = request.prompt + sample.history, replies[place]
            if answer.token_ids:
                self._check(answer, prompt)
            token_ids = (*before.token_ids, *answer.token_ids)
            end = stops[place].end_in(token_ids, len(before.token_ids))
            replies[place] = Completion(token_ids[:end], (*before.logprobs, *answer.logprobs)[:end])
            may_go_on = answer.is_aborted or (answer.has_stopped and answer.token_ids)
            if not (may_go_on or self._is_whole(request.samples[place], replies[place], stops[place])):
                raise Refused(
                    f"it cut a reply off at {len(answer.token_ids)} of {sample.max_new_tokens} tokens, after a prompt "
                    f"of {len(prompt)}. Give it more memory or context, or set sampling.max_episode_tokens"
                )
        if any(one.is_aborted for one in answers) and not all(map(self._is_whole, request.samples, replies, stops)):
            raise Aborted(replies)

    @abstractmethod
    def _ask(self, client: ServerClient, request: Request, sampling: SamplingSettings) -> list[Answer]:
        """One for each sample."""

    def _stop_parameters(self, sample: SampleRequest, sampling: SamplingSettings) -> dict[str, Any]:
        """A string that the server is not told of still ends the reply, which is cut here."""
        stop_ids = self._family.stop_ids
        strings = [*sampling.stop, *sample.stop][: max(len(sampling.stop), _STOP_STRINGS)]
        return {"stop_token_ids": sorted(stop_ids), "stop": strings or None, "ignore_eos": not stop_ids}

    def _collapsed(self, prompt: Prompt) -> list[int]:
        """Keep one placeholder token for each image, because the server expands them."""
        placeholder = self._family.image_token_id
        return [id_ for before, id_ in pairwise((-1, *prompt.token_ids)) if not before == id_ == placeholder]

    def _encoded(self, picture: Image.Image) -> str:
        """SGLang caches image features by the file's bytes, even after an update, so the file holds the version."""
        notes = PngImagePlugin.PngInfo()
        notes.add_text("tower", self._tower_version)
        picture.info.clear()  # the server would act on a transparent colour
        return data_url(picture, "PNG", compress_level=1, pnginfo=notes)

    def _is_whole(self, sample: SampleRequest, reply: Completion, stops: StopStrings) -> bool:
        if not (token_ids := reply.token_ids):
            return False
        return (
            len(token_ids) >= sample.max_new_tokens or token_ids[-1] in self._family.stop_ids or stops.ends(token_ids)
        )

    def _check(self, answer: Answer, prompt: Prompt) -> None:
        if answer.weight_versions != {self._version}:
            raise ServerError(OTHER_WEIGHTS)
        if tuple(answer.prompt_ids) != prompt.token_ids:
            raise Refused(
                f"it read a prompt as {len(answer.prompt_ids)} tokens that are not the trainer's {len(prompt)}. "
                f"Start it with the same model, and with {self.image_flags} as in docs/servers.md"
            )


def _rest_of(sample: SampleRequest, reply: Completion) -> SampleRequest:
    if not (done := len(reply.token_ids)):
        return sample
    history = sample.history + Prompt(reply.token_ids)
    return replace(
        sample, seed=derive_seed(sample.seed, done), max_new_tokens=sample.max_new_tokens - done, history=history
    )
