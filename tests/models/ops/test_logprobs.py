import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import relative_error
from vlm_rl.models.ops.logprobs import CHUNK_ELEMENTS, logprobs_and_entropy, vocabulary_bias


def naive(hidden, weight, bias, targets, temperature):
    log_p = ((hidden @ weight.T).float() / temperature + bias).log_softmax(-1)
    return log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def inputs(tokens, vocabulary, size, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, size, device=device, dtype=dtype, requires_grad=True)
    weight = (torch.randn(vocabulary, size, device=device, dtype=dtype) * 2 / size**0.5).requires_grad_()
    bias = vocabulary_bias(vocabulary, vocabulary - 5, [0]).to(device)
    return hidden, weight, bias, torch.randint(1, vocabulary - 5, (tokens,), device=device), 0.7


@pytest.mark.parametrize("chunk", [1, 4, 11, 64])
@pytest.mark.parametrize("uses", [(0,), (1,), (0, 1)], ids=["logprobs", "entropy", "both"])
def test_chunks_give_the_whole_matrixs_values_and_gradients(device, chunk, uses):
    arguments = inputs(11, 20_000, 8, device)
    weights = torch.randn(2, 11, device=device)
    results = []
    for outputs in (logprobs_and_entropy(*arguments, chunk), naive(*arguments)):
        loss = sum((weights[index] * outputs[index]).sum() for index in uses)
        results.append((*outputs, *torch.autograd.grad(loss, arguments[:2])))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_bfloat16_inputs_keep_their_gradients_across_chunks(device):
    arguments = inputs(40, 64, 16, device, torch.bfloat16)
    exact = [tensor.detach().float().requires_grad_() for tensor in arguments[:2]]
    actual = torch.autograd.grad(logprobs_and_entropy(*arguments, 8)[0].sum(), arguments[:2])
    expected = torch.autograd.grad(naive(*exact, *arguments[2:])[0].sum(), exact)
    assert max(map(relative_error, actual, expected)) < 0.02


class LiveBytes(TorchDispatchMode):
    """The most memory that the tensors made inside it held at one time."""

    now = peak = 0

    def __init__(self, known):
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and (storage := result.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count):
        self.now += count
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_live_tensors_stay_under_a_quarter_of_the_naive_steps(kind):
    """At full size, on tensors that have shapes but no data. The naive step would not fit a laptop."""

    def peak(function):
        arguments = inputs(8 * 2048, 152_064, 3584, "meta")
        with LiveBytes(arguments[:4]) as live:
            function(*arguments)[0].sum().backward()
        return live.peak

    ours, whole = peak(partial(logprobs_and_entropy, chunk=CHUNK_ELEMENTS[kind] // 152_064)), peak(naive)
    print(f"peak memory with {kind} chunks: {ours / 1e9:.1f} GB, naive {whole / 1e9:.1f} GB")
    assert ours < whole / 4


@pytest.mark.gpu
def test_peak_memory_is_under_a_quarter_of_the_naive_steps():
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("the naive step needs an 80 GB card")

    def peak(function):
        arguments = inputs(8 * 2048, 152_064, 3584, "cuda", torch.bfloat16)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function(*arguments)[0].sum().backward()
        return torch.cuda.max_memory_allocated() - before

    ours, whole = peak(logprobs_and_entropy), peak(naive)
    torch.cuda.empty_cache()
    print(f"peak memory: chunked {ours / 1e9:.1f} GB, naive {whole / 1e9:.1f} GB")
    assert ours < whole / 4
