"""Stand-ins, in plain torch, for the compiled CPU operators that vLLM's CUDA wheel lacks. For tests only."""

import numpy as np
import torch
import torch.nn.functional as F

_OPS = []


def register():
    """vLLM calls this in each of its processes."""
    from vllm.platforms import CpuArchEnum, current_platform

    if not current_platform.is_cpu():
        return
    # On x86 vLLM insists on triton-cpu. On any other CPU it takes its own model runner that needs no Triton.
    type(current_platform).get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    for op in _OPS:
        setattr(torch.ops._C, op.__name__, op)  # enough in eager mode, where nothing reads a schema
    torch.cpu._is_avx512_bf16_supported = lambda: False  # such CPUs are given further compiled operators
    _allow_recurrent_layers_in_float32()
    _pass_image_ranges_to_attention()
    _allow_lora_beside_experts()
    _inspect_models_in_process()


def _allow_recurrent_layers_in_float32():
    """This is vLLM's own function without its check for bfloat16, which only the compiled operators need."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as gdn

    def core(
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        core_attn_out: torch.Tensor,
        layer_name: gdn.LayerNameType,
    ) -> None:
        context = gdn.get_forward_context()
        layer = context.no_compile_layers[gdn._resolve_layer_name(layer_name)]
        if context.attn_metadata is not None:
            gdn._cpu_gdn_attention_nonspec(layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, core_attn_out)

    gdn.cpu_gdn_attention_core = core


def _pass_image_ranges_to_attention():
    """vLLM works out which tokens see each other both ways. Its GPU kernels are told, and its CPU kernel is not."""
    from vllm.v1.attention.backends import cpu_attn

    class StandInBuilder(cpu_attn.CPUAttentionMetadataBuilder):
        def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
            metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
            metadata.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges or {}
            return metadata

    class StandInAttention(cpu_attn.CPUAttentionBackendImpl):
        """A run refuses Gemma 3 on the real class, by its name."""

    cpu_attn.CPUAttentionBackend.get_builder_cls = staticmethod(lambda: StandInBuilder)
    cpu_attn.CPUAttentionBackend.get_impl_cls = staticmethod(lambda: StandInAttention)


def _allow_lora_beside_experts():
    """With LoRA on, vLLM wants Triton for the experts, although a run puts no adapter on them."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)


def _inspect_models_in_process():
    """vLLM would import itself again for each new architecture, to keep CUDA out of this process."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def _op(function):
    _OPS.append(function)
    return function


def _spans(slots, starts):
    """For each request of a batch: its row, its slot in the runner's tables, and its first and past-last token."""
    edges = starts.tolist()
    return [(row, slot, edges[row], edges[row + 1]) for row, slot in enumerate(slots.tolist())]


@_op
def init_cpu_memory_env(nodes):
    pass


@_op
def get_scheduler_metadata(*arguments):
    return torch.empty(0)


@_op
def cpu_attn_reshape_and_cache(key, value, keys, values, places, *unused):
    real = (places[: len(key)] >= 0).nonzero()[:, 0]
    block, offset = places[real] // keys.shape[2], places[real] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[real], value[real]


@_op
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, tables, softcap, images, sinks, mixed, *_
):
    """The mask is that of vLLM's GPU kernels: causal and within the window, or else within one image."""
    if not causal or softcap or any(each is not None for each in (alibi, sinks, mixed)):
        raise NotImplementedError("the stand-in has no other kind of attention")
    for row, length, first, end in _spans(lengths, starts):
        blocks = tables[row, : -(-length // keys.shape[2])].long()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (keys, values))
        key_at = torch.arange(length)
        query_at = key_at[length - (end - first) :, None]
        visible = (key_at <= query_at) & (query_at - key_at < (window if window > 0 else length))
        for start, last in images.get(row, ()):
            visible |= (start <= query_at) & (query_at <= last) & (start <= key_at) & (key_at <= last)
        q = query[first:end].transpose(0, 1)
        mixture = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out[first:end] = mixture.transpose(0, 1)


@_op
def causal_conv1d_update_cpu_vec(inputs, states, weight, bias, activation, slots, starts, padding):
    if bias is not None or activation != "silu" or starts is not None:
        raise NotImplementedError("the stand-in has Qwen3.5's convolution only")
    window = torch.cat([states[slots], inputs[..., None]], dim=-1)
    states[slots] = window[..., 1:]
    return F.silu((window * weight).sum(-1))


@_op
def fused_gdn_gating_cpu(log_rate, a, b, bias):
    return (-log_rate.exp() * F.softplus(a.float() + bias))[None], b.sigmoid()[None]


@_op
def chunk_gated_delta_rule_cpu(
    queries, keys, values, decay, beta, states, _, starts, head_first, normalise, slots, eps
):
    """One token at a time. It normalises with the epsilon of vLLM's GPU kernels, which is transformers' too."""
    if head_first or not normalise:
        raise NotImplementedError("the stand-in has Qwen3.5's delta rule only")
    q, k = (
        (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            states.shape[1] // one.shape[1], 1
        )
        for one in (queries[0].float(), keys[0].float())
    )
    out = torch.empty_like(values)
    for _, slot, first, end in _spans(slots, starts):
        state = states[slot]  # [head, key, value]
        for at in range(first, end):
            state *= decay[0, at, :, None, None].exp()
            error = values[0, at, :, None] - k[at, :, None] @ state
            state += k[at, :, :, None] * beta[0, at, :, None, None] * error
            out[0, at] = (q[at, :, None] @ state)[:, 0] * q.shape[-1] ** -0.5
    return out, states


@_op
def fused_sigmoid_gating_delta_rule_update_cpu(log_rate, bias, q, k, v, a, b, states, slots, starts, normalise, *_):
    decay, beta = fused_gdn_gating_cpu(log_rate, a, b, bias)
    out, _ = chunk_gated_delta_rule_cpu(q, k, v, decay, beta, states, True, starts, False, normalise, slots, None)
    return out.transpose(0, 1)


@_op
def gelu_quick(out, inputs):
    out.copy_(inputs * torch.sigmoid(1.702 * inputs))


@_op
def prepack_moe_weight(weight, packed, isa):
    packed.copy_(weight)


@_op
def cpu_fused_moe(out, hidden, gate_up, down, gate_up_bias, down_bias, shares, chosen, is_weighted, activation, isa):
    if gate_up_bias is not None or down_bias is not None or is_weighted or activation != "silu":
        raise NotImplementedError("the stand-in has Qwen's experts only")
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen.long()], hidden).chunk(2, -1)
    out.copy_(torch.einsum("tkoi,tki,tk->to", down[chosen.long()], F.silu(gate) * up, shares))


