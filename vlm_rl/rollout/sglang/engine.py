"""Each server has one rank that looks after it and sends it weights. Any rank on its machine may sample from it."""

import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from threading import Semaphore
from typing import Any

import torch

from vlm_rl.errors import LastingFault, UserError, refuse_any
from vlm_rl.models.policy import Policy
from vlm_rl.models.trained import ModelSource
from vlm_rl.models.weights import OwnWeights, WeightSource
from vlm_rl.rollout.engine import Completion, Engine, EngineDown, Request, Stream
from vlm_rl.rollout.server_stream import ServerStream
from vlm_rl.rollout.sglang.client import Client, Refused, ServerError
from vlm_rl.rollout.sglang.generation import Generation, check_family
from vlm_rl.rollout.sglang.placement import first_gpus
from vlm_rl.rollout.sglang.process import ServerProcess, server_arguments, server_environment
from vlm_rl.rollout.sglang.server import ADAPTER, Server
from vlm_rl.rollout.sglang.transports import shareable_memory
from vlm_rl.rollout.sglang.weights import ServedWeights
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.settings.rollout import check_sglang_version
from vlm_rl.types import Prompt
from vlm_rl.utils.background import in_background
from vlm_rl.utils.collectives import all_gather, all_gather_dict, barrier, rank, shared_errors, world_size

log = logging.getLogger(__name__)

_GROUPS_IN_FLIGHT = 256


