"""TRL with Unsloth's patches: each image is encoded once in a pass, and on a CPU sampling is faster."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm_rl.bench.workload import Workload
from vlm_rl.types import Metrics


def run(work: Workload, folder: Path, ready: Callable[[], None], step_done: Callable[[Metrics], None]) -> None:
    os.chdir(folder)  # Unsloth writes generated code to the working directory
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    import unsloth  # noqa: F401  # it patches transformers and TRL, so it comes before them
    from unsloth_zoo.cpu import kv_cache, sampling
    from unsloth_zoo.vision_dedup import install_image_dedup

    from vlm_rl.bench import trl_side

    def speed_up(model: Any) -> None:
        """Unsloth refuses to load a vision model on a CPU, so its patches are applied one by one."""
        if not install_image_dedup(model):
            raise RuntimeError("Unsloth did not patch this model's image encoding")
        if work.device == "cpu":
            kv_cache.install(model)
            sampling.install()

    trl_side.run(work, folder, ready, step_done, speed_up)
