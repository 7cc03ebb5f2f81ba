"""Estimates the peak memory of a rank during an update."""

import math
from typing import NamedTuple

from vlm_rl.check.plan.activations import key_bytes
from vlm_rl.check.plan.job import Job, MemoryUse, count_trained
from vlm_rl.check.plan.sampling import kept_cache
from vlm_rl.job.memory import count
from vlm_rl.models.families.base import FastFamily, kv_shape
from vlm_rl.models.ops.logprobs import CHUNK_ELEMENTS


class _Pack(NamedTuple):
    """A micro-batch, in tokens."""

    tokens: float
    keys: float  # each episode attends to its own copy of the prompt's
    images: float
    replies: float


def update_memory(job: Job, mixed: bool = False) -> MemoryUse:
    """Estimate the first and the last pipeline stage, and return the larger. FSDP has only one stage.

    With `mixed`, episodes may be shorter than the longest. The shortest replies put the most images in a pack.
    """
    packs = [_pack(job, job.episode.replies, mixed), *([_pack(job, job.episode.turns, True)] if mixed else [])]
    stages = [(True, True)] if job.settings.backend.pipeline_parallel == 1 else [(True, False), (False, True)]
    candidates = [
        job.resident(last)
        | {
            "gradients": job.state(last).get("gradients", 0),
            "the engine's cache": kept_cache(job, mixed),
            "activations": max(_training_pass(job, pack, first, last) for pack in packs),
        }
        for first, last in stages
    ]
    return max(candidates, key=lambda parts: sum(parts.values()))


def _pack(job: Job, replies: int, is_full: bool) -> _Pack:
    """Pack as many groups as fit, or a part of one. With `is_full`, shorter groups fill the remaining space."""
    episode, backend, algorithm = job.episode, job.settings.backend, job.settings.algorithm
    copies = 1 + sum(view.gradient for view in algorithm.all_views.values())
    room, branch = backend.max_tokens_per_pack / copies, replies + episode.observations + episode.repeated
    context = episode.prompt + replies + episode.observations - episode.left_images
    episodes = min(algorithm.group_size, max((room - episode.prompt) // branch, 1))
    groups = min(
        job.own_groups * backend.tensor_parallel * backend.pipeline_parallel,
        math.ceil(job.settings.trainer.groups_per_batch / algorithm.mini_batches),
    )
    fitting = max(room / (episode.prompt + episodes * branch), 1)
    parts = copies * min(groups * algorithm.group_size / episodes, fitting if is_full else math.floor(fitting))
    prompts = 1 if isinstance(job.family, FastFamily) else episodes
    if not isinstance(job.family, FastFamily):  # each context is a row of its own
        branch = context + episode.earlier_contexts - episode.prompt
    return _Pack(
        tokens=parts * (prompts * episode.prompt + episodes * branch),
        keys=parts * (episode.prompt + episodes * (context + episode.earlier_contexts)),
        images=parts
        * (prompts * episode.prompt_images + episodes * (episode.observation_images + episode.repeated_images)),
        replies=parts * episodes * replies,
    )


def _training_pass(job: Job, pack: _Pack, first: bool, last: bool) -> float:
    """The peak is in the LM head, in a decoder layer, in the vision tower, or at the end of the backward pass."""
    backend, size, decoder, tower = job.settings.backend, job.size, job.decoder, job.tower
    recomputes, split, stages = backend.gradient_checkpointing, backend.tensor_parallel, backend.pipeline_parallel
    in_flight, images = stages if first else 1, pack.images if first else 0
    keys = pack.keys * key_bytes(job.family.text_config, size)
    if job.gpu_bytes and job.dtype != "bfloat16":  # without FlashAttention, each query head gets its own keys
        keys = keys * job.family.text_config.num_attention_heads / kv_shape(job.family.text_config)[1]
    trains_tower = not job.settings.model.freeze_vision
    layer, root = job.units

    held = size * (count(root) + 2 * count(layer)) + trains_tower * in_flight * images * tower.kept(recomputes)
    kept = pack.tokens * decoder.kept(recomputes) + (0 if recomputes else decoder.depth * keys)
    kept = kept * in_flight / stages / split + job.feature_bytes * images
    # Trained weights of the head, or of the embedding.
    vocabulary = job.model.head.numel() / split if job.model.head.requires_grad else 0
    head_gradient = size * vocabulary * last

    in_layer = (pack.tokens * (decoder.backward - (0 if recomputes else decoder.saved)) + 2 * keys) / split
    in_layer += job.dequantized_bytes
    # FSDP gathers the next layer, and is still reducing the gradients of the one before, in float32.
    exchanging = size * count(layer) + (size + 4) * count_trained(layer)
    in_tower = images * tower.backward if trains_tower else job.encoding(images)
    reducing_root = (size + 4 + 4 * job.share) * count_trained(root)
    return max(
        held + kept + last * _scoring(job, pack, vocabulary),
        held + kept + head_gradient + in_layer + exchanging,
        held + head_gradient + in_tower,
        max(reducing_root, size * count(root) + size * max(count(root), 2 * vocabulary * first)),
    )


def _scoring(job: Job, pack: _Pack, trained_head: float) -> float:
    """The memory for one chunk of logits and for the head's gradient, which is accumulated in float32."""
    logits = pack.replies * len(job.model.head) / job.settings.backend.tensor_parallel
    if not isinstance(job.family, FastFamily):
        return 16 * logits + job.size * trained_head
    chunk = 4 * min(logits, CHUNK_ELEMENTS[job.device])
    copies = (2 if job.gpu_bytes else 1) + (4 * logits > chunk)
    return 4 * trained_head + max(copies * chunk, chunk + job.size * trained_head)