@_op
def gather_block_table_cpu(tables, out, slots, counts, padded):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = tables[slot, : counts[slot]]


@_op
def compute_slot_mapping_cpu(tables, places, slots, starts, positions, block_size, enabled, padding):
    places.fill_(padding)
    for _, slot, first, end in _spans(slots, starts) if enabled else ():
        at = positions[first:end]
        places[first:end] = tables[slot, at // block_size] * block_size + at % block_size


@_op
def prepare_prefill_inputs_cpu(inputs, lookahead, slots, starts, tokens, prompt_lengths, computed):
    """Only speculative decoding reads `lookahead`, so it is left alone."""
    for _, slot, first, end in _spans(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            inputs[first:end] = tokens[slot, computed[slot] :][: end - first]


@_op
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, first, end in _spans(slots, starts):
        positions[first:end] = computed[slot] + torch.arange(end - first)
        lengths[row] = computed[slot] + end - first


@_op
def prepare_mrope_positions_cpu(positions, prompt_positions, shifts, slots, starts, prompt_lengths, computed):
    by_slot = prompt_positions.unflatten(0, (-1, len(positions)))
    for _, slot, first, end in _spans(slots, starts):
        at = computed[slot] + torch.arange(end - first)
        positions[:, first:end] = by_slot[slot][:, at] if computed[slot] < prompt_lengths[slot] else at + shifts[slot]


@_op
def combine_sampled_and_draft_tokens_cpu(
    inputs, slots, latest, starts, lengths, prompt_lengths, drafts, edges, count, new
):
    if count != len(slots) or new != 1:
        raise NotImplementedError("the stand-in has no speculative decoding")
    last = starts[1 : count + 1].long() - 1
    decoding = lengths[:count] > prompt_lengths[slots]
    inputs[last[decoding]] = latest.flatten()[slots[decoding]].to(inputs.dtype)
    return last


@_op
def post_update_cpu(slots, computed, latest, histogram, sampled, accepted, rejected, starts, tokens, totals):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : accepted[row]].tolist():
            latest[slot] = tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if histogram is not None:
                histogram[slot, token] += 1
        computed[slot] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@_op
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    targets = torch.zeros(count, dtype=torch.long)
    for _, slot, first, end in _spans(slots, starts):
        following = tokens[slot, computed[slot] + 1 :][: end - first]
        targets[first : first + len(following)] = following
    return targets


@_op
def apply_logit_bias_cpu(
    logits, slots, positions, n_allowed, allowed, n_biased, biased, biases, min_lengths, n_stops, restore, stops, check
):
    if check:
        raise NotImplementedError("the stand-in has no min_tokens with structured outputs")
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if n_allowed[slot]:
            scores[~torch.isin(torch.arange(len(scores)), allowed[slot, : n_allowed[slot]])] = -torch.inf
        scores[biased[slot, : n_biased[slot]]] += biases[slot, : n_biased[slot]]
        if position + 1 < min_lengths[slot]:
            scores[stops[slot, : n_stops[slot]]] = -torch.inf


@_op
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, divide, *unused):
    """The noise is a function of seed and position alone, as the real noise is, but it is not the same noise."""
    scores = logits.to(torch.float64, copy=True)
    for row, slot, position in zip(scores, slots.tolist(), positions.tolist(), strict=True):
        if temperatures[slot] > 0:
            row /= temperatures[slot] if divide else 1
            row += torch.from_numpy(np.random.default_rng((int(seeds[slot]) % 2**64, position)).gumbel(size=len(row)))
    return scores.argmax(-1)
