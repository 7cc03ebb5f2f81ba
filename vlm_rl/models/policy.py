"""A transformers model as the trainer and the embedded engine use it."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.models.ops.attention import Attend, indexes_of
from vlm_rl.models.ops.logprobs import float_matmul, likeliest_tokens, logprobs_and_entropy, vocabulary_bias
from vlm_rl.models.ops.recurrent import TreeMixer
from vlm_rl.models.packing import Pack, pack
from vlm_rl.models.parts import lora_switched_off, vision_parameters
from vlm_rl.models.prefix_tree import PrefixTree
from vlm_rl.models.scores import Scores
from vlm_rl.models.vision_cache import VisionCache
from vlm_rl.types import Episode, Observation, Prompt, PromptImage, PromptSize
from vlm_rl.utils.batching import runs_that_fit

_GPU_BATCH_TOKENS = 8192  # of images, in one pass through the tower


@dataclass(frozen=True, slots=True)
class Bundle:
    """Episodes that share a prompt: a group, or the part of one that fits a pack."""

    prompt: Prompt
    episodes: Sequence[Episode]
    views: Mapping[str, "Bundle"] = field(default_factory=dict)  # the same replies, which go through the same pass
    # [sampled tokens, k]: further token ids to score at each position. They are set just before the pass.
    candidates: Tensor | None = field(default=None, compare=False)

    def part(self, indexes: Sequence[int]) -> "Bundle":
        views = {name: view.part(indexes) for name, view in self.views.items()}
        return Bundle(self.prompt, [self.episodes[index] for index in indexes], views)


class ValueHead(nn.Module):
    """Starts at zero, and normalises its input so that one learning rate suits any model."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden_size))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.float(), hidden.shape[-1:]) @ self.weight + self.bias


class Policy(nn.Module):
    """Always in eval mode: dropout would make an on-policy ratio differ from 1."""

    bias: Tensor

    def __init__(self, model: Any, family: ModelFamily, with_values: bool, vision_cache: VisionCache) -> None:
        super().__init__()
        self.model: Any = model.eval()
        self.family = family
        self.vision_cache = vision_cache
        self.inherited: set[str] = set()  # weights that differ from the base model's though they may not train
        self.continues_adapter = False  # then the model that it began as is not itself without adapters
        vocabulary, hidden_size = model.get_output_embeddings().weight.shape
        device = next(model.buffers(), model).device  # the weights themselves may be only shapes
        self.value_head = ValueHead(hidden_size).to(device) if with_values else None
        bias = vocabulary_bias(vocabulary, family.chat.vocab_size, family.placeholder_ids)
        self.register_buffer("bias", bias.to(device), persistent=False)
        self.trains_vision = any(parameter.requires_grad for parameter in vision_parameters(model).values())

    @property
    def device(self) -> torch.device:
        return self.bias.device

    def forward(self, bundles: Sequence[Bundle], temperature: float, top_k: int = 0) -> Scores:
        """The scores of every sampled token, episodes end to end. With `top_k`, the likeliest tokens are candidates."""
        raise NotImplementedError

    def clone(self, replacements: Mapping[Tensor, Tensor], own_features: bool) -> Self:
        """A copy that has other tensors in place of some of the weights, and shares the rest."""
        shared = [self.family, *self.parameters(), *([] if own_features else [self.vision_cache])]
        memo = {id(item): item for item in shared} | {id(old): new for old, new in replacements.items()}
        return copy.deepcopy(self, memo)

    def layers_called_once(self) -> Sequence[nn.Module]:
        """Layers that every `forward` calls exactly once, whatever it is given."""
        return []

    def preprocess_images(self, messages: Observation) -> None:
        """On any thread, ahead of the passes that will read them."""

    def weights_changed(self) -> None:
        """Forget whatever the old weights computed."""
        if self.trains_vision:
            self.vision_cache.clear()

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        self.weights_changed()
        with lora_switched_off(self.model):
            yield
        self.weights_changed()