class SglangEngine(Engine):
    def __init__(self, policy: Policy, model: ModelSource, settings: Settings) -> None:
        check_family(policy.family)
        self._policy, self._settings, self._weights = policy, settings.rollout, ServedWeights(policy)
        self._source: WeightSource = OwnWeights(policy)
        self._folder = Path(settings.output_dir or tempfile.mkdtemp(), "sglang")
        machines = all_gather(os.environ.get("GROUP_RANK", "0"))
        neighbours = [other for other, machine in enumerate(machines) if machine == machines[rank()]]
        # Both are keyed by a server's number. `_usable` are those that this rank samples from.
        self._own: dict[int, Server] = {}
        with shared_errors():
            self._usable = self._attach(model) if self._settings.urls else self._launch(model, settings, neighbours)
        # NCCL refuses two processes on one GPU.
        usual = "tensors" if self._settings.shares_gpus and policy.device.type == "cuda" else "broadcast"
        self._method = usual if self._settings.sync == "auto" else self._settings.sync
        self._run_id, self._syncs = all_gather(secrets.token_hex(8))[0], 0
        self._turns = count(neighbours.index(rank()))
        self._homes: dict[Prompt, int] = {}
        self._failed: dict[int, str] = {}
        self._recoveries = 0

    def generate(self, requests: Sequence[Request], sampling: SamplingSettings) -> list[list[Completion]]:
        room, results = Semaphore(_GROUPS_IN_FLIGHT), []
        for request in requests:
            if request.prompt not in self._homes:  # later turns go where the earlier ones are cached
                self._homes[request.prompt] = self._usable[next(self._turns) % len(self._usable)]
            room.acquire()
            results.append(in_background(partial(self._complete, self._homes[request.prompt], request, sampling)))
            results[-1].add_done_callback(lambda _: room.release())
        wait(results)  # even after a failure, so that the other servers are idle when weights come
        return [result.result() for result in results]

    def stream(self, sampling: SamplingSettings) -> Stream:
        return ServerStream(lambda requests: self.generate(requests, sampling), _GROUPS_IN_FLIGHT)

    def sync_weights(self, source: WeightSource | None = None) -> None:
        self._source, self._recoveries = source or self._source, 0
        self._bring_up_to_date()

    def sleep(self) -> None:
        if self._settings.shares_gpus:
            self._each(Server.sleep)
            barrier()

    def recover(self, error: EngineDown) -> None:
        self._recoveries += 1
        if self._recoveries > self._settings.retries:
            self._share_failures()
            self._stop_run(self._faults() or [str(error)])
        self._bring_up_to_date()

    def close(self) -> None:
        for server in self._own.values():
            server.close()

    def _launch(self, model: ModelSource, settings: Settings, neighbours: list[int]) -> list[int]:
        rollout, family, on_gpu = self._settings, self._policy.family, self._policy.device.type == "cuda"
        rollout.check_installed(on_gpu)
        gpus = first_gpus(rollout, len(neighbours), torch.cuda.device_count() if on_gpu else 0)
        numbers = [neighbours[0] * len(gpus) + index for index in range(len(gpus))]
        for index, (number, gpu) in enumerate(zip(numbers, gpus, strict=True)):
            if neighbours[(gpu if on_gpu and rollout.shares_gpus else index) % len(neighbours)] == rank():
                arguments = server_arguments(settings, model, family.text_config, gpu if on_gpu else None)
                environment = server_environment(family, on_gpu, rollout.tensor_parallel, rollout.shares_gpus)
                log_file = self._folder / f"server_{number}.log"
                process = ServerProcess(rollout.interpreter, arguments, environment, log_file)
                client = Client("", secrets.token_hex(16), rollout.request_timeout)
                self._own[number] = Server(client, process, rollout, self._policy.device, self._folder)
        return numbers

    def _attach(self, model: ModelSource) -> list[int]:
        """Every rank checks every server: it samples from all of them, and only the first rank's warnings are shown."""
        for number, url in enumerate(self._settings.urls):
            client = Client(url, os.environ.get("SGLANG_ADMIN_API_KEY", ""), self._settings.request_timeout)
            try:
                info = client.call("server_info", timeout=60) | client.call("model_info", timeout=60)
            except ServerError as error:
                raise UserError(f"rollout.url: no SGLang server answers at {url}: {error}") from None
            self._check_fit(f"rollout.url={url}", info, model)
            if number % world_size() == rank():
                self._own[number] = Server(client, None, self._settings, self._policy.device, self._folder)
        return list(range(len(self._settings.urls)))

    def _check_fit(self, where: str, info: dict[str, Any], model: ModelSource) -> None:
        check_sglang_version(info["version"], where)
        if self._policy.trains_vision and info["version"] < "1" and not info["mm_preprocess_cache_size_mb"]:
            log.warning(f"{where} may reuse an old tower's features: start it with --mm-preprocess-cache-size-mb 512")
        lora_rank = self._weights.rank
        refuse_any(
            (
                info["model_type"] != self._policy.family.files.config.model_type,
                f"{where} serves {info['model_path']}: start it with --model-path {model.base}",
            ),
            (info["dtype"] not in ("auto", model.dtype), f"{where} is in {info['dtype']}: use --dtype {model.dtype}"),
            (
                info["dp_size"] * info["pp_size"] > 1,
                f"{where} is data- or pipeline-parallel: start separate servers, and list them all",
            ),
            (
                lora_rank > (info["max_lora_rank"] or 0),
                f"{where} cannot hold the adapter: start it with --enable-lora --max-lora-rank {lora_rank} "
                "--lora-target-modules qkv_proj o_proj gate_up_proj down_proj",
            ),
        )

    def _complete(self, number: int, request: Request, sampling: SamplingSettings) -> list[Completion]:
        client, fault = self._clients[number], ""
        for _ in range(self._settings.retries + 1):
            if number in self._failed:
                break
            try:
                return self._generation.complete(client, request, sampling)
            except Refused as error:
                raise LastingFault(f"SGLang at {client.url}, with {len(request.prompt)} tokens: {error}") from None
            except ServerError as error:
                fault = str(error)
        raise EngineDown(f"SGLang at {client.url}: {self._failed.setdefault(number, fault)}")

    def _bring_up_to_date(self) -> None:
        torch.cuda.empty_cache()  # before the servers take their memory back
        self._share_failures()
        self._homes.clear()
        if not self._syncs and not self._settings.urls:
            log.info(f"Starting SGLang. Its logs are in {self._folder}")
        self._each(Server.check)
        version = f"{self._run_id}-{self._syncs}"
        self._revive_and_send(version)
        self._clients = all_gather_dict({number: server.client for number, server in self._own.items()})
        adapter = ADAPTER if self._weights.rank else None
        tower_version = version if self._policy.trains_vision else self._run_id
        self._generation = Generation(self._policy, adapter, version, tower_version)
        self._syncs += 1

    def _revive_and_send(self, version: str) -> None:
        faults, retries = self._faults(), self._settings.retries
        while True:
            for fault in faults:  # those of every rank's servers, so the first rank's log has them all
                log.warning(f"Starting over with {fault}")
            for server in self._own.values():
                server.revive()
            self._each(Server.wake)
            if not (faults := self._faults()):
                self._send_weights(version)
                if not (faults := self._faults()):
                    return
                if not self._syncs and self._settings.sync == "auto" and self._method != "disk":
                    log.warning(f"rollout.sync={self._method} does not work here, so weights will go by disk")
                    self._method = "disk"
                    continue
            if not self._syncs or not retries:  # what has never worked is not worth another try
                self._stop_run(faults)
            retries -= 1

    def _send_weights(self, version: str) -> None:
        frozen_too = any(all_gather(any(server.needs_frozen_weights for server in self._own.values())))
        by_handles = self._method == "tensors" and self._settings.shares_gpus and self._policy.device.type == "cuda"
        with shareable_memory() if by_handles else nullcontext():
            for bucket in self._weights.buckets(self._source, frozen_too):
                self._each(partial(Server.send, bucket=bucket, method=self._method))
                del bucket
        adapter = self._weights.adapter(self._source) if self._weights.rank else None
        self._each(partial(Server.finish, version=version, adapter=adapter))

    def _each(self, action: Callable[[Server], None]) -> None:
        for server in self._own.values():
            if not server.fault:
                with server.noting_faults():
                    action(server)

    def _share_failures(self) -> None:
        for number, fault in all_gather_dict(self._failed).items():
            if number in self._own:
                self._own[number].fault = fault
        self._failed = {}

    def _faults(self) -> list[str]:
        own = [server.describe(server.fault) for server in self._own.values() if server.fault]
        return [fault for theirs in all_gather(own) for fault in theirs]

    def _stop_run(self, faults: list[str]) -> None:
        gave_up = f"Gave up after rollout.retries={self._settings.retries}. " if self._syncs else ""
        raise LastingFault(gave_up + faults[0])
