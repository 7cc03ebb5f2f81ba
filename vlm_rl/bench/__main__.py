"""Time a GRPO step beside TRL's GRPOTrainer, and sampling beside `generate`. No KL, and no reply stops early."""

import argparse
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlm_rl.errors import UserError, exit_on_user_error

DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "groups": 2, "group_size": 8, "new_tokens": 32},
    "cuda": {"model": "qwen2.5-vl-3b", "groups": 16, "group_size": 5, "new_tokens": 256},
}
PARTS = {
    "step": "a step on new images",
    "seen": "also one on images seen before",
    "ablations": "also one without each optimisation",
    "sampling": "one reply and one group, beside generate",
    "learning": "reward curves of a tiny model, beside TRL's",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.bench", description=__doc__, epilog=f"Defaults: {DEFAULTS}")
    about_parts = "; ".join(f"{name}: {about}" for name, about in PARTS.items()) + " (default: all but the last)"
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help=about_parts)
    parser.add_argument("--model", help="a hub id, a folder, or a shape to fill with random weights, as qwen3-vl-4b")
    for name in ("--groups", "--group-size", "--new-tokens"):
        parser.add_argument(name, type=_positive)
    parser.add_argument("--train-vision", action="store_true", help="train the vision tower too")
    parser.add_argument("--image-size", type=_positive, default=512, help="pixels a side (default: 512)")
    parser.add_argument("--steps", type=_positive, default=3, help="timed steps of each kind (default: 3)")
    parser.add_argument("--no-warm-up", action="store_true", help="time each side's first step too")
    parser.add_argument("--pack-tokens", type=_positive, default=4096, help="our backend.max_tokens_per_pack")
    parser.add_argument("--trl-micro-batch", type=_positive, help="default: the whole batch on a CPU, a group on a GPU")
    parser.add_argument("--trl-liger", action="store_true", help="give TRL liger-kernel too, on a GPU")
    parser.add_argument("--without-trl", action="store_true", help="time our step alone")
    options = {key: value for key, value in vars(parser.parse_args()).items() if value is not None}
    with exit_on_user_error(), tempfile.TemporaryDirectory() as scratch:
        for line in benchmark(Path(scratch), **options):
            print(line, flush=True)


def benchmark(
    folder: Path, parts: list[str], steps: int, no_warm_up: bool, without_trl: bool, **options: Any
) -> Iterator[str]:
    times_steps = bool({"step", "seen", "ablations"} & set(parts))
    if ("learning" in parts or (times_steps and not without_trl)) and not find_spec("trl"):
        raise UserError("TRL is not installed: install the `bench` extra, or pass --without-trl")
    import torch
    import transformers

    from vlm_rl.bench.sampling import compare_sampling
    from vlm_rl.bench.steps import compare_steps
    from vlm_rl.bench.workload import Workload
    from vlm_rl.testing.random_models import REAL_SHAPES, write_real_shape

    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
    options = {**DEFAULTS[device], **options}
    options.setdefault("trl_micro_batch", options["group_size"] if on_gpu else None)
    if options["groups"] * options["group_size"] % (options["trl_micro_batch"] or 1):
        raise UserError("--trl-micro-batch must divide --groups x --group-size")
    name = options["model"]
    if random_weights := name in REAL_SHAPES:
        options["model"] = str(write_real_shape(name, folder / "model"))
        name += " with random weights"
    work = Workload(**options, random_weights=random_weights, device=device, dtype=dtype)
    if parts != ["learning"]:
        hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
        yield f"{name}, {dtype}, {hardware}: {work.groups} groups of {work.group_size}"
    if times_steps:
        yield from compare_steps(work, parts, steps, not no_warm_up, not without_trl, folder)
    if "sampling" in parts:
        yield from compare_sampling(work, steps)
    if "learning" in parts:
        from vlm_rl.bench.learning import compare_learning

        yield from compare_learning(folder)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number of at least 1")
    return int(text)


if __name__ == "__main__":
    main()
