"""Lets one process be the first rank of a large job, with no weights, no other ranks and no server."""

import copy
import math
import random
import re
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForImageTextToText, BaseImageProcessor

from tests.simulated_gpu.state import mark, memory, options, tensors_in, unobserved
from vlm_rl.algorithms import algorithm
from vlm_rl.algorithms.batch import Batch
from vlm_rl.backends import backend
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.backends.micro_batches import tokens_in
from vlm_rl.job import build
from vlm_rl.models.families import base, qwen3_5
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.ops.recurrent import TreeMixer
from vlm_rl.models.policy import FastPolicy
from vlm_rl.models.quantization import Nf4Linear
from vlm_rl.models.scores import Scores
from vlm_rl.rollout.conversation import Conversation
from vlm_rl.rollout.engine import Completion, Engine
from vlm_rl.rollout.server.process import memory_fraction
from vlm_rl.rollout.server.weights import WeightBuckets
from vlm_rl.settings import RolloutSettings
from vlm_rl.utils.collectives import world_size

_STATELESS = re.compile(r"transformers\..*(MLP|Norm|Block|EncoderLayer|VisionLayer)|peft\..*Linear")


@contextmanager
def as_first_rank(settings):
    """Of `settings.nproc`. The others are torch's fake process group, and say whatever this one says."""
    layout = settings.backend
    replica_size = layout.tensor_parallel * layout.pipeline_parallel
    patches = [
        (ModelLoader, "load_model", _model_without_values),
        (BaseImageProcessor, "__call__", _once_for_each_size(BaseImageProcessor.__call__)),
        (nn.Module, "_call_impl", _once_for_each_shape(nn.Module._call_impl, _of_stateless_block)),
        (FastPolicy, "read_next", _once_for_each_shape(FastPolicy.read_next, _of_decoding)),
        (FastPolicy, "_decode", _once_for_each_shape(FastPolicy._decode, _of_prefill)),
        (Nf4Linear, "forward", _beside_its_expanded_weight(Nf4Linear.forward)),
        (FastPolicy, "check_reached", lambda *_: None),
        (qwen3_5, "_scan", _once_for_each_shape(qwen3_5._scan, _of_scan)),
        (algorithm, "all_gather_list", _with_later_slots),
        (base, "digest_of", lambda *_: uuid4().hex),  # as if no image came twice
        (Conversation, "reply", _distinct(Conversation.reply)),
        (FsdpBackend, "_run", _largest_packs_only(FsdpBackend._run, 2)),
        (backend, "Placement", lambda own, *_, **__: _EvenPlacement(own, replica_size)),
        (backend, "by_image", list),  # the other ranks' groups are copies here, and would share their prompts
        (build, "SERVER_ENGINES", dict.fromkeys(build.SERVER_ENGINES, _Server)),
        (RolloutSettings, "check_installed", lambda *_: None),
        (dist, "all_gather_object", _echo),
        (dist, "broadcast_object_list", lambda *_: None),
        (dist, "barrier", lambda: None),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in patches + (_megatron_patches(layout) if layout.name == "megatron" else []):
            stack.enter_context(patch.object(owner, name, replacement))
        if settings.nproc > 1 or layout.cpu_offload or layout.name == "megatron":
            dist.init_process_group("fake", rank=0, world_size=settings.nproc, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        yield


def _echo(everyone, own):
    everyone[:] = [own] * len(everyone)


def _model_without_values(loader, merge_lora=True):
    with torch.device("meta"):
        config = copy.deepcopy(loader.family.files.config)
        model = AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, loader.dtype))
    with unobserved():
        for tensor in (*model.parameters(), *model.buffers()):
            mark(tensor, "cpu")
    return model, {}


def _beside_its_expanded_weight(forward):
    """bitsandbytes allocates that inside its operator, where nothing is counted, unless the rows are few."""

    def call(layer, inputs):
        _held = layer.dequantized(inputs.dtype)
        return forward(layer, inputs)

    return call


def _once_for_each_size(process):
    """No pixel's value is read, and preparing them would take most of the time."""
    known = {}

    def call(processor, images, **keywords):
        key = repr(([getattr(image, "size", None) for image in images], keywords))
        if key not in known:
            if len(known) > 2:
                known.clear()
            known[key] = process(processor, images, **keywords)
        return known[key]

    return call


def _once_for_each_shape(call, inputs_of):
    """A call without gradients needs the same memory whenever the shapes of `inputs_of` its arguments are the same."""
    known = {}

    def call_or_recall(owner, *args, **kwargs):
        if torch.is_grad_enabled() or not (inputs := inputs_of(owner, *args, **kwargs)):
            return call(owner, *args, **kwargs)
        with unobserved():
            key = type(owner), *((one.shape, one.dtype) for one in tensors_in(*inputs))
        start, earlier = memory.now, (memory.peak, memory.where)
        if key in known:
            needed, like = known[key]
            torch.empty(needed, dtype=torch.uint8, device="cuda")
            return tree_map_only(_Like, lambda one: torch.empty(one.shape, dtype=one.dtype, device="cuda"), like)
        memory.peak = start
        output = call(owner, *args, **kwargs)
        known[key] = memory.peak - start, tree_map_only(Tensor, _Like, output)
        memory.peak, memory.where = max(earlier, (memory.peak, memory.where))
        return output

    return call_or_recall


