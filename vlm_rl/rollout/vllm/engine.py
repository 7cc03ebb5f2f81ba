"""The engine whose servers are vLLM's."""

from pathlib import Path

from vlm_rl.errors import UserError, refuse_any
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.policy import Policy
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.server.client import Refused
from vlm_rl.rollout.server.engine import ServerEngine
from vlm_rl.rollout.server.generation import refuse_unless_served
from vlm_rl.rollout.vllm.client import Client
from vlm_rl.rollout.vllm.families import ServedWeights, served_class, takes_raw_pixels
from vlm_rl.rollout.vllm.generation import Generation
from vlm_rl.rollout.vllm.process import EXTENSION, ServerProcess, lora_capacity, server_arguments, server_environment
from vlm_rl.rollout.vllm.server import Server
from vlm_rl.settings import Settings
from vlm_rl.settings.rollout import check_server_version

_MAX_BANNED = 1024  # a logit bias with more token ids crashes the server


class VllmEngine(ServerEngine):
    client_type, server_type, generation_type, weights_type = Client, Server, Generation, ServedWeights

    def __init__(self, policy: Policy, model: ModelSource, settings: Settings) -> None:
        if (banned := int(policy.bias.count_nonzero())) > _MAX_BANNED:
            raise UserError(
                f"rollout=vllm can ban {_MAX_BANNED} token ids, and {policy.family.files.name} has {banned} that are "
                "unused or are placeholders: set rollout=sglang or rollout=embedded"
            )
        self._stop_count = len(settings.sampling.stop)
        super().__init__(policy, model, settings)

    @staticmethod
    def check_family(family: ModelFamily, has_video: bool = False) -> None:
        refuse_unless_served(family, "vllm")

    def _new_process(self, model: ModelSource, settings: Settings, gpu: int | None, log_file: Path) -> ServerProcess:
        arguments = server_arguments(settings, model, self._policy, gpu)
        return ServerProcess(settings.rollout.interpreter, arguments, server_environment(gpu is not None), log_file)

    def _torch_version(self, client: Client) -> str:
        return client.info()["system_env"]["torch_version"]

    def _check_compatible(self, client: Client, where: str, model: ModelSource) -> None:
        check_server_version("vllm", client.call("version")["version"], where)
        served = client.call("v1/models")["data"][0]["root"]  # of these, only this one needs the key
        try:
            info = client.info()
        except Refused:
            raise UserError(f"{where} cannot take weights: start it with VLLM_SERVER_DEV_MODE=1") from None
        config, variables, lora_rank = info["vllm_config"], info["vllm_env"], self._weights.rank
        own, parallel, lora = config["model_config"], config["parallel_config"], config["lora_config"] or {}
        family = self._policy.family
        has_extension = parallel["worker_extension_cls"] == EXTENSION
        refuse_any(
            (
                not client.on_workers("get_model_inspection").startswith(served_class(family)),
                f"{where} serves {served}: start it with {model.base}",
            ),
            (model.dtype not in own["dtype"].split("."), f"{where} is in {own['dtype']}: use --dtype {model.dtype}"),
            (
                own["logprobs_mode"] != "processed_logprobs",
                f"{where} leaves the temperature out of its log-probs: use --logprobs-mode processed_logprobs",
            ),
            (
                parallel["data_parallel_size"] * parallel["pipeline_parallel_size"] > 1,
                f"{where} is data- or pipeline-parallel: start separate servers, and list them all",
            ),
            (
                takes_raw_pixels(family) and not own["multimodal_config"]["mm_device_do_normalize"],
                f"{where} would not normalise the pixels that it is sent: start it with --mm-device-do-normalize",
            ),
            (
                self._stop_count > variables["VLLM_MAX_STOP_STRINGS"],
                f"{where} cannot take sampling.stop: start it with VLLM_MAX_STOP_STRINGS={self._stop_count}",
            ),
            (
                bool(config["weight_transfer_config"]),
                f"{where} would want every weight in each bucket: start it without --weight-transfer-config",
            ),
            (
                lora_rank > lora.get("max_lora_rank", 0) * variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"],
                f"{where} cannot hold the adapter: start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and "
                f"--enable-lora --max-lora-rank {lora_capacity(lora_rank)}",
            ),
            (
                not has_extension and self._settings.sync not in ("auto", "disk"),
                f"{where} can only load weights from the disk: set rollout.sync=disk, or start it with "
                f"PYTHONPATH={ServerProcess.plugins} and --worker-extension-cls {EXTENSION}",
            ),
        )
        if not has_extension:
            self._method = "disk"
