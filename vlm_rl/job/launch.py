"""Runs a job in place, in `nproc` ranks that it starts, or as one rank of torchrun's."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vlm_rl.errors import Interrupted, RankFailed, UserError, explained_shortages
from vlm_rl.job.allocator import tune_allocator
from vlm_rl.settings import Settings
from vlm_rl.utils.background import in_background
from vlm_rl.utils.collectives import TIMEOUT
from vlm_rl.utils.disk import locked
from vlm_rl.utils.live_code import passed_to_ranks, passing
from vlm_rl.utils.signals import StopRequest

Job = Callable[[Settings], Any]

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_LIBRARIES = ("torch", "transformers", "peft", "megatron")


def under_torchrun() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first_process() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def count_ranks(settings: Settings) -> int:
    if not under_torchrun():
        return settings.nproc
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if settings.nproc not in (1, local_size):
        raise UserError(f"nproc={settings.nproc}, but torchrun started {local_size} on this machine: set nproc=1")
    return int(os.environ["WORLD_SIZE"])


def launch_in_folder(job: Job, settings: Settings) -> Any:
    """`launch`, while no other job may use `output_dir`."""
    if not is_first_process():
        return launch(job, settings)
    with locked(Path(str(settings.output_dir))):
        return launch(job, settings)


def launch(job: Job, settings: Settings) -> Any:
    """The job's result on rank 0."""
    from vlm_rl.envs.hosting import closing_envs_on_sigterm

    tune_allocator()
    if settings.rollout.name == "sglang":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang does; both ends of a broadcast must agree
    with closing_envs_on_sigterm(), ExitStack() as stack:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if name not in os.environ and _is_on_one_machine(settings):  # so nothing listens beyond it
                os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
                stack.callback(os.environ.pop, name, None)  # this process's next job may have a server elsewhere
        return _launch(job, settings)


def _launch(job: Job, settings: Settings) -> Any:
    if under_torchrun():
        return _as_rank(job, settings, int(os.environ.get("LOCAL_RANK", 0)))
    if settings.nproc == 1 and settings.backend.name == "fsdp" and not settings.backend.cpu_offload:
        return job(settings)
    with tempfile.TemporaryDirectory() as scratch:
        rendezvous = Path(scratch, "rendezvous").as_uri()
        if settings.nproc == 1:
            return _as_rank(job, settings, 0, rendezvous)
        return _run_ranks(job, settings, rendezvous)


def _is_on_one_machine(settings: Settings) -> bool:
    all_ranks_here = not under_torchrun() or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    return all_ranks_here and all(urlsplit(url).hostname in _LOOPBACK for url in settings.rollout.urls)


