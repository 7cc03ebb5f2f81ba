"""One rank's part of the model: Megatron's GPTModel on packs, with the tower before it and the scores after."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from vlm_rl.backends.megatron.logprobs import split_logprobs_and_entropy
from vlm_rl.backends.megatron.lora import adapters_switched_off
from vlm_rl.backends.megatron.model import PackLayout, gpt_arguments
from vlm_rl.backends.megatron.pieces import Piece, decoder_pieces, own_range
from vlm_rl.models.ops.attention import TreeAttention
from vlm_rl.models.ops.kernels import recompute_layers
from vlm_rl.models.ops.logprobs import vocabulary_bias
from vlm_rl.models.packing import Pack
from vlm_rl.models.parts import vision_parameters
from vlm_rl.models.policy import Bundle, FastPolicy, pack_episodes
from vlm_rl.models.scores import Scores
from vlm_rl.settings import BackendSettings


class PipelineStage(GPTModel):
    """Its weights are empty until they are read through `pieces`.

    Stages pass on a stream, [tokens, 1 + levels, hidden]: the hidden states, and the DeepStack levels that no layer
    has taken yet. So a level reaches its layer on any stage, and its gradient comes back the same way.
    """

    def __init__(self, policy: FastPolicy, layout: BackendSettings, frozen: bool = False) -> None:
        super().__init__(**gpt_arguments(policy, layout))
        self.pieces = list(decoder_pieces(self, policy.model))
        trained_vision = [weight for weight in vision_parameters(policy.model).values() if weight.requires_grad]
        copies: dict[Tensor, Tensor] = {}
        if self.pre_process:
            copies = {weight: nn.Parameter(torch.empty_like(weight, device=policy.device)) for weight in trained_vision}
        self.vision = nn.ParameterList(copies.values())
        whole = [Piece(ours, theirs) for theirs, ours in copies.items()]
        # Not a submodule: Megatron must neither see its other weights nor put it in training mode.
        self.__dict__["_policy"] = policy.clone(copies, own_features=frozen) if copies else policy
        if copies and layout.gradient_checkpointing:  # Megatron recomputes only its own layers
            recompute_layers(self._policy.model)
        self.value_head = copy.deepcopy(policy.value_head) if self.post_process else None
        if self.value_head and policy.value_head:
            whole += map(Piece, self.value_head.parameters(), policy.value_head.parameters())
        self.pieces += whole
        for piece in whole:  # every tensor-parallel rank computes the same gradient, but for a GPU's rounding
            piece.ours.average_gradients_across_tp_domain = True
        self.to(policy.device)
        for piece in self.pieces:
            piece.ours.detach().zero_()
            piece.ours.requires_grad = piece.theirs.requires_grad and not frozen
            piece.ours.tensor_model_parallel = bool(piece.part)  # the gradient's norm counts the others once

        family, rows = policy.family, own_range(self.vocab_size // layout.tensor_parallel)
        known = min(family.chat.vocab_size, len(policy.bias))
        self._bias = vocabulary_bias(self.vocab_size, known, family.placeholder_ids)[rows].to(policy.device)
        for depth, layer in enumerate(self.decoder.layers):
            layer.register_forward_hook(partial(_add_level, depth), with_kwargs=True)

    def forward(self, bundles: Sequence[Bundle], temperature: float) -> Tensor | Scores:
        """The scores on the last stage, and the stream on the others."""
        policy = self._policy
        multiple_of = self.tp_group.size() if self.config.sequence_parallel else 1
        packed, places, targets = pack_episodes(bundles, policy.family, policy.device, multiple_of)

        stream = self._embed(packed) if self.pre_process else self.decoder.input_tensor
        hidden, levels = stream[:, :1].contiguous(), stream[:, 1:]
        cos, sin = policy.model.get_decoder().rotary_emb(hidden, policy.family.rotary_input(packed.positions))
        attend = TreeAttention(list(packed.paths.values()), policy.device)
        layout = PackLayout(attend=attend, cos=cos[0, :, None], sin=sin[0, :, None])
        self.decoder.set_input_tensor(hidden)
        hidden = self.decoder(hidden, None, context=levels if levels.numel() else None, packed_seq_params=layout)
        self.decoder.set_input_tensor(None)
        if self.post_process:
            return self._score(hidden, places, targets, temperature)
        return torch.cat((hidden, levels[:, len(self.decoder.layers) :]), dim=1)

    def weights_changed(self) -> None:
        self._policy.weights_changed()

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        with adapters_switched_off(self), self._policy.without_adapters():
            yield

    def _embed(self, packed: Pack) -> Tensor:
        stream = self.embedding(packed.token_ids[None], None)
        if (pad := self._policy.model.get_input_embeddings().padding_idx) is not None:  # transformers never trains it
            stream = torch.where((packed.token_ids == pad)[:, None, None], stream.detach(), stream)
        if packed.images:
            features = torch.cat(self._policy.image_features(packed.images)).index_select(0, packed.feature_index)
            stream = F.pad(stream, (0, 0, 0, features.shape[1] - 1)).index_copy(0, packed.image_places, features)
        if self.config.sequence_parallel:
            stream = tensor_parallel.scatter_to_sequence_parallel_region(stream)
        if torch.is_grad_enabled() and not stream.requires_grad:
            # Recomputed layers go backward only if their input does, and experts need the same pass on every rank.
            stream = stream.detach().requires_grad_()
        return stream

    def _score(self, hidden: Tensor, places: Tensor, targets: Tensor, temperature: float) -> Scores:
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        hidden = hidden.squeeze(1).index_select(0, places)
        tied = self.share_embeddings_and_output_weights
        head = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        logprobs, entropy = split_logprobs_and_entropy(hidden, head, self._bias, targets, temperature, self.tp_group)
        return Scores.of(logprobs, entropy, self.value_head(hidden) if self.value_head else None)


def _add_level(depth: int, _: nn.Module, __: Any, keywords: dict[str, Any], outputs: Any) -> Any:
    """The levels travel as cross-attention's `context`, which a recomputed layer returns a gradient for."""
    levels = keywords["context"]
    if levels is None or depth >= levels.shape[1]:
        return outputs
    return outputs[0] + levels[:, depth, None], *outputs[1:]
