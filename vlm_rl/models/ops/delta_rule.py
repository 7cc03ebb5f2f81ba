"""A causal convolution and the gated delta rule, over sequences that lie end to end and each have a starting state."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_rl.models.ops.attention import Lengths
from vlm_rl.models.ops.self_check import agrees, noise, with_gradients

_CHUNK = 64


def causal_convolution(inputs: Tensor, weight: Tensor, lengths: Lengths, past: Tensor | None) -> tuple[Tensor, Tensor]:
    """`inputs` is [tokens, channels], `weight` [channels, width], and `past` [sequences, width - 1, channels].

    Returns the outputs and the new past.
    """
    count, reach = len(lengths.each), weight.shape[1] - 1
    past = inputs.new_zeros(count, reach, inputs.shape[1]) if past is None else past
    if len(inputs) == count:
        rows = torch.cat([past, inputs[:, None]], dim=1)
        return (rows * weight.T).sum(1), rows[:, 1:]
    own = inputs.split(lengths.each)
    rows = torch.cat([part for pair in zip(past, own, strict=True) for part in pair])
    taps = weight.T.contiguous()
    outputs = sum(rows[tap : len(rows) - reach + tap] * taps[tap] for tap in range(reach + 1))
    sizes = [size for length in lengths.each for size in (length, reach)]
    assert isinstance(outputs, Tensor)
    return torch.cat(outputs.split(sizes[:-1])[::2]), torch.stack(rows.split(sizes)[1::2])


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, lengths: Lengths, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Of [tokens, heads, size], with the log of the decay and beta as [tokens, heads].

    A state is [sequences, heads, key size, value size], in float32. Queries and keys are normalised here.
    """
    if state is None:
        state = value.new_zeros(len(lengths.each), key.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
    uses_fla = query.is_cuda and query.dtype == torch.bfloat16 and len(query) > len(state)
    kernel = in_fla if uses_fla and _fla_agrees(*state.shape[1:], query.device) else in_torch
    return kernel(query, key, value, decay, beta, state, lengths)


def in_fla(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, state = chunk_gated_delta_rule(
        *(tensor[None].contiguous() for tensor in (query, key, value)),
        g=decay[None],
        beta=beta[None],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=lengths.offsets.long(),
    )
    return output[0], state


def in_torch(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """Sequences of about one length are padded to a batch. With no decay and a beta of 0, padding changes no state."""
    dtype, device = value.dtype, value.device
    inputs = [_unit(query) * query.shape[-1] ** -0.5, _unit(key), value.float(), decay.float(), beta.float()]
    if len(query) == len(state):
        output, state = _one_token(*inputs, state)
        return output.to(dtype), state
    inputs = [torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])]) for tensor in inputs]
    each, starts = np.array(lengths.each), np.cumsum([0, *lengths.each])
    buckets = defaultdict(list)
    for number, length in enumerate(lengths.each):
        buckets[(max(length, 16) - 1).bit_length()].append(number)
    outputs, states, places = [], [], []
    for numbers in buckets.values():
        chunks = -(-each[numbers].max() // _CHUNK)
        steps = np.arange(-(-each[numbers].max() // chunks) * chunks)
        index = np.where(steps < each[numbers, None], starts[numbers, None] + steps, len(query)).ravel()
        padded = [tensor.index_select(0, torch.from_numpy(index).to(device)) for tensor in inputs]
        batch = [tensor.unflatten(0, (len(numbers), int(chunks), -1)).movedim(3, 1) for tensor in padded]
        output, after = _in_chunks(*batch, state[numbers])
        outputs.append(output.movedim(1, 3).flatten(0, 2))
        states.append(after)
        places.append(index)
    rows = np.concatenate(places).argsort(kind="stable")[: len(query)]
    sequences = np.concatenate(list(buckets.values())).argsort()
    output = torch.cat(outputs).index_select(0, torch.from_numpy(rows).to(device))
    return output.to(dtype), torch.cat(states).index_select(0, torch.from_numpy(sequences).to(device))


def _unit(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def _one_token(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, decay, beta, state = inputs
    in_place = state if torch.is_inference_mode_enabled() else None  # while decoding, where no old state is needed
    state = torch.mul(state, decay.exp()[..., None, None], out=in_place)
    correction = (value - (key[..., None, :] @ state)[..., 0, :]) * beta[..., None]
    state = torch.addcmul(state, key[..., None], correction[..., None, :], out=in_place)
    return (query[..., None, :] @ state)[..., 0, :], state


def _in_chunks(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Of [sequences, heads, chunks, tokens, ...]. Within a chunk, the tokens' corrections solve a triangular system."""
    query, key, value, decay, beta, state = inputs
    total, size = decay.cumsum(-1), decay.shape[-1]
    is_ahead = torch.ones(size, size, dtype=torch.bool, device=key.device).triu(1)
    between = (total[..., :, None] - total[..., None, :]).masked_fill(is_ahead, -torch.inf).exp()
    since_start, until_end = total.exp()[..., None], (total[..., -1:] - total).exp()[..., None]
    system = key @ key.mT * between * beta[..., None]
    wanted = torch.cat([value, key * since_start], -1) * beta[..., None]
    solved = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    written, erased = solved.split([value.shape[-1], key.shape[-1]], -1)
    parts = (written, erased, query * since_start, query @ key.mT * between, key * until_end, since_start[..., -1:, :])
    outputs = []
    for own, erase, reader, scores, writer, kept in zip(*(part.unbind(2) for part in parts), strict=True):
        corrections = own - erase @ state
        outputs.append(reader @ state + scores @ corrections)
        state = state * kept + writer.mT @ corrections
    return torch.stack(outputs, 2), state


@cache
def _fla_agrees(heads: int, key_size: int, value_size: int, device: torch.device) -> bool:
    """Whether flash-linear-attention is installed and, starting states' gradients included, right on this device."""
    if not find_spec("fla"):
        return False
    lengths = Lengths.of([150, 1, 40], device)

    def results(kernel: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        def run(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
            decay = -0.1 * F.softplus(decay.float())
            output, state = kernel(query, key, value, decay, beta.sigmoid(), state.float(), lengths)
            return torch.cat([output.flatten(), state.flatten().to(output.dtype)])

        shapes = [(191, heads, size) for size in (key_size, key_size, value_size)] + [(191, heads)] * 2
        return with_gradients(run, noise([*shapes, (3, heads, key_size, value_size)], torch.bfloat16, device))

    # The first call may come while sampling, or inside a layer that is computed again for its gradient.
    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return agrees("flash-linear-attention", partial(results, in_fla), partial(results, in_torch))
