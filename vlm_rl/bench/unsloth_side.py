"""TRL with the parts of Unsloth that run on a CPU: its patches of sampling, and its encoding of each image once."""

import os
from collections.abc import Callable
from pathlib import Path

from vlm_rl.bench.workload import Workload
from vlm_rl.types import Metrics


def run(work: Workload, folder: Path, ready: Callable[[], None], step_done: Callable[[Metrics], None]) -> None:
    os.chdir(folder)  # Unsloth writes generated code to the working directory
    os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1"} | ({"UNSLOTH_ALLOW_CPU": "1"} if work.device == "cpu" else {})
    import unsloth  # noqa: F401  # it patches transformers and TRL, so it comes before them
    from unsloth_zoo.vision_dedup import install_image_dedup

    from vlm_rl.bench import trl_side

    trl_side.run(work, folder, ready, step_done, install_image_dedup)
