"""Time a step of 30 turns with a window of two screenshots: python -m vlm_rl.bench.window

The baseline trains each turn as a row of its own, with that turn's whole context. It has the same rollout, kernels,
micro-batch size and cached image features, so it differs only in sharing no prefix between turns.
"""

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from vlm_rl.algorithms.batch import Batch, Targets
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.bench.workload import noise_image
from vlm_rl.envs.base import BaseEnv
from vlm_rl.errors import exit_on_user_error
from vlm_rl.job.allocator import tune_allocator
from vlm_rl.job.build import build_engine
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.policy import Bundle, FastPolicy
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import ModelSettings, OptimSettings, SamplingSettings, Settings
from vlm_rl.types import Episode, Group, Message, Observation, Prompt, PromptSize, Reply, Row, Task, Transition, Turn

WINDOW = 2
INSTRUCTION = (
    "You control a web browser. After each action you get a screenshot of the page. Say briefly what you see, and "
    "then give one action: click(x, y), type(text), scroll(up), scroll(down), back() or done(). Coordinates run from 0 "
    "to 1000. Your task is to find the cheapest direct flight from Lyon to Lisbon on 3 May, and to book one seat on it."
)


def now() -> np.ndarray:
    """Seconds by the clock, and of CPU time."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()])


class Browser(BaseEnv):
    """Every screenshot is new. `ends` has the time at which each turn's replies were ready."""

    def __init__(self, turns: int, group_size: int) -> None:
        dice = np.random.default_rng(0)
        self._turns, self._screens = turns, [noise_image(dice, 512) for _ in range(1 + (turns - 1) * group_size)]
        self.ends: dict[int, np.ndarray] = {}

    def reset(self, task: Task) -> tuple[Any, Observation]:
        self.ends[0] = now()
        return 1, (Message("user", (self._screens.pop(), INSTRUCTION)),)

    def step(self, state: int, reply: Reply) -> Transition:
        self.ends.setdefault(state, now())
        if state == self._turns:
            return Transition(state, (), 1.0, True, {})
        return Transition(state + 1, (Message("user", (self._screens.pop(), f"Step {state}.")),), 0.0, False, {})


def load_policy(path: str, thinning: int) -> FastPolicy:
    """With random weights, and one in `thinning` of the layers of both the tower and the decoder."""

    class Loader(ModelLoader):
        def load_model(self, merge_lora: bool = True) -> tuple[Any, dict]:
            torch.manual_seed(0)
            return AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, self.dtype)), {}

    loader = Loader(ModelSettings(path=path, max_pixels=512 * 512))
    config = loader.family.files.config
    for part in (config.text_config, config.vision_config):
        part.num_hidden_layers = max(part.num_hidden_layers // thinning, 1)
    policy = loader.load_policy()
    assert isinstance(policy, FastPolicy)
    return policy


def first_turns(group: Group, turns: int) -> list[Bundle]:
    return [Bundle(group.prompt, [Episode(episode.turns[:turns]) for episode in group.episodes])]


def as_rows(group: Group) -> list[Bundle]:
    rows: list[Bundle] = []
    for episode in group.episodes:
        for end, turn in enumerate(episode.turns, 1):
            *_, (tokens, _) = Episode(episode.turns[:end]).transcripts(group.prompt)
            context = tokens.without_last(PromptSize(len(turn.reply.token_ids)))
            # With a first token of its own, a row shares no prefix with the others of its micro-batch.
            context = replace(context, token_ids=(100 + len(rows), *context.token_ids[1:]))
            rows.append(Bundle(context, [Episode([Turn(Prompt(), turn.reply, (), 0.0)])]))
    return rows


def measure(policy: FastPolicy, turns: int, group_size: int, new_tokens: int) -> dict[str, Any]:
    """Each time is a pair, as from `now`. Early turns are the first in which an image leaves."""
    family, env, encoded, read = policy.family, Browser(turns, group_size), Counter[str](), list[int]()
    family.stop_ids = frozenset()  # every reply is as long as it may be
    engine, backend = build_engine(policy, Settings()), FsdpBackend(policy, Settings(optim=OptimSettings(lr=0)), False)
    family.stop_ids = frozenset(range(len(policy.bias)))  # and still ends its turn
    sampling = SamplingSettings(max_new_tokens=new_tokens, max_turns=turns, keep_images=WINDOW)
    encode, tasks = family.encode_images, [Task(Row(0, ()), "web")]

    def counted(model: Any, images: Sequence[Any]) -> list[Tensor]:
        encoded.update(image.digest for image in images)
        return encode(model, images)

    def update(bundles: list[Bundle]) -> np.ndarray:
        batch, began = Batch(bundles, Targets(advantages=torch.ones(sum(Batch(bundles).lengths)))), now()
        read.clear()
        backend.train_step(batch, lambda scores, targets, *_: (-(scores.logprobs * targets.advantages).mean(), {}), 1)
        return now() - began

    update(first_turns(Rollout({"web": Browser(1, 1)}, family, engine, sampling).run(tasks, 1)[0], 1))  # a warm-up
    policy.vision_cache.clear()
    engine.sync_weights()
    span, full = (turns - WINDOW - 1) // 4 + 1, WINDOW + 1
    with patch.object(family, "encode_images", counted):
        [group] = Rollout({"web": env}, family, engine, sampling).run(tasks, group_size)
        engine.sleep()
        policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(len(ids[0])))
        updates = {count: update(first_turns(group, count)) for count in (full, full + span, turns - span, turns)}
        tokens = sum(read)
        rows = update(as_rows(group))

    def each_turn(first: int, last: int) -> np.ndarray:
        """Its part of the update is what it adds to an update on the turns before it."""
        return (env.ends[last] - env.ends[first] + updates[last] - updates.get(first, 0)) / (last - first)

    return {
        "screenshots": len(encoded),
        "encodings": encoded.total(),
        "tokens": (tokens, sum(read)),
        "seconds": {
            "rollout": env.ends[turns] - env.ends[0],
            "update": updates[turns],
            "update, a row for each turn": rows,
            f"one of turns 1-{full}, as the window fills": each_turn(0, full),
            f"an early turn ({full + 1}-{full + span})": each_turn(full, full + span),
            f"a late turn ({turns - span + 1}-{turns})": each_turn(turns - span, turns),
        },
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.bench.window", description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM; only its shape is used"
    )
    parser.add_argument("--thinning", type=int, default=6, help="keep one in this many layers; default: 6")
    for name, default in {"--turns": 30, "--group-size": 2, "--new-tokens": 24}.items():
        parser.add_argument(name, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    if options.turns < 6 or min(options.thinning, options.group_size, options.new_tokens) < 1:
        parser.error("--turns must be at least 6, and the other numbers at least 1")
    tune_allocator()  # as a training job does
    with exit_on_user_error():
        policy = load_policy(options.model, options.thinning)
        found = measure(policy, options.turns, options.group_size, options.new_tokens)
    rollout, update, rows, _, early, late = found["seconds"].values()
    lines = found["seconds"] | {
        "a late turn / an early one": late / early,
        "a step of rows / our step": (rollout + rows) / (rollout + update),
    }
    print(f"{found['screenshots']} screenshots were encoded {found['encodings']} times in all.")
    print("The update computed {:,} tokens, and {:,} with a row for each turn.".format(*found["tokens"]))
    print(f"{'seconds':<42}{'clock':>8}{'CPU':>8}")
    for name, (clock, cpu) in lines.items():
        print(f"{name:<42}{clock:8.2f}{cpu:8.2f}")


if __name__ == "__main__":
    main()
