"""Estimates the memory that sampling adds to a rank."""

from functools import lru_cache
from typing import NamedTuple

import torch

from vlm_rl.check.plan.job import Job, MemoryUse, largest
from vlm_rl.models.families.base import FastFamily, kv_shape
from vlm_rl.models.ops.pages import PAGE
from vlm_rl.rollout.embedded.admission import MOST_REPLIES, STRETCH, cache_bytes, lasting_bytes, pages_to_admit
from vlm_rl.rollout.embedded.kv_cache import Cached, PagedCache, pages_for
from vlm_rl.rollout.embedded.prefill import pack_tokens
from vlm_rl.rollout.embedded.states import RunningStates
from vlm_rl.rollout.server.process import SERVER_WORK_SHARE, memory_fraction
from vlm_rl.rollout.server.weights import _BUCKET_BYTES

_DEDICATED_SHARE = 0.9  # of its GPU, for a server that has it alone


class _Batch(NamedTuple):
    cache: float
    activations: float


def cache_limit(job: Job) -> int:
    """In bytes, as the embedded engine will choose it."""
    return cache_bytes(job.settings.rollout, _free_bytes(job) if job.gpu_bytes else None)


def sampling_memory(job: Job) -> MemoryUse:
    if not job.is_embedded:
        share = (memory_fraction(job.settings.rollout) or 0) if job.settings.rollout.shares_gpus else 0
        sending = min(_BUCKET_BYTES, job.model_bytes) + 2 * job.size * largest(job.model.weights)
        return {"the server": share * job.gpu_bytes, "sending weights": sending}
    cache, activations = map(max, zip(*_batches(job), strict=True))
    gathering = 2 * job.size * largest(job.sharded)
    return {"the engine's cache": cache, "activations": max(activations, gathering)}


def kept_cache(job: Job, mixed: bool) -> float:
    """The embedded engine keeps a small KV cache during the update, and frees a large one."""
    caches = [batch.cache for batch in _batches(job)] if job.is_embedded else [0]
    most = lasting_bytes(job.gpu_bytes, _free_bytes(job))
    return min(max(caches), most) if mixed else max((cache for cache in caches if cache <= most), default=0)


def min_server_share(job: Job) -> float:
    """The GPU fraction that a launched server needs for its weights, its activations and its KV cache."""
    rollout = job.settings.rollout
    if job.is_embedded or rollout.urls or not job.gpu_bytes:
        return 0
    cache = max(job.episode_key_bytes, (rollout.kv_cache_mb or 0) << 20)
    return (job.model_bytes + cache) / rollout.tensor_parallel / job.gpu_bytes + SERVER_WORK_SHARE


def server_shortfall(job: Job) -> float:
    share = memory_fraction(job.settings.rollout) or _DEDICATED_SHARE
    return max(min_server_share(job) - share, 0) * job.gpu_bytes


def _free_bytes(job: Job) -> float:
    held = job.resident() | {"image features": job.settings.model.vision_cache_mb << 20}
    return job.gpu_bytes - sum(held.values())


def _batches(job: Job) -> list[_Batch]:
    """Estimate a training batch and an evaluation batch, which has more prompts."""
    settings = job.settings
    batches = [(job.own_groups, settings.algorithm.group_size), (job.evaluation_rows, settings.eval.samples_per_row)]
    return [_batch(job, prompts, samples) for prompts, samples in batches if prompts]


def _batch(job: Job, prompts: int, samples: int) -> _Batch:
    episode, family, settings = job.episode, job.family, job.settings
    if not isinstance(family, FastFamily):  # one episode at a time
        images = episode.prompt_images + episode.branch_images
        return _Batch(0, job.episode_key_bytes + _prefill(job, episode.prompt + episode.branch, images))
    max_bytes = cache_limit(job)
    layout = (kv_shape(family.text_config), tuple(family.recurrent_layers), family.state_bytes, job.dtype)
    cache = _grown_cache(*layout, max_bytes, 0)
    pages = pages_for(episode.prompt) + samples * pages_for(episode.branch + STRETCH)
    reply = episode.replies // episode.turns
    at_first = pages_for(episode.prompt) + samples * pages_to_admit(0, 0, reply)
    fitting = min(cache.most_pages // at_first, cache.budget // (at_first + 2 * samples * cache.state_pages))
    running = min(prompts, max(min(fitting, MOST_REPLIES // samples), 1))
    # Finished sequences keep their pages and recurrent states for a next turn, until the room is needed.
    waiting = min((prompts - running) * (1 + samples), cache.budget // 4 // (cache.state_pages or 1))
    held = min(prompts, running + waiting // (1 + samples)) if cache.state_pages else prompts
    cache = _grown_cache(*layout, max_bytes, min(held * pages, max(cache.most_pages, pages)))

    most = pack_tokens(family, job.device)
    at_once = min(running, max(most // episode.prompt, 1))
    prefill = _prefill(job, at_once * episode.prompt, at_once * episode.prompt_images)
    is_preempted = running > 1 and not cache.fits(running * pages, 2 * running * samples)
    if episode.observations or is_preempted:  # a history that has lost its pages is computed again, whole
        tokens = min(running * samples * episode.branch, max(most, episode.branch))
        prefill = max(prefill, _prefill(job, tokens, tokens * episode.branch_images / episode.branch))
    # Choosing a token holds the logits, the log-probs, the probabilities and their sums. Top-p also sorts them.
    logits = 4 * running * samples * len(job.model.head) * (9 if settings.sampling.top_p < 1 else 4)
    # The running states stay while the next prompts are read, and are copied while a graph is checked.
    states = RunningStates(family.recurrent_layers).room_for(running * samples) * family.state_bytes
    return _Batch(cache.bytes, (waiting + running) * family.state_bytes + states + max(prefill, logits, states))


@lru_cache
def _grown_cache(
    shape: tuple[int, int, int], recurrent: tuple[int, ...], state_bytes: int, dtype: str, max_bytes: int, pages: int
) -> PagedCache:
    """Build the engine's real KV cache on the meta device, and grow it to `pages` pages."""
    like = torch.empty(0, dtype=getattr(torch, dtype), device="meta")
    cache = PagedCache(shape, like, max_bytes, recurrent, state_bytes)
    cache.reserve(Cached(), PAGE * pages)
    return cache


def _prefill(job: Job, tokens: float, images: float) -> float:
    features = job.feature_bytes * images
    in_tower = job.encoding(images) + tokens * job.decoder.hidden + features / 2
    return max(in_tower, tokens * job.decoder.forward + features)
