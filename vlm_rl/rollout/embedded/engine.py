"""The in-process engine: encodes an image and prefills its prompt once, then decodes all groups as one batch."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_rl.models.families.base import kv_shape
from vlm_rl.models.ops.pages import PageTable
from vlm_rl.models.ops.recurrent import stacked, unstacked
from vlm_rl.models.ops.self_check import fastest_decode_ops, paged_kernel
from vlm_rl.models.ops.skinny_gemm import MOST_ROWS
from vlm_rl.models.policy import FastPolicy
from vlm_rl.models.prefix_tree import Symbols
from vlm_rl.models.weights import WeightSource, refresh
from vlm_rl.rollout.embedded.cpu_decoder import CpuDecoder
from vlm_rl.rollout.embedded.decoding import DecodeAttention, page_tables
from vlm_rl.rollout.embedded.gpu_decoder import GpuDecoder
from vlm_rl.rollout.embedded.graphs import Graphs
from vlm_rl.rollout.embedded.kv_cache import Cached, PagedCache, pages_for
from vlm_rl.rollout.embedded.prefill import Piece, Prefill
from vlm_rl.rollout.embedded.sampling import Replies
from vlm_rl.rollout.engine import Completion, Engine, Futures, Request, SampleRequest, Stream
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import RolloutSettings, SamplingSettings
from vlm_rl.types import Prompt

_STRETCH = 16  # tokens between changes to the batch. On a CPU, where looking is free, a reply's end is one too
_LASTING_SHARE = 0.1  # of a GPU. A larger cache is given back for the update, which needs the room more


@dataclass(eq=False, slots=True)
class _Row:
    """A sequence being decoded."""

    number: int  # in `Replies`
    tokens: Symbols  # of the prompt
    sample: SampleRequest
    future: Future[Completion]
    prompt: Cached  # the same object for a whole group
    own: Cached


class EmbeddedEngine(Engine):
    def __init__(self, policy: FastPolicy, settings: RolloutSettings) -> None:
        self._policy, self._device = policy, policy.device
        config, like = policy.family.text_config, policy.model.get_input_embeddings().weight
        on_gpu = self._device.type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(self._device).total_memory if on_gpu else 0
        max_bytes = (gpu_bytes // 4 or 4 << 30) if settings.kv_cache_mb is None else settings.kv_cache_mb << 20
        self._recurrent = policy.family.recurrent_layers
        self._cache = PagedCache(kv_shape(config), like, max_bytes, self._recurrent, policy.family.state_bytes)
        self._lasting_bytes = _LASTING_SHARE * gpu_bytes
        heads = (config.num_attention_heads, *kv_shape(config)[1:], like.dtype, self._device)
        self._kernel = paged_kernel(*heads)
        has_own_layers = on_gpu and policy.family.is_llama
        self._gpu_decoder = GpuDecoder(policy, fastest_decode_ops(like.shape[1], *heads)) if has_own_layers else policy
        # A graph cannot hold routing to experts, which reads counts back to the host, or states that move.
        graphed = settings.cuda_graphs and on_gpu and not (getattr(config, "num_experts", 0) or self._recurrent)
        self._graphs = Graphs() if graphed else None
        self._looks_each_token = not on_gpu
        self._stop_ids = torch.tensor(sorted(policy.family.stop_ids), device=self._device)

    def sync_weights(self, source: WeightSource | None = None) -> None:
        refresh(self._policy, source)
        self._cache.clear()

    def sleep(self) -> None:
        self._cache.clear()
        if self._cache.bytes > self._lasting_bytes:
            self._cache.free_buffers()
            if self._graphs:
                self._graphs.clear()

    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        if not requests:
            return []
        self._cache.keep_only(one.prompt for one in requests if any(sample.history for sample in one.samples))
        batch = _Batch(self, sampling)
        futures = list(map(batch.add_request, requests))
        try:
            while batch.work():
                pass
        except BaseException:
            batch.abort()
            raise
        return [[future.result() for future in own] for own in futures]

    def stream(self, sampling: SamplingSettings) -> Stream:
        self._cache.keep_only(())
        return _Batch(self, sampling)


class _Batch(Stream):
    """The sequences being decoded, which others join and leave between stretches. The weights stay as they are."""

    def __init__(self, engine: EmbeddedEngine, sampling: SamplingSettings) -> None:
        super().__init__(lambda requests: engine.generate(requests, sampling))
        self._policy = policy = engine._policy
        self._device, self._cache, self._recurrent = engine._device, engine._cache, engine._recurrent
        self._kernel, self._graphs, self._looks_each_token = engine._kernel, engine._graphs, engine._looks_each_token
        self._decoder = CpuDecoder(policy) if self._device.type == "cpu" else engine._gpu_decoder
        self._weights = tuple(tensor.data_ptr() for tensor in chain(policy.parameters(), policy.buffers()))
        self._replies = Replies(sampling, policy.bias, engine._stop_ids, overrun=_STRETCH)
        self._stop = tuple(sampling.stop)
        self._waiting: deque[tuple[Request, Futures]] = deque()
        self._rows: list[_Row] = []

    def add_request(self, request: Request) -> Futures:
        self._waiting.append((request, [Future() for _ in request.samples]))
        return self._waiting[-1][1]

    @torch.no_grad()
    def work(self, is_wanted: Callable[[], bool] = bool) -> bool:
        self._waiting += self._take()
        if admitted := self._admit():
            self._begin(admitted)
        elif self._rows:
            self._decode(self._rows, is_wanted)
        else:
            return False
        self._rows = self._retire(self._rows)
        return True

    def forget(self, prompt: Prompt) -> None:
        self._cache.drop(prompt)

    def abort(self) -> None:
        self._cache.clear()

    def _begin(self, admitted: Sequence[tuple[Request, Futures]]) -> None:
        requests = [request for request, _ in admitted]
        numbers = iter(self._replies.add([sample for request in requests for sample in request.samples]))
        filled, new, hidden = Prefill(self._policy, self._cache, self._read_as_rows)(requests), [], []
        for (request, futures), (tokens, prompt, pieces) in zip(admitted, filled, strict=True):
            for sample, future, piece in zip(request.samples, futures, pieces, strict=True):
                new.append(_Row(next(numbers), tokens, sample, future, prompt, piece.cached))
                hidden += [] if piece.hidden is None else [piece.hidden]
        self._replies.sample(self._numbers(new), self._decoder.logits(torch.stack(hidden)))
        self._end_at_strings(new, 1)
        self._rows += new

    def _end_at_strings(self, rows: Sequence[_Row], added: int) -> None:
        for own in {row.sample.stop for row in rows}:
            if strings := self._stop + own:
                numbers = self._numbers([row for row in rows if row.sample.stop == own])
                self._replies.end_at_strings(numbers, StopStrings(strings, self._policy.family), added)

    def _read_as_rows(self, pieces: Sequence[Piece]) -> bool:
        """On a CPU, a few tokens of text cost far less as the rows of one decoding pass than as a pack."""
        tokens = [token for piece in pieces for token in piece.tokens.token_ids]
        is_text = not any(piece.tokens.images for piece in pieces)
        if not (self._device.type == "cpu" and self._policy.family.is_llama and is_text and len(tokens) <= MOST_ROWS):
            return False
        prompts, own, positions = list[Cached](), list[Cached](), list[int]()
        for piece in pieces:
            cached, count = piece.cached, len(piece.tokens)
            self._cache.reserve(cached, count)
            prompts += [piece.context or Cached()] * count
            own += [Cached(cached.pages, cached.length + read) for read in range(1, count + 1)]  # so it is causal
            positions += range(cached.next_position, cached.next_position + count)
            cached.length, cached.next_position = cached.length + count, cached.next_position + count
        attend = DecodeAttention(self._cache.pools, *page_tables(prompts, own, self._device, False), self._kernel)
        hidden = self._decoder.read_next(torch.tensor(tokens), torch.tensor(positions), attend)
        for piece, end in zip(pieces, accumulate(len(piece.tokens) for piece in pieces), strict=True):
            piece.hidden = hidden[end - 1]
        return True

    def _admit(self) -> list[tuple[Request, Futures]]:
        """In order, while the cache stays in its budget even if every reply runs to its limit."""

        def most_pages(sample: SampleRequest) -> int:
            states = 3 if sample.history else 2  # its own, a copy while it decodes, and one to go back to
            return pages_for(len(sample.history) + sample.max_new_tokens + _STRETCH) + states * self._cache.state_pages

        rows, waiting = self._rows, self._waiting
        pages = sum(most_pages(row.sample) for row in rows) + sum(
            len(one.pages) for one in {row.prompt for row in rows}
        )
        admitted: list[tuple[Request, Futures]] = []
        while waiting:
            request = waiting[0][0]
            pages += pages_for(len(request.prompt)) + sum(map(most_pages, request.samples))
            if pages > self._cache.budget and (rows or admitted):
                break
            admitted.append(waiting.popleft())
        return admitted

    def _decode(self, rows: Sequence[_Row], is_wanted: Callable[[], bool]) -> None:
        """Add up to a stretch of tokens to every row."""
        cache, replies, decoder, numbers = self._cache, self._replies, self._decoder, self._numbers(rows)
        graphs = self._graphs if self._graphs and self._graphs.work else None
        stretch = min(_STRETCH, replies.most_left(numbers))
        for row in rows:
            cache.reserve(row.own, stretch)
        prompts, own = page_tables([row.prompt for row in rows], [row.own for row in rows], self._device, bool(graphs))
        padding = (0, len(own.rows) - len(rows))
        positions = F.pad(torch.tensor([row.own.next_position for row in rows], device=self._device), padding)
        if graphs:
            graphs.rely_on((self._weights, tuple((pool.data_ptr(), pool.shape) for pool in cache.pools)))

        states = {layer: stacked([row.own.states[layer] for row in rows]) for layer in self._recurrent}

        def read_next(tokens: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
            attend = DecodeAttention(cache.pools, PageTable(*tables[:3]), PageTable(*tables[3:]), self._kernel, states)
            return decoder.read_next(tokens, positions, attend)

        with torch.inference_mode():
            for added in range(1, stretch + 1):
                tables = (*prompts, *own._replace(lengths=own.lengths + added))
                inputs = (F.pad(replies.last_tokens(numbers), padding), positions + (added - 1), *tables)
                hidden = graphs(read_next, *inputs) if graphs else read_next(*inputs)
                replies.sample(numbers, decoder.logits(hidden[: len(rows)]))
                if self._looks_each_token or added == stretch:
                    self._end_at_strings(rows, 1 if self._looks_each_token else stretch)
                if self._looks_each_token and (is_wanted() or any(replies.have_ended(numbers))):
                    break
        apart = {layer: unstacked(states.pop(layer) or ()) for layer in self._recurrent}
        for place, row in enumerate(rows):
            row.own.length += added
            row.own.next_position += added
            row.own.states = {layer: own[place] for layer, own in apart.items()}

    def _retire(self, rows: Sequence[_Row]) -> list[_Row]:
        """Returns the rows that have not ended. The others' pages wait for a next turn, unless they are needed."""
        replies = self._replies
        ended = [row for row, has_ended in zip(rows, replies.have_ended(self._numbers(rows)), strict=True) if has_ended]
        for row, completion in zip(ended, replies.completions([row.number for row in ended]), strict=True):
            row.future.set_result(completion)
            read = row.sample.history + Prompt(completion.token_ids[:-1])
            own, overrun = row.own, row.own.length - len(read)  # on a GPU it may have run past its end
            if not (overrun and self._recurrent):
                own = replace(own, length=len(read), next_position=own.next_position - overrun)
            elif own.earlier:
                own = replace(own.earlier, pages=own.pages)
            else:
                self._cache.release(own)
                continue
            tokens = Symbols.of(read, self._policy.family.placeholder_ids)[: own.length]
            self._cache.keep(row.tokens, row.prompt, (tokens, own))
        replies.remove([row.number for row in ended])
        going = [row for row in rows if row not in ended]
        for prompt in {row.prompt: None for row in ended}.keys() - {row.prompt for row in going}:
            self._cache.release(prompt)
        return going

    def _numbers(self, rows: Sequence[_Row]) -> Tensor:
        return torch.tensor([row.number for row in rows], device=self._device)
