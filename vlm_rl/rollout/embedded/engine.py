"""The in-process engine: encodes an image and prefills its prompt once, then decodes all groups as one batch."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_rl.models.families.base import kv_shape
from vlm_rl.models.ops.experts import capturable_experts
from vlm_rl.models.ops.pages import PageTable
from vlm_rl.models.ops.self_check import fastest_decode_ops, paged_kernel
from vlm_rl.models.ops.skinny_gemm import MOST_ROWS
from vlm_rl.models.policy import FastPolicy
from vlm_rl.models.prefix_tree import Symbols
from vlm_rl.models.weights import WeightSource, refresh
from vlm_rl.rollout.embedded.admission import MOST_REPLIES, STRETCH, cache_bytes, lasting_bytes, pages_to_admit
from vlm_rl.rollout.embedded.cpu_decoder import CpuDecoder
from vlm_rl.rollout.embedded.decoding import DecodeAttention, page_tables
from vlm_rl.rollout.embedded.gpu_decoder import GpuDecoder
from vlm_rl.rollout.embedded.graphs import Graphs
from vlm_rl.rollout.embedded.kv_cache import Cached, PagedCache, pages_for
from vlm_rl.rollout.embedded.prefill import Piece, Prefill
from vlm_rl.rollout.embedded.sampling import Replies
from vlm_rl.rollout.embedded.states import RunningStates
from vlm_rl.rollout.engine import Completion, Engine, Futures, Request, SampleRequest, Stream
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import RolloutSettings, SamplingSettings
from vlm_rl.types import Prompt


@dataclass(eq=False, slots=True)
class _Reply:
    sample: SampleRequest
    future: Future[Completion]
    number: int = -1  # in `Replies`, once it has begun
    sampled: tuple[int, ...] = ()  # before it was last preempted

    @property
    def continued(self) -> SampleRequest:
        """What it has sampled is read as a part of its history."""
        sample, unstable = self.sample, self.sample.unstable_tokens
        history = sample.history + Prompt(self.sampled)
        return replace(sample, history=history, unstable_tokens=unstable and unstable + len(self.sampled))


@dataclass(eq=False, slots=True)
class _Row:
    """A sequence being decoded."""

    reply: _Reply
    tokens: Symbols  # of the prompt
    prompt: Cached  # the same object for a whole group
    own: Cached

    @property
    def sampled(self) -> int:
        """The last token is not in the cache yet."""
        return self.own.length - len(self.reply.sample.history) + 1


_Waiting = tuple[Prompt, list[_Reply]]


class EmbeddedEngine(Engine):
    def __init__(self, policy: FastPolicy, settings: RolloutSettings) -> None:
        self._policy, self._device = policy, policy.device
        config, like = policy.family.text_config, policy.model.get_input_embeddings().weight
        on_gpu = self._device.type == "cuda"
        self._settings, self._recurrent = settings, policy.family.recurrent_layers
        max_bytes, self._lasting_bytes = cache_bytes(settings, None), 0.0
        self._cache = PagedCache(kv_shape(config), like, max_bytes, self._recurrent, policy.family.state_bytes)
        self._states = RunningStates(self._recurrent)
        self._fit_to_gpu()
        heads = (config.num_attention_heads, *kv_shape(config)[1:], like.dtype, self._device)
        self._kernel = paged_kernel(*heads)
        has_own_layers = on_gpu and policy.family.is_llama
        self._gpu_decoder = GpuDecoder(policy, fastest_decode_ops(like.shape[1], *heads)) if has_own_layers else policy
        self._graphs = Graphs() if settings.cuda_graphs and on_gpu else None
        self._looks_each_token = not on_gpu
        self._stop_ids = torch.tensor(sorted(policy.family.stop_ids), device=self._device)

    def sync_weights(self, source: WeightSource | None = None) -> None:
        refresh(self._policy, source)
        self._cache.clear()
        self._fit_to_gpu()  # again, since the first step adds the optimiser's state

    def sleep(self) -> None:
        self._cache.clear()
        is_large = self._cache.bytes > self._lasting_bytes
        if is_large:
            self._cache.free_buffers()
        if is_large or self._states.buffers:
            self._states = RunningStates(self._recurrent)
            if self._graphs:
                self._graphs.clear()
            torch.cuda.empty_cache()  # or a small tensor of the update would settle in a large block, and hold it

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

    def _fit_to_gpu(self) -> None:
        """By what is free without our own buffers, once the cache of image features is full. Other processes count."""
        device, features = self._device, self._policy.vision_cache
        if device.type != "cuda":
            return
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free += self._cache.bytes + sum(buffer.nbytes for buffer in self._states.buffers)
        free -= features.max_bytes - features.bytes
        self._cache.limit_to(cache_bytes(self._settings, free))
        self._lasting_bytes = lasting_bytes(total, free)


class _Batch(Stream):
    """The sequences being decoded, which others join and leave between stretches. The weights stay as they are.

    When they outgrow the cache, the latest group gives up its pages and waits. Its tokens are computed again later,
    and it goes on with the random numbers that it would have had.
    """

    def __init__(self, engine: EmbeddedEngine, sampling: SamplingSettings) -> None:
        super().__init__(lambda requests: engine.generate(requests, sampling))
        self._policy = policy = engine._policy
        self._device, self._cache, self._recurrent = engine._device, engine._cache, engine._recurrent
        self._kernel, self._graphs, self._looks_each_token = engine._kernel, engine._graphs, engine._looks_each_token
        self._decoder = CpuDecoder(policy) if self._device.type == "cpu" else engine._gpu_decoder
        self._states = engine._states
        self._states.rows.clear()
        self._weights = tuple(tensor.data_ptr() for tensor in chain(policy.parameters(), policy.buffers()))
        self._replies = Replies(sampling, policy.bias, engine._stop_ids, overrun=STRETCH)
        self._stop = tuple(sampling.stop)
        self._waiting: deque[_Waiting] = deque()
        self._rows: list[_Row] = []

    def add_request(self, request: Request) -> Futures:
        futures: Futures = [Future() for _ in request.samples]
        self._enqueue(request, futures)
        return futures

    @torch.no_grad()
    def work(self, is_wanted: Callable[[], bool] = bool) -> bool:
        for request, futures in self._take():
            self._enqueue(request, futures)
        if admitted := self._admit():
            self._begin(admitted)
        elif self._rows:
            self._preempt()
            self._decode(self._rows, is_wanted)
        else:
            return False
        self._rows = self._retire(self._rows)
        return True

    def forget(self, prompt: Prompt) -> None:
        self._cache.drop(prompt)

    def abort(self) -> None:
        self._cache.clear()

    def _enqueue(self, request: Request, futures: Futures) -> None:
        self._waiting.append((request.prompt, list(map(_Reply, request.samples, futures))))

    def _begin(self, admitted: Sequence[_Waiting]) -> None:
        """Prefill, and add a token to each reply."""
        if fresh := [reply for _, replies in admitted for reply in replies if not reply.sampled]:
            for reply, number in zip(fresh, self._replies.add([reply.sample for reply in fresh]), strict=True):
                reply.number = number
        requests = [Request(prompt, [reply.continued for reply in replies]) for prompt, replies in admitted]
        filled, new, hidden = Prefill(self._policy, self._cache, self._read_as_rows)(requests), [], []
        for (_, replies), (tokens, prompt, pieces) in zip(admitted, filled, strict=True):
            for reply, piece in zip(replies, pieces, strict=True):
                new.append(_Row(reply, tokens, prompt, piece.cached))
                hidden += [] if piece.hidden is None else [piece.hidden]
        self._replies.sample(self._numbers(new), self._decoder.logits(torch.stack(hidden)))
        self._end_at_strings(new, 1)
        self._rows += new

    def _end_at_strings(self, rows: Sequence[_Row], added: int) -> None:
        for own in {row.reply.sample.stop for row in rows}:
            if strings := self._stop + own:
                numbers = self._numbers([row for row in rows if row.reply.sample.stop == own])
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

    def _admit(self) -> list[_Waiting]:
        """In order, while there is room for the pages in use and for those that will soon be."""

        def pages_of(reply: _Reply, sampled: int) -> int:
            return pages_to_admit(len(reply.sample.history), sampled, reply.sample.max_new_tokens)

        rows, waiting, admitted = self._rows, self._waiting, list[_Waiting]()
        pages = _prompt_pages(rows) + sum(pages_of(row.reply, row.sampled) for row in rows)
        count, states = len(rows), _states_of(row.reply for row in rows)
        while waiting:
            prompt, replies = waiting[0]
            pages += pages_for(len(prompt)) + sum(pages_of(reply, len(reply.sampled)) for reply in replies)
            count, states = count + len(replies), states + _states_of(replies)
            if (rows or admitted) and not (self._cache.fits(pages, states) and count <= MOST_REPLIES):
                break
            admitted.append(waiting.popleft())
        return admitted

    def _preempt(self) -> None:
        """The latest groups wait again, until the others have room for a stretch. The earliest always goes on."""

        def fits(rows: Sequence[_Row]) -> bool:
            pages = _prompt_pages(rows) + sum(pages_for(row.own.length + STRETCH) for row in rows)
            return self._cache.fits(pages, _states_of(row.reply for row in rows))

        while (latest := self._rows[-1]).prompt is not self._rows[0].prompt and not fits(self._rows):
            group = [row for row in self._rows if row.prompt is latest.prompt]
            del self._rows[-len(group) :]
            for row, sampled in zip(group, self._replies.so_far([row.reply.number for row in group]), strict=True):
                row.reply.sampled = sampled
                self._states.remove(row.own, with_states=False)
                self._cache.release(row.own)
            self._cache.release(latest.prompt)
            self._waiting.appendleft((latest.tokens.prompt, [row.reply for row in group]))

    def _decode(self, rows: Sequence[_Row], is_wanted: Callable[[], bool]) -> None:
        """Add up to a stretch of tokens to every row."""
        cache, replies, decoder, held = self._cache, self._replies, self._decoder, self._states
        graphs = self._graphs if self._graphs and self._graphs.work else None
        rows = sorted(rows, key=lambda row: held.rows.get(row.own, len(rows)))  # as their states lie, new ones last
        numbers, sequences = self._numbers(rows), [row.own for row in rows]
        stretch = min(STRETCH, replies.most_left(numbers))
        for sequence in sequences:
            cache.reserve(sequence, stretch)
        most_rows = held.room_for(len(rows)) if self._recurrent else 0  # padding has states too
        prompts, own = page_tables([row.prompt for row in rows], sequences, self._device, bool(graphs), most_rows)
        padding = (0, len(own.rows) - len(rows))
        positions = F.pad(torch.tensor([one.next_position for one in sequences], device=self._device), padding)
        states = held.hold(sequences, len(own.rows)) if self._recurrent else {}
        updated = [buffer[:, : len(own.rows)] for buffer in held.buffers]
        if graphs:
            graphs.rely_on((self._weights, tuple((one.data_ptr(), one.shape) for one in (*cache.pools, *held.buffers))))

        def read_next(tokens: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
            attend = DecodeAttention(cache.pools, PageTable(*tables[:3]), PageTable(*tables[3:]), self._kernel, states)
            with capturable_experts(self._policy.model.get_decoder()) if graphs else nullcontext():
                return decoder.read_next(tokens, positions, attend)

        with torch.inference_mode():
            for added in range(1, stretch + 1):
                tables = (*prompts, *own._replace(lengths=own.lengths + added))
                inputs = (F.pad(replies.last_tokens(numbers), padding), positions + (added - 1), *tables)
                hidden = graphs(read_next, *inputs, updated=updated) if graphs else read_next(*inputs)
                replies.sample(numbers, decoder.logits(hidden[: len(rows)]))
                if self._looks_each_token or added == stretch:
                    self._end_at_strings(rows, 1 if self._looks_each_token else stretch)
                if self._looks_each_token and (is_wanted() or any(replies.have_ended(numbers))):
                    break
        for sequence in sequences:
            sequence.length += added
            sequence.next_position += added

    def _retire(self, rows: Sequence[_Row]) -> list[_Row]:
        """Returns the rows that have not ended. The others' pages wait for a next turn, unless they are needed."""
        replies = self._replies
        ended = [row for row, has_ended in zip(rows, replies.have_ended(self._numbers(rows)), strict=True) if has_ended]
        numbers = [row.reply.number for row in ended]
        for row, completion in zip(ended, replies.completions(numbers), strict=True):
            row.reply.future.set_result(completion)
            read = row.reply.sample.history + Prompt(completion.token_ids[:-1])
            own, overrun = row.own, row.own.length - len(read)  # on a GPU it may have run past its end
            self._states.remove(own, with_states=not overrun)
            if not (overrun and self._recurrent):
                own = replace(own, length=len(read), next_position=own.next_position - overrun)
            elif own.earlier:
                own = replace(own.earlier, pages=own.pages)
            else:
                self._cache.release(own)
                continue
            tokens = Symbols.of(read, self._policy.family.placeholder_ids)[: own.length]
            self._cache.keep(row.tokens, row.prompt, (tokens, own))
        replies.remove(numbers)
        going = [row for row in rows if row not in ended]
        for prompt in {row.prompt: None for row in ended}.keys() - {row.prompt for row in going}:
            self._cache.release(prompt)
        return going

    def _numbers(self, rows: Sequence[_Row]) -> Tensor:
        return torch.tensor([row.reply.number for row in rows], device=self._device)


def _prompt_pages(rows: Sequence[_Row]) -> int:
    return sum(len(prompt.pages) for prompt in {row.prompt for row in rows})


def _states_of(replies: Iterable[_Reply]) -> int:
    """Each has its own, a copy while a graph is checked, and after a history one to go back to."""
    return sum(3 if reply.sample.history or reply.sampled else 2 for reply in replies)
