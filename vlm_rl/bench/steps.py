"""The GRPO step: whose turn it is, and the table of results."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

from vlm_rl.bench.ablations import ABLATIONS
from vlm_rl.bench.limit import matmul_rate
from vlm_rl.bench.sides import Turn, take_turns
from vlm_rl.bench.workload import NEW, SEEN, WARM_UP, Workload
from vlm_rl.types import Metrics


def compare_steps(work: Workload, parts: list[str], steps: int, warm_up: int, trl: bool, folder: Path) -> Iterator[str]:
    sides = ["vlm_rl", "TRL"] if trl else ["vlm_rl"]
    # TRL keeps nothing of an image, so its one figure serves both kinds.
    a_round = [("vlm_rl", NEW), *[("vlm_rl", SEEN)] * ("seen" in parts), *[("TRL", NEW)] * trl]
    turns = [(side, WARM_UP) for side in sides] * warm_up + a_round * steps
    turns += [("vlm_rl", name) for name in ABLATIONS if "ablations" in parts]
    # Two models and their optimisers do not fit one GPU together, so there each side runs alone.
    sittings = [[turn for turn in turns if turn[0] == side] for side in sides] if work.device == "cuda" else [turns]
    rate = partial(matmul_rate, torch.device(work.device), getattr(torch, work.dtype))
    results = {turn: one for some in sittings for turn, one in take_turns(work, some, folder, rate).items()}
    return _report(results, work)


def _report(results: dict[Turn, list[Metrics]], work: Workload) -> Iterator[str]:
    medians = {turn: {key: median(step[key] for step in steps) for key in steps[0]} for turn, steps in results.items()}
    timed = [turn for turn in results if turn[1] in (NEW, SEEN)]
    yield f"{'':28}{'s/step':>8}{'range':>18}{'tokens/s':>10}{'peak GB':>9}  prompt + reply tokens"
    for turn in timed:
        typical, seconds = medians[turn], [step["seconds"] for step in results[turn]]
        tokens = work.groups * work.group_size * (typical["prompt_tokens"] + typical["reply_tokens"])
        yield (
            f"{', '.join(turn):28}{typical['seconds']:8.2f}{f'{min(seconds):.2f} to {max(seconds):.2f}':>18}"
            f"{tokens / typical['seconds']:10.0f}{results[turn][-1]['peak_bytes'] / 1e9:9.2f}"
            f"  {typical['prompt_tokens']:g} + {typical['reply_tokens']:g}"
        )
    for side, kind in (turn for turn in timed if turn[0] == "vlm_rl"):
        ours, theirs = medians[side, kind], medians.get(("TRL", NEW))
        phases = {name: ours[f"time/{name}"] for name in ("data", "rollout", "score", "update")}
        phases["the rest"] = ours["seconds"] - sum(phases.values())
        yield f"{kind}: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in phases.items())
        if theirs:
            yield f"  {theirs['seconds'] / ours['seconds']:.1f}x as fast as TRL"
        if "flops" in ours:
            steps = results[side, kind]
            shares = [step["flops"] / step["flop_rate"] / step["seconds"] for step in steps]
            update = median(step["update_flops"] / step["flop_rate"] / step["time/update"] for step in steps)
            rates = ", ".join(f"{step['flop_rate'] / 1e9:,.0f}" for step in steps)
            yield (
                f"  {median(shares):.0%} of the limit ({min(shares):.0%} to {max(shares):.0%}): "
                f"{ours['flops'] / 1e9:,.0f} GFLOP at {rates} GFLOP/s. The update alone: {update:.0%}"
            )
    ours = medians["vlm_rl", NEW]
    yield f"Sampler and trainer log-probs differ by {ours['parity/logprob_mean_abs']:.1e} on average."
    for name in (name for name in ABLATIONS if ("vlm_rl", name) in medians):
        slower = medians["vlm_rl", name]["seconds"]
        yield f"without {name:42}{slower:8.2f} s {slower / ours['seconds']:5.2f}x"
