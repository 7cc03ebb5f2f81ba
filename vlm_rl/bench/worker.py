"""The main program of a side's process. It is started by its path, so that it can import another checkout."""

import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

_HERE = Path(__file__).parent


def main(pipe: Connection) -> None:
    module, checkout, options, folder = pipe.recv()
    sys.path.insert(0, checkout or str(_HERE.parents[1]))
    import_module("vlm_rl.bench").__path__ = [str(_HERE)]
    if not module.endswith("_side"):
        import_module("vlm_rl.job.allocator").tune_allocator()  # as `launch` does
    import_module("transformers").logging.disable_progress_bar()
    side, work = import_module(f"vlm_rl.bench.{module}"), import_module("vlm_rl.bench.workload").Workload(**options)
    if hasattr(side, "lines"):
        for line in side.lines(work, folder):
            pipe.send({"line": line})
        pipe.send({})
    else:
        _take_steps(side, work, folder, pipe)


def _take_steps(side: Any, work: Any, folder: Path, pipe: Connection) -> None:
    """The speed of a shared machine drifts, so its FLOP/s are measured just before and after each step."""
    import torch

    from vlm_rl.bench.limit import matmul_rate, peak_rate
    from vlm_rl.job.allocator import peak_host_bytes

    device, start, rate = torch.device(work.device), 0.0, 0.0

    def send_and_wait(message: dict[str, Any]) -> None:
        nonlocal start, rate
        pipe.send(message)
        pipe.recv()
        rate, start = matmul_rate(device, getattr(torch, work.dtype)), perf_counter()

    def step_done(metrics: dict[str, float]) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = peak_host_bytes()
        measured = {"seconds": perf_counter() - start, "peak_bytes": peak, "peak_rate": peak_rate(device)}
        send_and_wait(metrics | measured | {"flop_rate": (rate + matmul_rate(device, getattr(torch, work.dtype))) / 2})

    side.run(work, folder, lambda: send_and_wait({}), step_done)


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent:
        try:
            main(parent)
        except EOFError:  # the benchmark has gone
            pass
        except Exception as error:
            traceback.print_exc()
            parent.send({"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"})
