"""Time GRPO steps against TRL, or else against plain transformers. On a GPU it ends within 8 minutes."""

import argparse
import tempfile
from pathlib import Path
from time import monotonic, strftime

from vlm_rl.bench.parts import BASELINES, DEFAULT_PARTS, DEFAULTS, PARTS
from vlm_rl.bench.results import Results
from vlm_rl.errors import UserError, exit_on_user_error


def main(arguments: list[str] | None = None) -> None:
    began = monotonic()
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.bench", description=__doc__, epilog=f"Defaults: {DEFAULTS}")
    about_parts = "; ".join(f"{name}: {part.about}" for name, part in PARTS.items()) + f" (default: {DEFAULT_PARTS})"
    parser.add_argument("--parts", nargs="+", choices=PARTS, metavar="PART", help=about_parts)
    parser.add_argument("--steps", type=_positive, default=3, help="timed steps of each kind (default: 3)")
    parser.add_argument("--no-warm-up", action="store_true", help="time each side's first step too")
    parser.add_argument("--without-trl", action="store_true", help="leave out the baseline")
    parser.add_argument("--against", type=Path, help="another checkout of vlm_rl, for the parts with no baseline")
    parser.add_argument("--time-limit", type=_positive, help="seconds for each side of a part; it lifts the 8 minutes")
    parser.add_argument("--output", type=Path, help="JSON Lines to add to (default: outputs/bench/TIME.jsonl)")
    parser.add_argument("--profile", action="store_true", help="write a profile of one more step beside the output")
    load = parser.add_argument_group("the workload, in every part", argument_default=argparse.SUPPRESS)
    load.add_argument("--model", help="a hub id, a folder, or a shape to fill with random weights, as qwen3-vl-4b")
    for name in ("--groups", "--group-size", "--new-tokens"):
        load.add_argument(name, type=_positive)
    load.add_argument("--train-vision", action="store_true", help="train the vision tower too")
    load.add_argument("--gradient-checkpointing", action=argparse.BooleanOptionalAction, help="default: on a GPU")
    load.add_argument("--image-size", type=_positive, help="width and height in pixels (default: 512)")
    load.add_argument("--pack-tokens", type=_positive, help="our backend.max_tokens_per_pack (default: 4096)")
    about_baselines = "; ".join(f"{name}: {about}" for name, about in BASELINES.items())
    load.add_argument("--baseline", choices=BASELINES, help=f"{about_baselines} (default: images-once)")
    load.add_argument("--trl-micro-batch", type=_positive, help="default: the whole batch on a CPU, a group on a GPU")
    load.add_argument("--trl-liger", action="store_true", help="give TRL liger-kernel too, on a GPU")
    options = vars(parser.parse_args(arguments))
    with exit_on_user_error(), tempfile.TemporaryDirectory() as scratch:
        from vlm_rl.bench.run import Benchmark

        out = Results(options.pop("output") or Path(strftime("outputs/bench/%Y-%m-%d_%H-%M-%S.jsonl")))
        plan = {key: options.pop(key) for key in ("parts", "steps", "time_limit", "profile")}
        plan |= {"warm_up": not options.pop("no_warm_up"), "with_baseline": not options.pop("without_trl")}
        against = options.pop("against")
        Benchmark(Path(scratch), out, began, options, against=against and against.resolve(), **plan).run()
        print(f"\nSaved in {out.path}")
        if out.failures:
            raise UserError(f"{out.failures} side(s) stopped early: see above")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number of at least 1")
    return int(text)


if __name__ == "__main__":
    main()
