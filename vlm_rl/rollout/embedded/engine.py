"""The in-process engine: encodes an image and prefills its prompt once, then decodes all groups as one batch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_rl.models.families.base import kv_shape
from vlm_rl.models.ops.attention import BranchAttention
from vlm_rl.models.packing import Tree, pack
from vlm_rl.models.policy import FastPolicy
from vlm_rl.models.weights import WeightSource, refresh
from vlm_rl.rollout.embedded.cpu_decoder import CpuDecoder
from vlm_rl.rollout.embedded.kv_cache import GroupCache
from vlm_rl.rollout.embedded.sampling import choose_tokens, random_draws
from vlm_rl.rollout.engine import Completion, Engine, Fork, Request
from vlm_rl.settings import RolloutSettings, SamplingSettings
from vlm_rl.utils.batching import runs_that_fit

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}
# Tokens between refills of the batch, by which the cache grows. On CUDA each stretch also captures a new graph.
_STRETCH = {"cpu": 32, "cuda": 128}
# Tokens between looks at which sequences have ended. On CUDA a look stalls the device.
_LOOK_INTERVAL = {"cpu": 1, "cuda": 16}


@dataclass
class _Batch:
    """The sequences being decoded."""

    rows: Tensor  # their numbers in `_Replies`
    cache: GroupCache
    hidden: Tensor  # what predicts each one's next token
    positions: Tensor  # and that token's position

    def only(self, kept: Tensor) -> "_Batch":
        self.cache.keep(kept)
        return _Batch(self.rows[kept], self.cache, self.hidden[kept], self.positions[kept])

    def joined_by(self, other: "_Batch") -> "_Batch":
        self.cache.join(other.cache)
        rows, hidden = torch.cat([self.rows, other.rows]), torch.cat([self.hidden, other.hidden])
        return _Batch(rows, self.cache, hidden, torch.cat([self.positions, other.positions]))


class _Replies:
    """Every fork's tokens so far, on the device, so that adding one never waits for the host."""

    def __init__(self, forks: Sequence[Fork], device: torch.device) -> None:
        # A sequence that has ended may run on unseen until its stretch ends.
        width = max(fork.max_new_tokens for fork in forks) + _STRETCH[device.type]
        self._draws = torch.stack([random_draws(fork.seed, width) for fork in forks]).to(device)
        self._tokens, self._logprobs = torch.zeros_like(self._draws, dtype=torch.long), torch.zeros_like(self._draws)
        self._lengths = torch.tensor([fork.max_new_tokens for fork in forks], device=device)  # cut by a stop token
        self._counts = torch.zeros_like(self._lengths)

    def next_draws(self, rows: Tensor) -> Tensor:
        return self._draws[rows, self._counts[rows]]

    def add(self, rows: Tensor, tokens: Tensor, logprobs: Tensor, stopped: Tensor) -> None:
        counts, lengths = self._counts[rows], self._lengths[rows]
        self._tokens[rows, counts], self._logprobs[rows, counts] = tokens, logprobs
        self._counts[rows] = counts + 1
        self._lengths[rows] = torch.where(stopped, lengths.minimum(counts + 1), lengths)

    def going(self, rows: Tensor) -> Tensor:
        return (self._lengths[rows] > self._counts[rows]).nonzero()[:, 0]

    def most_left(self, rows: Tensor) -> int:
        return int((self._lengths[rows] - self._counts[rows]).max())

    def completions(self) -> list[Completion]:
        results = zip(self._tokens.tolist(), self._logprobs.tolist(), self._lengths.tolist(), strict=True)
        return [Completion(tuple(tokens[:length]), tuple(logprobs[:length])) for tokens, logprobs, length in results]


