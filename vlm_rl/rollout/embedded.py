"""The in-process engine: encodes an image and prefills its prompt once, then decodes all groups as one batch."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from vlm_rl.batching import runs_that_fit
from vlm_rl.models.attention import BranchAttention
from vlm_rl.models.packing import Tree, pack
from vlm_rl.models.policy import FastPolicy
from vlm_rl.models.weights import WeightSource, refresh
from vlm_rl.rollout.engine import Completion, Engine, Request
from vlm_rl.rollout.kv_cache import GroupCache
from vlm_rl.rollout.sampling import choose_tokens, random_draws
from vlm_rl.settings import RolloutSettings, SamplingSettings

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}
# Tokens by which the cache grows at a time. On CUDA each growth also captures a new graph.
_GROWTH = {"cpu": 32, "cuda": 128}
# Tokens between looks at which sequences have ended. On CUDA a look stalls the device.
_LOOK_INTERVAL = {"cpu": 1, "cuda": 16}


class EmbeddedEngine(Engine):
    def __init__(self, policy: FastPolicy, settings: RolloutSettings) -> None:
        self._policy = policy
        self._device = policy.device
        config = policy.family.text_config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._kv_shape = (config.num_hidden_layers, config.num_key_value_heads, head_size)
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
        completions = (item for wave in self._waves(requests) for item in self._decode(wave, sampling))
        return [[next(completions) for _ in request.forks] for request in requests]

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Runs of whole groups whose cache fits the budget even if every reply runs to its limit."""

        def cache_tokens(wave: list[Request]) -> int:
            own = max(len(fork.history) + fork.max_new_tokens for request in wave for fork in request.forks)
            seats = max(len(request.forks) for request in wave)
            return len(wave) * (max(len(request.prompt) for request in wave) + seats * own)

        return runs_that_fit(requests, lambda wave: cache_tokens(wave) <= self._cache_tokens)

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

    def _decode(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[Completion]:
        policy, device = self._policy, self._device
        forks = [fork for request in requests for fork in request.forks]
        longest = max(fork.max_new_tokens for fork in forks)
        draws = torch.stack([random_draws(fork.seed, longest) for fork in forks]).to(device)
        lengths = torch.tensor([fork.max_new_tokens for fork in forks], device=device)  # shortened by a stop token
        all_tokens, all_logprobs = torch.zeros_like(draws, dtype=torch.long), torch.zeros_like(draws)
        rows = torch.arange(len(forks), device=device)  # the forks still in the batch
        cache, hidden, positions = self._prefill(requests)

        def read_next(tokens: Tensor, positions: Tensor) -> Tensor:
            cache.begin_token()
            hidden = policy.read_next(tokens, positions, cache)
            cache.end_token()
            return hidden

        advance: Callable[[Tensor, Tensor], Tensor] = read_next
        for count in range(1, longest + 1):
            tokens, logprobs = choose_tokens(policy.logits(hidden), policy.bias, draws[rows, count - 1], sampling)
            all_tokens[rows, count - 1], all_logprobs[rows, count - 1] = tokens, logprobs
            stopped = (tokens[:, None] == self._stop_ids).any(1)
            lengths[rows] = torch.where(stopped, lengths[rows].clamp(max=count), lengths[rows])

            if count == longest or not cache.room or count % _LOOK_INTERVAL[device.type] == 0:
                going = (lengths[rows] > count).nonzero()[:, 0]
                if not len(going):
                    break
                if not (self._graphed and cache.room):  # a graph's batch is fixed
                    rows, tokens, positions = rows[going], tokens[going], positions[going]
                    cache.keep(going)
            if not cache.room:
                advance = _Graphed(read_next) if self._graphed else read_next
                cache.make_room(min(_GROWTH[device.type], longest - count))
            hidden = advance(tokens, positions)
            positions = positions + 1
            cache.room -= 1

        results = zip(all_tokens.tolist(), all_logprobs.tolist(), lengths.tolist(), strict=True)
        return [Completion(tuple(tokens[:length]), tuple(logprobs[:length])) for tokens, logprobs, length in results]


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
