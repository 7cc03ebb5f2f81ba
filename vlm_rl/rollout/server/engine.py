"""The engine for inference servers. One rank manages each server, and any rank on its machine samples from it."""

import logging
import os
import secrets
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch

from vlm_rl.errors import LastingFault, UserError
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.policy import Policy
from vlm_rl.models.trained import ModelSource
from vlm_rl.models.weights import OwnWeights, WeightSource
from vlm_rl.rollout.engine import Completion, Engine, EngineDown, Request, Stream
from vlm_rl.rollout.server.client import Refused, ServerClient, ServerError
from vlm_rl.rollout.server.gate import Gate
from vlm_rl.rollout.server.generation import Aborted, ServerGeneration
from vlm_rl.rollout.server.placement import first_gpus
from vlm_rl.rollout.server.process import LaunchedProcess
from vlm_rl.rollout.server.server import ADAPTER, ManagedServer
from vlm_rl.rollout.server.stream import ServerStream
from vlm_rl.rollout.server.transports import gpu_sync_method, shareable_memory
from vlm_rl.rollout.server.weights import WeightBuckets
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.types import Metrics, Prompt
from vlm_rl.utils.background import results_of_all
from vlm_rl.utils.collectives import all_gather, all_gather_dict, barrier, rank, shared_errors, world_size

log = logging.getLogger(__name__)

_GROUPS_IN_FLIGHT = 256
_SECONDS_BETWEEN_ABORTS = 0.1