class EmbeddedEngine(Engine):
    def __init__(self, policy: FastPolicy, settings: RolloutSettings) -> None:
        self._policy = policy
        self._device = policy.device
        config = policy.family.text_config
        self._kv_shape = kv_shape(config)
        self._like = policy.model.get_input_embeddings().weight
        on_gpu = self._device.type == "cuda"
        default_bytes = torch.cuda.get_device_properties(self._device).total_memory // 4 if on_gpu else 4 << 30
        cache_bytes = default_bytes if settings.kv_cache_mb is None else settings.kv_cache_mb << 20
        self._cache_tokens = cache_bytes // (2 * torch.Size(self._kv_shape).numel() * self._like.element_size())
        # Routing to experts reads counts back to the host, which a graph cannot hold.
        self._graphed = settings.cuda_graphs and on_gpu and not getattr(config, "num_experts", 0)
        self._stop_ids = torch.tensor(sorted(policy.family.stop_ids), device=self._device)

    def sync_weights(self, source: WeightSource | None = None) -> None:
        refresh(self._policy, source)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        if not requests:
            return []
        replies = _Replies([fork for request in requests for fork in request.forks], self._device)
        owner = [number for number, request in enumerate(requests) for _ in request.forks]
        batch: _Batch | None = None
        begun = 0  # requests, which begin in order, as soon as the cache has room
        while batch or begun < len(requests):
            running = [requests[number] for number in {owner[row] for row in batch.rows.tolist()}] if batch else []
            end = begun if running else begun + 1
            while end < len(requests) and self._fits([*running, *requests[begun : end + 1]]):
                end += 1
            if end > begun:
                rows = torch.arange(bisect_left(owner, begun), bisect_left(owner, end), device=self._device)
                if batch:
                    batch.cache.make_room(0)
                newcomers = _Batch(rows, *self._prefill(requests[begun:end]))
                batch, begun = batch.joined_by(newcomers) if batch else newcomers, end
            assert batch
            batch = self._decode(batch, replies, sampling)
        completions = iter(replies.completions())
        return [[next(completions) for _ in request.forks] for request in requests]

    def _fits(self, requests: list[Request]) -> bool:
        """Whether their cache stays in the budget even if every reply runs to its limit."""
        own = max(len(fork.history) + fork.max_new_tokens for request in requests for fork in request.forks)
        most_forks = max(len(request.forks) for request in requests)
        return (
            len(requests) * (max(len(request.prompt) for request in requests) + most_forks * own) <= self._cache_tokens
        )

    def _prefill(self, requests: Sequence[Request]) -> tuple[GroupCache, Tensor, Tensor]:
        """The filled cache, and each fork's last hidden state and next position."""
        trees = [Tree(request.prompt, [fork.history for fork in request.forks]) for request in requests]
        own_lengths = [[len(branch) for branch in tree.branches] for tree in trees]
        cache = GroupCache(self._kv_shape, self._like, [len(tree.prompt) for tree in trees], own_lengths)

        def fits(run: list[Tree]) -> bool:
            return (
                sum(len(tree.prompt) + sum(map(len, tree.branches)) for tree in run)
                <= _PREFILL_TOKENS[self._device.type]
            )

        hidden, positions, first_group = [], [], 0
        for run in runs_that_fit(trees, fits):
            packed = pack(run, self._policy.family, self._device)
            attention = cache.recording(BranchAttention(packed.segments, self._device), packed.spans, first_group)
            spans = [span for tree_spans in packed.spans for span in tree_spans]
            hidden.append(self._policy.read(packed, attention)[[span.before(len(span.branch)) for span in spans]])
            positions += [span.next_position for span in spans]
            first_group += len(run)
        return cache, torch.cat(hidden), torch.tensor(positions, device=self._device)

    @torch.inference_mode()
    def _decode(self, batch: _Batch, replies: _Replies, sampling: SamplingSettings) -> _Batch | None:
        """Add a stretch of tokens, during which no shape grows. Returns the sequences that have not ended."""
        policy, cache, kind = self._policy, batch.cache, self._device.type
        decoder = CpuDecoder(policy) if kind == "cpu" else policy

        def read_next(tokens: Tensor, positions: Tensor) -> Tensor:
            cache.begin_token()
            hidden = decoder.read_next(tokens, positions, cache)
            cache.end_token()
            return hidden

        advance = _Graphed(read_next) if self._graphed else read_next
        stretch = min(_STRETCH[kind], replies.most_left(batch.rows))
        cache.make_room(stretch)
        for count in range(1, stretch + 1):
            draws = replies.next_draws(batch.rows)
            tokens, logprobs = choose_tokens(decoder.logits(batch.hidden), policy.bias, draws, sampling)
            replies.add(batch.rows, tokens, logprobs, (tokens[:, None] == self._stop_ids).any(1))
            if count == stretch or count % _LOOK_INTERVAL[kind] == 0:
                going = replies.going(batch.rows)
                if not len(going):
                    return None
                if len(going) < len(tokens) and not self._graphed:  # a graph's batch is fixed
                    batch, tokens = batch.only(going), tokens[going]
            batch.hidden = advance(tokens, batch.positions)
            batch.positions = batch.positions + 1
        return batch.only(replies.going(batch.rows))


class _Graphed:
    """Runs `function` once as it is, which also warms it up, and from then on as a CUDA graph."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            return self._function(*inputs)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._output = self._function(*self._inputs)
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self._output
