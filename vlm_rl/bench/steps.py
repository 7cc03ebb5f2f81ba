"""Alternates the sides' GRPO steps, and formats the table of results."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median

from vlm_rl.bench.results import Results
from vlm_rl.bench.sides import OURS, Side, SideFailed, SideProcess
from vlm_rl.bench.workload import NEW, PROFILED, SEEN, WARM_UP, Workload
from vlm_rl.types import Metrics

ScheduledStep = tuple[Side, str]  # who takes the step, and its kind
Steps = dict[ScheduledStep, list[Metrics]]


def take_turns(
    work: Workload, turns: Sequence[ScheduledStep], start: Callable[[Side, Workload], SideProcess], out: Results
) -> Steps:
    """The sides take steps in turn. If one fails or runs out of time, the others continue."""
    steps: Steps = defaultdict(list)
    workers: dict[Side, SideProcess] = {}
    stopped: set[Side] = set()
    with ExitStack() as stack:
        for side, kind in (turn for turn in turns if turn[0] not in stopped):
            try:
                if side not in workers:
                    own = replace(work, schedule=tuple(kind for taker, kind in turns if taker == side))
                    workers[side] = stack.enter_context(closing(start(side, own)))
                    workers[side].receive()  # it has loaded
                if (side, kind) in steps and steps[side, kind][-1]["seconds"] > workers[side].seconds_left:
                    out.say(f"  {side.name} has no time for another step")
                    stopped.add(side)
                    continue
                step = workers[side].take_step()
            except SideFailed as error:
                out.failed(side.name, error)
                stopped.add(side)
                workers[side].close()
                continue
            steps[side, kind].append(step)
            speed = f"{step['seconds']:.2f} s, {step['tokens'] / step['seconds']:,.0f} tokens/s"
            out.say(f"  {side.name}, {kind}: {speed}", side=side.name, kind=kind, **step)
    return dict(steps)


def report(results: Mapping[ScheduledStep, list[Metrics]]) -> Iterator[str]:
    medians = {turn: {key: median(step[key] for step in steps) for key in steps[0]} for turn, steps in results.items()}
    timed = [turn for turn in results if turn[1] in (NEW, SEEN)]
    if timed:
        yield "MFU counts the prompt once per reply, as EasyR1 does. We compute it once per group, so it can pass 100%."
        yield f"{'':40}{'s/step':>8}{'range':>18}{'tokens/s':>10}{'MFU':>6}{'peak GB':>9}  prompt + reply tokens"
    for side, kind in timed:
        typical, seconds = medians[side, kind], [step["seconds"] for step in results[side, kind]]
        rate = typical["peak_rate"] or typical["flop_rate"]
        mfu = f"{typical['easyr1_flops'] / typical['time/update'] / rate:.0%}" if "time/update" in typical else "-"
        yield (
            f"{f'{side.name}, {kind}':40}{typical['seconds']:8.2f}{f'{min(seconds):.2f} to {max(seconds):.2f}':>18}"
            f"{typical['tokens'] / typical['seconds']:10.0f}{mfu:>6}{results[side, kind][-1]['peak_bytes'] / 1e9:9.2f}"
            f"  {typical['prompt_tokens']:.0f} + {typical['reply_tokens']:.0f}"
        )
    for side, kind in (turn for turn in timed if "time/update" in medians[turn]):
        typical = medians[side, kind]
        phases = {name: typical.get(f"time/{name}", 0.0) for name in ("data", "rollout", "score", "update")}
        phases["the rest"] = typical["seconds"] - sum(phases.values())
        yield f"{side.name}, {kind}: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in phases.items())
        if side == OURS:
            for other in (turn for turn in timed if turn[0] != OURS):
                memory = results[side, kind][-1]["peak_bytes"] / results[other][-1]["peak_bytes"]
                speed = medians[other]["seconds"] / typical["seconds"]
                yield f"  {speed:.2f}x as fast as {other[0].name}, in {memory:.2f} of its memory"
            yield from _against_the_limit(results[side, kind])
            yield f"  engine and trainer log-probs differ by {typical['parity/logprob_mean_abs']:.1e} on average"
    for side, name in (turn for turn in results if turn[1] not in (NEW, SEEN, WARM_UP, PROFILED)):
        slower = medians[side, name]["seconds"]
        yield f"without {name:46}{slower:8.2f} s {slower / medians[side, NEW]['seconds']:5.2f}x"


def _against_the_limit(steps: Sequence[Metrics]) -> Iterator[str]:
    if "flops" in steps[0]:
        shares = [step["flops"] / step["flop_rate"] / step["seconds"] for step in steps]
        update = median(step["update_flops"] / step["flop_rate"] / step["time/update"] for step in steps)
        rates = ", ".join(f"{step['flop_rate'] / 1e9:,.0f}" for step in steps)
        yield (
            f"  {median(shares):.0%} of the limit ({min(shares):.0%} to {max(shares):.0%}): "
            f"{steps[0]['flops'] / 1e9:,.0f} GFLOP at {rates} GFLOP/s. The update alone: {update:.0%}"
        )