class _Like:
    def __init__(self, tensor):
        self.shape, self.dtype = tensor.shape, tensor.dtype


def _of_stateless_block(module, *args, **kwargs):
    is_stateless = _STATELESS.fullmatch(f"{type(module).__module__}.{type(module).__name__}")
    return is_stateless and [*args, *kwargs.values(), *module.parameters()]


def _of_prefill(policy, hidden, positions, attend, deepstack=()):
    """Recurrent layers leave states behind, and FSDP's layers gather their weights."""
    is_plain = not policy.family.recurrent_layers and not isinstance(attend, TreeMixer)
    return is_plain and [hidden, *deepstack, *vars(attend).values()]


def _of_decoding(policy, token_ids, positions, attend):
    return [token_ids, *vars(attend).values()]


def _of_scan(mixer, inputs, lengths, state):
    return [inputs, lengths.offsets, state]


def _with_later_slots(own):
    """Of pairs that begin with a slot, each rank has the slots that follow those of the rank before."""
    own = list(own)
    return [(slot + rank * len(own), *rest) for rank in range(world_size()) for slot, *rest in own]


def _distinct(make_reply):
    """Every sampled token reads as 0 here, and equal replies would be computed only once."""
    tokens = random.Random(0)

    def reply(conversation, completion):
        return make_reply(
            conversation, replace(completion, token_ids=(tokens.randrange(50_000), *completion.token_ids[1:]))
        )

    return reply


def _largest_packs_only(run, count):
    """Further packs of the same size reach the same peak. They, and those that a later stage scores, get zeros."""
    largest = {}

    def run_some(self, batches, consume, reference):
        def tokens(batch):
            return sum(map(tokens_in, batch))

        def noted(batch, scores):
            del waiting[id(batch)]
            return consume(batch, scores)

        waiting, kind = {id(batch): batch for batch in batches}, (torch.is_grad_enabled(), reference)
        chosen = sorted(batches, key=tokens, reverse=True)[:count]
        if (total := sum(map(tokens, chosen))) > largest.get(kind, 0):
            largest[kind] = total
            run(self, chosen, noted, reference)
        for batch in waiting.values():
            zeros = torch.zeros(sum(Batch(batch).lengths), device=self.policy.device)
            consume(batch, Scores(zeros, zeros, zeros if self.policy.value_head else None))

    return run_some


class _EvenPlacement:
    """Every rank has sampled groups of the same size, so none moves to another replica."""

    def __init__(self, own, replica_size):
        self.batch = own.select(list(own.bundles) * replica_size)
        self._numbers = {id(episode): number for number, episode in enumerate(own.episodes)}

    def to_owners(self, results):
        found = {self._numbers[id(episode)]: result for episode, result in results}
        return [found[number] for number in sorted(found)]


class _Server(Engine):
    """It takes its share of the GPU while it is awake, and is sent weights as a real one is."""

    def __init__(self, policy, _, settings):
        self._weights, self._is_new, self._held = WeightBuckets(policy), True, None
        self._share = memory_fraction(settings.rollout) if settings.rollout.shares_gpus else 0

    @staticmethod
    def check_family(*_):
        pass

    def sleep(self):
        self._held = None

    def sync_weights(self, source=None):
        if self._held is None:
            self._held = torch.empty(math.ceil(self._share * options.total_memory), dtype=torch.uint8, device="cuda")
        for bucket in self._weights.buckets(source, self._is_new):
            del bucket
        self._is_new = False

    def generate(self, requests, sampling):
        lengths = [[fork.max_new_tokens for fork in request.samples] for request in requests]
        return [[Completion((0,) * length, (0.0,) * length) for length in own] for own in lengths]


def _megatron_patches(layout):
    from vlm_rl.backends.megatron import MegatronBackend

    # isort: split
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.transformer.moe.router import TopKRouter

    in_flight = deque()

    def next_stage(_, *, tensor_send_next, recv_next, **__):
        """It returns a gradient for each activation, in order."""
        if tensor_send_next is not None and torch.is_grad_enabled():
            in_flight.append(tensor_send_next.shape)
        dtype = torch.bfloat16
        return None, torch.empty(in_flight.popleft(), dtype=dtype, device="cuda") if recv_next else None, None

    def route_evenly(router, logits, *_, **__):
        """The sizes of what experts exchange depend on real values."""
        logits, topk = logits.flatten(0, -2), router.topk
        choices = torch.arange(len(logits) * topk, device="cuda").view(-1, topk) % logits.shape[1]
        return logits.softmax(-1), torch.zeros(logits.shape, dtype=torch.bool, device="cuda").scatter(1, choices, True)

    return [
        (MegatronBackend, "_run", _largest_packs_only(MegatronBackend._run, layout.pipeline_parallel + 1)),
        (P2PCommunicator, "_communicate", next_stage),
        (TopKRouter, "routing", route_evenly),
    ]
