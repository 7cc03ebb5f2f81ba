"""The engine whose servers are SGLang's."""

import logging
from pathlib import Path

from vlm_rl.errors import refuse_any
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.server.engine import ServerEngine
from vlm_rl.rollout.server.weights import WeightBuckets
from vlm_rl.rollout.sglang.client import Client
from vlm_rl.rollout.sglang.generation import Generation, check_family
from vlm_rl.rollout.sglang.process import ServerProcess, server_arguments, server_environment
from vlm_rl.rollout.sglang.server import Server
from vlm_rl.settings import Settings
from vlm_rl.settings.rollout import check_server_version

log = logging.getLogger(__name__)


class ServedWeights(WeightBuckets):
    def _served_name(self, name: str) -> str:
        """Use Qwen2-VL's weight names, which SGLang accepts for every Qwen. It silently skips unknown names."""
        return super()._served_name(name).replace("model.visual.", "visual.").replace(".language_model.", ".")


class SglangEngine(ServerEngine):
    client_type, server_type, generation_type, weights_type = Client, Server, Generation, ServedWeights
    check_family = staticmethod(check_family)

    def _new_process(self, model: ModelSource, settings: Settings, gpu: int | None, log_file: Path) -> ServerProcess:
        rollout, family = settings.rollout, self._policy.family
        arguments = server_arguments(settings, model, family.text_config, gpu)
        environment = server_environment(family, gpu is not None, rollout.tensor_parallel, rollout.shares_gpus)
        return ServerProcess(rollout.interpreter, arguments, environment, log_file)

    def _check_compatible(self, client: Client, where: str, model: ModelSource) -> None:
        info = client.call("server_info") | client.call("model_info")
        check_server_version("sglang", info["version"], where)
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