def _run_ranks(job: Job, settings: Settings, rendezvous: str) -> Any:
    import torch

    if _uses_gpus(settings) and settings.nproc > (gpus := torch.cuda.device_count()):
        raise UserError(f"nproc={settings.nproc} needs as many GPUs, and this machine has {gpus}: lower it")
    # A fork server imports the libraries once for all ranks and all jobs of a sweep, but CUDA does not survive a fork.
    forks = sys.platform == "linux" and not torch.cuda.is_available()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(["vlm_rl.job.build"])
    threads = max(1, torch.get_num_threads() // settings.nproc)
    ranks: dict[Connection, Any] = {}
    functions = passed_to_ranks()
    try:
        for rank in range(settings.nproc):
            receiver, sender = context.Pipe()
            arguments = (job, settings, rank, rendezvous, threads, dict(os.environ), sys.orig_argv, functions, sender)
            process = context.Process(target=_started_rank, args=arguments)
            process.start()
            sender.close()
            ranks[receiver] = process
        with StopRequest(lambda: _pass_on(ranks.values())) as stop:
            return _first_result(ranks, stop)
    finally:
        _end_ranks(ranks)


def _end_ranks(ranks: dict[Connection, Any]) -> None:
    """Each is asked first, so that it closes its envs."""
    from vlm_rl.envs.hosting import CLOSE_SECONDS

    try:
        for connection in ranks:
            with suppress(OSError):
                connection.send(None)
        deadline = time.monotonic() + CLOSE_SECONDS
        for process in ranks.values():
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in ranks.values():
            process.kill()
            process.join()


def _pass_on(processes: Iterable[Any]) -> None:
    for process in processes:
        process.terminate()


def _first_result(ranks: dict[Connection, Any], stop: StopRequest) -> Any:
    """Rank 0's result once all have ended, or the first failure. A rank that fails waits, so no peer fails after it."""
    results: dict[Connection, Any] = {}
    order = list(ranks)
    while len(results) < len(ranks):
        ready: list[Any] = wait([receiver for receiver in order if receiver not in results])
        for receiver in ready:
            results[receiver] = _receive(receiver)
        for receiver in ready:
            if isinstance(results[receiver], EOFError) and stop.number:
                raise Interrupted(stop.number, "interrupted")
            if isinstance(results[receiver], EOFError):
                ranks[receiver].join()
                raise UserError(
                    f"rank {order.index(receiver)} died with exit code {ranks[receiver].exitcode}. "
                    "If that is -9, memory probably ran out: lower nproc or backend.max_tokens_per_pack"
                )
        for receiver in ready:
            if isinstance(results[receiver], Exception):
                raise results[receiver]
    if isinstance(first := results[order[0]], Interrupted):
        raise Interrupted(stop.number or first.args[0], first.args[1])
    return first


def _receive(receiver: Connection) -> Any:
    try:
        return receiver.recv()
    except (EOFError, ConnectionError):
        return EOFError()


def _started_rank(
    job: Job,
    settings: Settings,
    rank: int,
    rendezvous: str,
    threads: int,
    environment: dict[str, str],
    command: list[str],
    functions: bytes,
    out: Connection,
) -> None:
    import torch

    from vlm_rl.envs.hosting import closing_envs_on_sigterm

    orphaned = in_background(partial(_end_with, multiprocessing.parent_process(), out))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on as SIGTERM
    os.environ.clear()  # a fork server's is that of the first job
    os.environ.update(environment)
    sys.orig_argv = command
    torch.set_num_threads(threads)
    logger = logging.getLogger("vlm_rl")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with closing_envs_on_sigterm(), explained_shortages(), ExitStack() as stack:
            stack.callback(_end_children)
            stack.enter_context(passing(pickle.loads(functions)))
            result = _as_rank(job, settings, rank, rendezvous)
        out.send(result)
    except (UserError, Interrupted, RankFailed) as error:
        out.send(error)
        orphaned.result()
    except Exception:
        out.send(RankFailed(f"in rank {rank}:\n{traceback.format_exc()}"))
        orphaned.result()


def _end_with(parent: Any, connection: Connection) -> None:
    """Once the launcher asks for it, or has died."""
    from vlm_rl.envs.hosting import close_envs_before_exit

    wait([parent.sentinel, connection])
    close_envs_before_exit()
    _end_children()
    os._exit(1)


def _end_children() -> None:
    """A rank is killed once it has answered, and the workers of a pool that a user left open would wait for ever."""
    for child in multiprocessing.active_children():
        child.kill()


def _as_rank(job: Job, settings: Settings, local_rank: int, rendezvous: str | None = None) -> Any:
    import torch
    import torch.distributed as dist

    if on_gpu := _uses_gpus(settings):
        torch.cuda.set_device(local_rank)
    place: dict[str, Any] = {}
    if rendezvous:
        place = {"init_method": rendezvous, "rank": local_rank, "world_size": settings.nproc}
    # Objects and offloaded tensors go by gloo, so that a rank that waits does not keep its GPU busy.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=TIMEOUT, **place)
    with ExitStack() as stack:
        if dist.get_world_size() == 1:  # the process goes on to other jobs, even after a failure
            stack.callback(dist.destroy_process_group)
        if dist.get_rank():
            _say_only_own_news(dist.get_rank())
        result = job(settings)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _say_only_own_news(rank: int) -> None:
    """Most messages would only repeat rank 0's. Those from envs, and users' own, are about this rank's groups."""

    def is_news(record: logging.LogRecord) -> bool:
        record.msg = f"[rank {rank}] {record.msg}"
        is_own = record.name.startswith("vlm_rl.envs") or hasattr(record, "own_rank")
        return record.levelno >= (logging.WARNING if is_own else logging.ERROR)

    logger = logging.getLogger("vlm_rl")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.handlers[0].addFilter(is_news)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # read when it is imported
    for library in _LIBRARIES:
        logging.getLogger(library).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=rf"{library}\b")


def _uses_gpus(settings: Settings) -> bool:
    import torch

    return settings.model.device != "cpu" and torch.cuda.is_available()