class ServerEngine(Engine):
    """A subclass names the classes for its kind of server, launches one, and checks one that is already running."""

    client_type: ClassVar[type[ServerClient]]
    server_type: ClassVar[type[ManagedServer]]
    generation_type: ClassVar[type[ServerGeneration]]
    weights_type: ClassVar[type[WeightBuckets]] = WeightBuckets

    def __init__(self, policy: Policy, model: ModelSource, settings: Settings) -> None:
        self.check_family(policy.family)
        self._policy, self._settings, self._weights = policy, settings.rollout, self.weights_type(policy)
        model = replace(model, lora=replace(model.lora, rank=self._weights.rank))  # an evaluated model's own, too
        self._source: WeightSource = OwnWeights(policy)
        self._folder = Path(settings.output_dir or tempfile.mkdtemp(), settings.rollout.name)
        machines = all_gather(os.environ.get("GROUP_RANK", "0"))
        neighbours = [other for other, machine in enumerate(machines) if machine == machines[rank()]]
        # Both are keyed by a server's number. `_usable` are those that this rank samples from.
        self._own: dict[int, ManagedServer] = {}
        # NCCL refuses two processes on one GPU.
        usual = "tensors" if self._settings.shares_gpus and policy.device.type == "cuda" else "broadcast"
        self._method = usual if self._settings.sync == "auto" else self._settings.sync
        with shared_errors():
            self._usable = self._attach(model) if self._settings.urls else self._launch(model, settings, neighbours)
            if self._method == "broadcast" and policy.device.type == "cuda":
                self._method = gpu_sync_method(self._settings.sync, self._server_torch_versions())
        self._run_id, self._syncs = all_gather(secrets.token_hex(8))[0], 0
        self._turns = count(neighbours.index(rank()))
        self._server_by_prompt: dict[int, int] = {}  # by its hash, because a prompt would keep its images
        self._failed: dict[int, str] = {}
        self._batches_lost = 0  # at most: those that were ahead when a server last failed
        self._recoveries, self._carried, self._gate = 0, 0, Gate()

    @staticmethod
    @abstractmethod
    def check_family(family: ModelFamily, has_video: bool = False) -> None:
        """Raise `UserError` if the server cannot reproduce the trainer's log-probs."""

    @abstractmethod
    def _new_process(self, model: ModelSource, settings: Settings, gpu: int | None, log_file: Path) -> LaunchedProcess:
        """`gpu` is the index of the server's first GPU, or None on a CPU."""

    @abstractmethod
    def _check_compatible(self, client: Any, where: str, model: ModelSource) -> None:
        """Raise `UserError`, with the flag that fixes it, unless this running server can serve the run."""

    def _torch_version(self, client: Any) -> str | None:
        """Return the torch version of a running server, or None if it does not report it."""
        return None

    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        calls = [partial(self._complete, self._server_for(request.prompt), request, sampling) for request in requests]
        return results_of_all(calls, _GROUPS_IN_FLIGHT)

    def stream(self, sampling: SamplingSettings) -> Stream:
        return ServerStream(lambda requests: self.generate(requests, sampling), _GROUPS_IN_FLIGHT)

    def sync_weights(self, source: WeightSource | None = None) -> None:
        self._source, self._recoveries = source or self._source, 0
        self._update_servers()

    def sleep(self) -> None:
        if self._settings.shares_gpus:
            self._each(self.server_type.sleep)
            barrier()

    def recover(self, error: EngineDown) -> None:
        if not any(all_gather(bool(self._failed))) and self._batches_lost:  # the fault was already repaired
            self._batches_lost -= 1
            return
        self._recoveries += 1
        if self._recoveries > self._settings.retries:
            self._share_failures()
            self._stop_run(self._faults() or [str(error)])
        self._update_servers()

    def metrics(self) -> Metrics:
        carried, self._carried = self._carried, 0
        return {"time/sampler_idle": self._gate.take_idle_seconds(), "rollout/carried_requests": carried}

    def close(self) -> None:
        self._failed |= dict.fromkeys(self._usable, "the run has ended")
        if self._settings.urls and not self._gate.all_returned():  # or the servers would keep sampling
            self._abort_all(seconds=10)
        for server in self._own.values():
            server.close()

    def _launch(self, model: ModelSource, settings: Settings, neighbours: list[int]) -> list[int]:
        rollout, on_gpu = self._settings, self._policy.device.type == "cuda"
        rollout.check_installed(on_gpu)
        gpus = first_gpus(rollout, len(neighbours), torch.cuda.device_count() if on_gpu else 0)
        numbers = [neighbours[0] * len(gpus) + index for index in range(len(gpus))]
        for index, (number, gpu) in enumerate(zip(numbers, gpus, strict=True)):
            if neighbours[(gpu if on_gpu and rollout.shares_gpus else index) % len(neighbours)] == rank():
                log_file = self._folder / f"server_{number}.log"
                process = self._new_process(model, settings, gpu if on_gpu else None, log_file)
                client = self.client_type("", secrets.token_hex(16), rollout.request_timeout)
                self._own[number] = self.server_type(client, process, rollout, self._policy.device, self._folder)
        return numbers

    def _attach(self, model: ModelSource) -> list[int]:
        """Every rank checks every server: it samples from all of them, and only the first rank's warnings are shown."""
        key = os.environ.get(self.client_type.key_variable, "")
        for number, url in enumerate(self._settings.urls):
            client = self.client_type(url, key, self._settings.request_timeout)
            try:
                self._check_compatible(replace(client, timeout=120), f"rollout.url={url}", model)
            except ServerError as error:
                raise UserError(f"rollout.url: no {client.title} server answers at {url}: {error}") from None
            if number % world_size() == rank():
                self._own[number] = self.server_type(client, None, self._settings, self._policy.device, self._folder)
        return list(range(len(self._settings.urls)))

    def _server_torch_versions(self) -> list[str | None]:
        if not self._settings.urls:
            return [self._settings.server_packages().get("torch")]
        key = os.environ.get(self.client_type.key_variable, "")
        return [self._torch_version(self.client_type(url, key, 120)) for url in self._settings.urls]

    def _server_for(self, prompt: Prompt) -> int:
        """Later turns go to the server that has cached the earlier ones."""
        if (number := self._server_by_prompt.get(hash(prompt))) is None:
            number = self._server_by_prompt[hash(prompt)] = self._usable[next(self._turns) % len(self._usable)]
        return number

    def _complete(self, number: int, request: Request, sampling: SamplingSettings) -> list[Completion]:
        """A reply that a weight update interrupts continues with the new weights. Its log-probs so far are kept."""
        begun: list[Completion] = []
        retries = self._settings.retries
        while True:
            with self._gate.request():
                client, generation = self._clients[number], self._generation
                where = f"{client.title} at {client.url}"
                if number in self._failed:
                    raise EngineDown(f"{where}: {self._failed[number]}")
                try:
                    if begun:
                        return generation.resume(client, request, sampling, begun)
                    return generation.complete(client, request, sampling)
                except ServerError as error:
                    fault, begun = error, error.replies if isinstance(error, Aborted) else begun
                if not self._gate.is_open:  # the update is the cause
                    self._carried += 1
                elif isinstance(fault, Refused):
                    raise LastingFault(f"{where}, with {len(request.prompt)} tokens: {fault}")
                elif (retries := retries - 1) < 0:
                    self._failed.setdefault(number, str(fault))

    def _update_servers(self) -> None:
        torch.cuda.empty_cache()  # before the servers take their memory back
        with self._gate.closed():
            barrier()  # a rank whose gate is still open would take the aborts for faults
            while not self._gate.all_returned():
                self._abort_all()
                self._gate.all_returned(within=_SECONDS_BETWEEN_ABORTS)  # one that was on its way needs another
            self._share_failures()
            self._server_by_prompt.clear()
            if not self._syncs and not self._settings.urls:
                log.info(f"Starting {self.client_type.title}. Its logs are in {self._folder}")
            self._each(self.server_type.check)
            version = f"{self._run_id}-{self._syncs}"
            self._restart_and_send(version)
            self._clients = all_gather_dict({number: server.client for number, server in self._own.items()})
            adapter = ADAPTER if self._weights.rank else None
            tower_version = version if self._policy.trains_vision else self._run_id
            self._generation = self.generation_type(self._policy, adapter, version, tower_version)
        if not self._syncs:
            self._gate.take_idle_seconds()  # start-up does not count as part of a step
        self._syncs += 1

    def _abort_all(self, seconds: float | None = None) -> None:
        for client in (self._clients[number] for number in self._usable):
            with suppress(ServerError):  # its requests then fail too
                replace(client, timeout=seconds or client.timeout).abort_all()

    def _restart_and_send(self, version: str) -> None:
        faults, retries = self._faults(), self._settings.retries
        while True:
            for fault in faults:  # those of every rank's servers, so the first rank's log has them all
                log.warning(f"Starting over with {fault}")
            for server in self._own.values():
                server.restart_if_needed()
            self._each(self.server_type.wake)
            if not (faults := self._faults()):
                self._send_weights(version)
                if not (faults := self._faults()):
                    return
                if not self._syncs and self._settings.sync == "auto" and self._method != "disk":
                    log.warning(
                        f"rollout.sync={self._method} does not work here, so weights will be sent through the disk"
                    )
                    self._method = "disk"
                    continue
            if not self._syncs or not retries:  # a server that has never worked is not retried
                self._stop_run(faults)
            retries -= 1

    def _send_weights(self, version: str) -> None:
        frozen_too = any(all_gather(any(server.needs_frozen_weights for server in self._own.values())))
        by_handles = self._method == "tensors" and self._settings.shares_gpus and self._policy.device.type == "cuda"
        with shareable_memory() if by_handles else nullcontext():
            for bucket in self._weights.buckets(self._source, frozen_too):
                self._each(partial(self.server_type.send, bucket=bucket, method=self._method))
                del bucket
        adapter = self._weights.adapter(self._source) if self._weights.rank else None
        self._each(partial(self.server_type.finish, version=version, adapter=adapter))

    def _each(self, action: Callable[[Any], None]) -> None:
        for server in self._own.values():
            if not server.fault:
                with server.recording_faults():
                    action(server)

    def _share_failures(self) -> None:
        for number, fault in all_gather_dict(self._failed).items():
            self._batches_lost = self._settings.max_staleness
            if number in self._own:
                self._own[number].fault = fault
        self._failed = {}

    def _faults(self) -> list[str]:
        own = [server.describe(server.fault) for server in self._own.values() if server.fault]
        return [fault for theirs in all_gather(own) for fault in theirs]

    def _stop_run(self, faults: list[str]) -> None:
        gave_up = f"Gave up after rollout.retries={self._settings.retries}. " if self._syncs else ""
        raise LastingFault(gave_up + faults[0])
