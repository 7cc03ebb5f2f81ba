"""Each side in a process of its own, for its own peak memory. They take turns, a step at a time."""

import importlib
import multiprocessing
import resource
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

from vlm_rl.bench.workload import NEW, SEEN, Workload
from vlm_rl.errors import UserError, exit_on_user_error
from vlm_rl.job.allocator import tune_allocator
from vlm_rl.types import Metrics

MODULES = {"vlm_rl": "vlm_rl.bench.ours", "TRL": "vlm_rl.bench.trl_side"}

Turn = tuple[str, str]  # a side, and the kind of step


def take_turns(
    work: Workload, turns: list[Turn], folder: Path, flop_rate: Callable[[], float] = float
) -> dict[Turn, list[Metrics]]:
    """A shared machine's speed drifts, so `flop_rate` is asked just before and after each of our timed steps."""
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Connection] = {}
    workers: list[Any] = []
    steps: dict[Turn, list[Metrics]] = defaultdict(list)
    try:
        for side, kind in turns:
            try:
                if side not in pipes:
                    own = replace(work, schedule=tuple(kind for taker, kind in turns if taker == side))
                    pipes[side], theirs = context.Pipe()
                    workers.append(context.Process(target=_work, args=(side, own, folder / side, theirs)))
                    workers[-1].start()
                    theirs.close()
                    pipes[side].recv()  # it has loaded
                rate = flop_rate if side == "vlm_rl" and kind in (NEW, SEEN) else float
                before = rate()
                pipes[side].send("go")
                steps[side, kind].append({**pipes[side].recv(), "flop_rate": (before + rate()) / 2})
            except (EOFError, OSError):
                raise UserError(f"the {side} side failed: see its error above, or else memory ran out") from None
            print(f"{side}, {kind}: {steps[side, kind][-1]['seconds']:.2f} s", file=sys.stderr)
    finally:
        for pipe in pipes.values():
            pipe.close()
        for worker in workers:
            worker.join(timeout=10)
            worker.kill()
            worker.join()
    return steps


def _work(side: str, work: Workload, folder: Path, pipe: Connection) -> None:
    if side == "vlm_rl":
        tune_allocator()  # as `launch` does
    import torch

    start = 0.0

    def wait_for_turn() -> None:
        nonlocal start
        try:
            pipe.recv()
        except EOFError:
            raise SystemExit from None
        start = perf_counter()

    def step_done(metrics: Metrics) -> None:
        if work.device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send({**metrics, "seconds": perf_counter() - start, "peak_bytes": peak})
        wait_for_turn()

    def ready() -> None:
        pipe.send({})
        wait_for_turn()

    folder.mkdir()
    with exit_on_user_error():
        importlib.import_module(MODULES[side]).run(work, folder, ready, step_done)
