"""Where the parts of transformers' weights lie in Megatron's. One description serves both directions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from vlm_rl.backends.megatron.lora import adapt_column, adapt_row
from vlm_rl.models.shards import Fragment


@dataclass(frozen=True, slots=True)
class Piece:
    """`theirs[part]` is the `rows` of each of the equal `blocks` that `ours` is made of."""

    ours: Any  # this rank's parameter
    theirs: Tensor  # the policy's, which may be only a shape
    part: tuple[slice | int, ...] = ()  # empty if every tensor-parallel rank holds it all
    blocks: int = 1
    rows: slice = field(default_factory=lambda: slice(None))

    def read(self, local: Tensor, whole: Tensor) -> None:
        """From a tensor shaped like `theirs` into one shaped like `ours`."""
        target, source = self._views(local, whole)
        target.copy_(source)

    def write(self, local: Tensor, whole: Tensor) -> None:
        source, target = self._views(local, whole)
        target.copy_(source)

    def fragment(self, run: slice, values: Tensor) -> Fragment:
        """The part of this piece among `values`, which are a `run` of `ours` flattened."""
        local = values.new_zeros(self.ours.shape)
        held = torch.zeros_like(local, dtype=torch.bool)
        local.view(-1)[run], held.view(-1)[run] = values.flatten(), True
        local, held = (one.unflatten(0, (self.blocks, -1))[:, self.rows].flatten() for one in (local, held))
        return Fragment(self.part, int(held.byte().argmax()) if len(held) else 0, local[held])

    @property
    def is_original(self) -> bool:
        """False for a copy of what another rank of the replica holds."""
        is_first = bool(self.part) or parallel_state.get_tensor_model_parallel_rank() == 0
        return is_first and not getattr(self.ours, "shared", False)

    def _views(self, local: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        shape = (self.blocks, -1)
        return local.unflatten(0, shape)[:, self.rows], whole[self.part].unflatten(0, shape)


def decoder_pieces(gpt: Any, model: Any) -> Iterator[Piece]:
    """Of the layers on this stage. Linear layers get the adapters that `model`'s have."""
    decoder = model.get_decoder()
    if gpt.pre_process:
        yield _vocabulary(gpt.embedding.word_embeddings.weight, model.get_input_embeddings().weight)
    for layer in gpt.decoder.layers:
        yield from _layer(layer, decoder.layers[layer.layer_number - 1])
    if gpt.post_process:
        yield Piece(gpt.decoder.final_layernorm.weight, decoder.norm.weight)
        if gpt.output_layer.weight is not None:  # else it is this stage's own embedding
            yield _vocabulary(gpt.output_layer.weight, model.get_output_embeddings().weight)


def own_range(size: int) -> slice:
    """This tensor-parallel rank's, if each has `size`."""
    start = parallel_state.get_tensor_model_parallel_rank() * size
    return slice(start, start + size)


def _vocabulary(ours: Tensor, theirs: Tensor) -> Piece:
    """The last rank's rows may end in padding."""
    part = own_range(len(ours))
    return Piece(ours, theirs, (part,), rows=slice(min(part.stop, len(theirs)) - part.start))


def _layer(ours: Any, theirs: Any) -> Iterator[Piece]:
    attention, source = ours.self_attention, theirs.self_attn
    yield Piece(ours.input_layernorm.weight, theirs.input_layernorm.weight)
    yield Piece(ours.pre_mlp_layernorm.weight, theirs.post_attention_layernorm.weight)
    if hasattr(source, "q_norm"):
        yield Piece(attention.q_layernorm.weight, source.q_norm.weight)
        yield Piece(attention.k_layernorm.weight, source.k_norm.weight)
    # A block for each KV head: its query heads, its key and its value.
    projections, kv_heads = [source.q_proj, source.k_proj, source.v_proj], attention.num_query_groups_per_partition
    yield from _column(attention.linear_qkv, projections, kv_heads)
    yield from _row(attention.linear_proj, source.o_proj)
    if hasattr(theirs.mlp, "experts"):
        yield from _experts(ours.mlp, theirs.mlp)
    else:
        yield from _column(ours.mlp.linear_fc1, [theirs.mlp.gate_proj, theirs.mlp.up_proj], 1)
        yield from _row(ours.mlp.linear_fc2, theirs.mlp.down_proj)


def _column(ours: Any, fused: list[Any], blocks: int) -> Iterator[Piece]:
    """Several linear layers as one, with their outputs split over the ranks."""
    sizes = [linear.out_features // parallel_state.get_tensor_model_parallel_world_size() for linear in fused]
    edges = pairwise([0, *accumulate(size // blocks for size in sizes)])
    adapters = adapt_column(ours, fused, sizes, blocks)
    for linear, size, (start, stop), adapter in zip(fused, sizes, edges, adapters, strict=True):
        part = (own_range(size),)
        yield Piece(ours.weight, linear.weight, part, blocks, slice(start, stop))
        if linear.bias is not None:
            yield Piece(ours.bias, linear.bias, part, blocks, slice(start, stop))
        if adapter:
            yield Piece(adapter.down, linear.lora_A.default.weight)
            yield Piece(adapter.up, linear.lora_B.default.weight, part)


def _row(ours: Any, linear: Any) -> Iterator[Piece]:
    """A linear layer with its inputs split over the ranks."""
    part = (slice(None), own_range(ours.weight.shape[1]))
    yield Piece(ours.weight, linear.weight, part)
    if adapter := adapt_row(ours, linear):
        yield Piece(adapter.down, linear.lora_A.default.weight, part)
        yield Piece(adapter.up, linear.lora_B.default.weight)


def _experts(ours: Any, theirs: Any) -> Iterator[Piece]:
    yield Piece(ours.router.weight, theirs.gate.weight)
    for name, stacked in (("linear_fc1", theirs.experts.gate_up_proj), ("linear_fc2", theirs.experts.down_proj)):
        for local, expert in enumerate(ours.local_expert_indices):
            grouped = ours.config.moe_grouped_gemm
            path = f"{name}.weight{local}" if grouped else f"local_experts.{local}.{name}.weight"
            yield Piece(ours.experts.get_parameter(path), stacked, (expert,))
