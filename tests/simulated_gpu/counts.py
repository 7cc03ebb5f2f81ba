"""Counts what bounds the embedded engine on a GPU, for full-size models on the simulated one. It times nothing.

python -m tests.simulated_gpu.counts [COUNT ...]    # all counts, if none is named
"""

import argparse
import resource
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from tests.simulated_gpu import state
from tests.simulated_gpu.first_rank import _model_without_values
from tests.simulated_gpu.full_size import GIB, USABLE_GIB
from tests.simulated_gpu.install import install
from tests.simulated_gpu.tiny_jobs import simulated_process
from vlm_rl.models.loading import ModelLoader
from vlm_rl.rollout.embedded import engine
from vlm_rl.rollout.embedded.sampling import Replies
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.settings import LoraSettings, ModelSettings, RolloutSettings, SamplingSettings
from vlm_rl.testing.random_models import write_real_shape
from vlm_rl.types import Message, Prompt

_GROUP, _PROMPT_TOKENS, _LORA_RANK = 8, 1040, 32  # a prompt as long as one with a 1,024-token image


def replies_at_once(folder, groups=256, limit=2048, median=400, sigma=0.7):
    """Lengths are log-normal. The scheduler and the cache are the real ones, and the model's passes are left out."""
    policy = _policy("qwen3-vl-4b", 80, folder)
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, groups * _GROUP).clip(1, limit).astype(int)
    add, decode, batches, computed = Replies.add, engine._Batch._decode, [], []

    def add_with_lengths(replies, samples):
        rows = add(replies, samples)
        replies._lengths[rows] = replies._lengths.new_tensor([int(lengths[one.seed]) for one in samples])
        return rows

    def count_tokens(replies, rows, _):
        with state.unobserved():
            replies._counts[rows] += 1

    def decode_and_note(batch, rows, *more):
        batches.append((len(rows), bool(batch._waiting)))
        decode(batch, rows, *more)

    def read(packed, attend):
        computed.append(len(packed.token_ids))
        attend.reached.update(range(len(policy.family.layer_kinds)))
        return torch.empty(computed[-1], 1, device="cuda")

    sampler = engine.EmbeddedEngine(policy, RolloutSettings(cuda_graphs=False))
    with (
        patch.object(Replies, "add", add_with_lengths),
        patch.object(Replies, "sample", count_tokens),
        patch.object(engine._Batch, "_decode", decode_and_note),
        patch.object(engine, "DecodeAttention", lambda *_: None),
        patch.object(policy, "read", read),
        patch.multiple(sampler._gpu_decoder, read_next=lambda tokens, *_: tokens, logits=lambda hidden: hidden),
    ):
        results = sampler.generate(_requests(groups, limit), SamplingSettings())
    assert [len(one.token_ids) for group in results for one in group] == lengths.tolist()
    again = sum(computed) - groups * _PROMPT_TOKENS
    busy = [rows for rows, others_wait in batches if others_wait]
    return (
        f"Qwen3-VL-4B with LoRA on 80 GB; {groups} groups of {_GROUP}, {_PROMPT_TOKENS:,}-token prompts, "
        f"a {limit:,}-token limit and a median length of {np.median(lengths):.0f}:\n"
        f"  replies at once while others wait: {np.mean(busy):.0f} on average, from {min(busy)} to {max(busy)}, "
        f"in {sampler._cache.bytes / GIB:.1f} GiB\n"
        f"  tokens computed again: {again / (groups * _PROMPT_TOKENS + lengths.sum()):.1%} of all"
    )


def launches(shape, gb, folder, groups=8, tokens=33):
    """Of every stretch of decoding, in a second batch, whose graphs the first has captured."""
    sampler = engine.EmbeddedEngine(_policy(shape, gb, folder), RolloutSettings())
    decode, spent = engine._Batch._decode, []

    def decode_and_count(*arguments):
        before = state.counts.copy()
        decode(*arguments)
        spent[-1] += state.counts - before

    with patch.object(engine._Batch, "_decode", decode_and_count):
        for _ in range(2):
            spent.append(Counter())
            sampler.generate(_requests(groups, tokens), SamplingSettings())
    captures, more = spent[0]["capture"], spent[0]["launch"] - spent[1]["launch"]
    host, graph, reads = (spent[1][kind] / (tokens - 1) for kind in ("launch", "replayed", "sync"))
    return (
        f"{shape} with LoRA on {gb} GB, {groups * _GROUP} replies. For each decoded token:\n"
        f"  {host:.0f} launches by the host, {graph:.0f} inside the graph, and {reads:.2f} reads by the host\n"
        f"  the first batch captured {captures} graph(s), and made {more:,} more launches"
    )


def tower_reads(folder):
    lines = ["Reads by the host in one pass of the vision tower, over four images:"]
    for shape in (
        "qwen2-vl-7b",
        "qwen2.5-vl-3b",
        "qwen3-vl-4b",
        "qwen3.5-4b",
        "internvl3-2b",
        "gemma3-4b",
        "smolvlm-256m",
    ):
        policy = _policy(shape, 80, folder)
        pictures = tuple(Image.new("RGB", (448, 448), (shade, 0, 0)) for shade in range(4))
        images = policy.family.render((Message("user", pictures),)).images
        before = state.counts["sync"]
        with torch.no_grad():
            policy.family.encode_images(policy.model, images)
        lines.append(f"  {shape:<16}{state.counts['sync'] - before}")
    return "\n".join(lines)


COUNTS = {
    "replies": replies_at_once,
    "launches_35b": partial(launches, "qwen3.5-35b-a3b", 141),
    "launches_7b": partial(launches, "qwen2.5-vl-7b", 80),
    "tower": tower_reads,
}


def _policy(shape, gb, folder):
    state.options.total_memory = int(USABLE_GIB[gb] * GIB)
    write_real_shape(shape, path := Path(folder, shape))
    with patch.object(ModelLoader, "load_model", _model_without_values):
        policy = ModelLoader(ModelSettings(path=str(path), lora=LoraSettings(_LORA_RANK))).load_policy()
    policy.family.stop_ids = frozenset()
    return policy


def _requests(groups, limit):
    return [
        Request(
            Prompt((group + 1,) * _PROMPT_TOKENS), [SampleRequest(_GROUP * group + one, limit) for one in range(_GROUP)]
        )
        for group in range(groups)
    ]


def count(name):
    resource.setrlimit(resource.RLIMIT_DATA, (8 * GIB, 8 * GIB))  # a tensor that is real by mistake must fail
    install(values=False)
    with tempfile.TemporaryDirectory() as folder:
        found = COUNTS[name](folder)
    assert not state.refusals, state.refusals
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", nargs="*", metavar="COUNT", help=f"among: {', '.join(COUNTS)}")
    names = parser.parse_args().counts or list(COUNTS)
    if unknown := set(names) - set(COUNTS):
        parser.error(f"unknown count {min(unknown)}")
    for name in names:
        with simulated_process(initializer=None) as process:
            print(process.submit(count, name).result(), flush=True)


if __name__ == "__main__":
    main()