class FastPolicy(Policy):
    """Computes each image and prompt once, and logits at reply positions only."""

    family: FastFamily

    def __init__(self, model: Any, family: FastFamily, with_values: bool, vision_cache: VisionCache) -> None:
        super().__init__(model, family, with_values, vision_cache)
        family.check_layers(model)
        family.take_over_attention(model)

    def forward(self, bundles: Sequence[Bundle], temperature: float, top_k: int = 0) -> Scores:
        packed, places, targets = pack_episodes(bundles, self.family, self.device)
        attend = TreeMixer(list(packed.paths.values()), self.device, packed.is_two_way)
        hidden = self.read(packed, attend).index_select(0, places)
        self.check_reached(attend.reached)
        head = self.model.get_output_embeddings().weight
        ids = likeliest_tokens(hidden, head, self.bias, temperature, top_k) if top_k else None
        targets = targets if ids is None else torch.cat([targets, ids], dim=1)
        logprobs, entropy = logprobs_and_entropy(hidden, head, self.bias, targets, temperature)
        return Scores.of(logprobs, entropy, self.value_head(hidden) if self.value_head else None, ids)

    def check_reached(self, layers: Collection[int]) -> None:
        """`layers` are those that came to a pack's `attend`. Any other took the whole pack for one sequence."""
        if missing := [depth for depth in range(len(self.model.get_decoder().layers)) if depth not in layers]:
            raise UserError(
                f"layer {missing[0]} of {self.family.files.name} mixes tokens without the fast path's attention, so a "
                "group's replies would see one another: set model.family=plain, or to a family that takes it over"
            )

    def layers_called_once(self) -> Sequence[nn.Module]:
        return self.model.get_decoder().layers

    def read(self, packed: Pack, attend: Attend) -> Tensor:
        """The last hidden states of a pack, [tokens, hidden]."""
        hidden = self.model.get_input_embeddings()(packed.token_ids)
        if not packed.images:
            return self._decode(hidden, packed.positions, attend)
        features = torch.cat(self.image_features(packed.images)).index_select(0, packed.feature_index)
        embeddings, *deepstack = features.unbind(1)
        hidden = hidden.index_copy(0, packed.image_places, embeddings)
        return self._decode(hidden, packed.positions, attend, [(packed.image_places, level) for level in deepstack])

    def read_next(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The last hidden states of one new token for each sequence being decoded."""
        return self._decode(self.model.get_input_embeddings()(token_ids), positions[None], attend)

    def logits(self, hidden: Tensor) -> Tensor:
        return float_matmul(hidden, self.model.get_output_embeddings().weight.T)

    def preprocess_images(self, messages: Observation) -> None:
        self.family.preprocess_ahead(messages, lambda one: self.trains_vision or one.digest not in self.vision_cache)

    def image_features(self, images: Sequence[PromptImage]) -> list[Tensor]:
        if self.trains_vision and torch.is_grad_enabled():
            return self._encode(images)
        found = {image: self.vision_cache.get(image.digest, self.device) for image in images}
        missing = [image for image, features in found.items() if features is None]
        with torch.no_grad():
            for image, features in zip(missing, self._encode(missing), strict=True):
                self.vision_cache.put(image.digest, features, image.transient, image.image)
                found[image] = features
        return [known for image in images if (known := found[image]) is not None]

    def _encode(self, images: Sequence[PromptImage]) -> list[Tensor]:
        budget = _GPU_BATCH_TOKENS if self.bias.is_cuda else self.family.cpu_batch_tokens
        batches = runs_that_fit(images, lambda batch: sum(image.num_tokens for image in batch) <= budget)
        return [features for batch in batches for features in self.family.encode_images(self.model, batch)]

    def _decode(
        self, hidden: Tensor, positions: Tensor, attend: Attend, deepstack: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> Tensor:
        decoder = self.model.get_decoder()
        hidden = hidden[None]
        if self.trains_vision and torch.is_grad_enabled():
            hidden.requires_grad_()  # so that a pack with no image goes backward in the same order, as FSDP needs
        rotary = self.family.rotary(decoder, hidden, positions)
        for depth, layer in enumerate(decoder.layers):
            hidden = layer(hidden, position_embeddings=rotary[depth], attend=attend)
            if depth < len(deepstack):
                places, level = deepstack[depth]
                hidden = hidden.index_add(1, places, level[None])
        return decoder.norm(hidden)[0]


def pack_episodes(
    bundles: Sequence[Bundle], family: FastFamily, device: torch.device, multiple_of: int = 1
) -> tuple[Pack, Tensor, Tensor]:
    """The pack, the place in it that predicts each sampled token, and `target_ids`."""
    tree, ends = PrefixTree(family.placeholder_ids), []
    for bundle in bundles:
        tree.add(bundle.prompt)  # so that its replies share it, however short it is
        for episode in bundle.episodes:
            for number, (tokens, sampled) in enumerate(episode.transcripts(bundle.prompt)):
                # A later context forks from the one before it anyway, so all that they have in common is shared.
                shares_all = number > 0 and not family.recurrent_layers
                inputs = tokens.without_last(PromptSize(1))  # the last token is only a target
                ends.append((tree.add(inputs, shares_all), sampled))
    if padding := -tree.size % multiple_of:
        tree.add_apart(Prompt((family.end_of_turn_id,) * padding))
    packed = pack(tree, family, device)
    # A shift by one would be wrong: the token before a fork predicts the first token of every branch.
    places = np.concatenate([indexes_of(packed.paths[end])[np.array(sampled, dtype=int) - 1] for end, sampled in ends])
    return packed, torch.from_numpy(places).to(device), target_ids(bundles).to(device)


def target_ids(bundles: Sequence[Bundle]) -> Tensor:
    """A row for each sampled token: its id, and then its candidates. The views come last and have none: they get 0."""
    sampled = torch.tensor([id_ for bundle in bundles for one in bundle.episodes for id_ in one.reply_token_ids])[
        :, None
    ]
    if not (own := [bundle.candidates for bundle in bundles if bundle.candidates is not None]):
        return sampled
    candidates = torch.cat(own)
    return torch.cat([sampled, F.pad(candidates, (0, 0, 0, len(sampled) - len(candidates)))], dim=1)
