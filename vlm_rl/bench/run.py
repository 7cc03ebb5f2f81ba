"""Runs the parts of the benchmark in order, each within its time limit."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import torch
import transformers

from vlm_rl.bench.ablations import ABLATIONS
from vlm_rl.bench.parts import DEFAULT_PARTS, DEFAULTS, PARTS
from vlm_rl.bench.results import Results
from vlm_rl.bench.sides import NO_VIEW, OURS, PLAIN, PLAIN_PATH, TRL, Side, SideFailed, SideProcess
from vlm_rl.bench.steps import Steps, report, take_turns
from vlm_rl.bench.workload import NEW, PROFILED, SEEN, WARM_UP, Workload
from vlm_rl.errors import UserError
from vlm_rl.testing.random_models import SHAPES, write_real_shape

_GPU_SECONDS = 465  # for the whole run
_CPU_SECONDS = 1800  # for each side of a part
_MIN_SECONDS = 30  # the time that a side needs to start and take one step


@dataclass
class Benchmark:
    folder: Path
    out: Results
    began: float  # on the monotonic clock
    load: Mapping[str, Any]  # the workload options that the user has set
    parts: list[str] | None = None
    steps: int = 3
    warm_up: bool = True
    with_baseline: bool = True
    against: Path | None = None
    profile: bool = False
    time_limit: float | None = None
    _baseline_steps: dict[str, Steps] = field(default_factory=dict)  # by part

    def run(self) -> None:
        transformers.logging.disable_progress_bar()
        self._device = device = "cuda" if torch.cuda.is_available() else "cpu"
        self._deadline = self.began + _GPU_SECONDS if device == "cuda" and not self.time_limit else math.inf
        parts, name = self.parts or DEFAULT_PARTS[device], self.load.get("model", DEFAULTS[device]["model"])
        if "learning" in parts and not find_spec("trl"):
            raise UserError("--parts learning needs TRL: install the `bench` extra")
        if self.load.get("baseline") == "unsloth" and not (find_spec("trl") and find_spec("unsloth")):
            raise UserError("--baseline unsloth needs TRL and Unsloth: install the `bench` extra, and `unsloth`")
        if self.against and not (self.against / "vlm_rl/bench").is_dir():
            raise UserError(f"--against {self.against} is not a checkout of vlm_rl: make one with `git worktree add`")
        names = {part: self.load.get("model") or PARTS[part].load.get("model", name) for part in parts}
        workloads = {part: self._workload(part, names[part]) for part in parts}
        hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        models = ", ".join(f"{one}{' with random weights' * (one in SHAPES)}" for one in dict.fromkeys(names.values()))
        self.out.say(f"{models}; {hardware}; {versions}")
        for part, work in workloads.items():
            self.out.part = part
            self.out.say(f"\n{part}: {PARTS[part].about}. {work.groups} groups of {work.group_size}, {work.dtype}")
            if self._deadline - monotonic() < _MIN_SECONDS:
                self.out.say(f"  no time is left: run it with --parts {part}")
            elif part in ("sampling", "learning"):
                self._relay(part, work)
            else:
                self._compare_steps(part, work)

    def _workload(self, part: str, name: str) -> Workload:
        on_gpu, random_weights = self._device == "cuda", name in SHAPES
        model = str(write_real_shape(name, self.folder / name)) if random_weights else name
        options = {"image_size": 512, **DEFAULTS[self._device], **PARTS[part].load, **self.load, "model": model}
        if (tokens := options.pop("image_tokens", 0)) and "image_size" not in self.load:
            options["image_size"] = _side_for(tokens, model)
        options.setdefault("trl_micro_batch", options["group_size"] if on_gpu else None)
        options.setdefault("gradient_checkpointing", on_gpu)  # with Adam, a 3B model leaves little room on 80 GB
        if options["groups"] * options["group_size"] % (options["trl_micro_batch"] or 1):
            raise UserError("--trl-micro-batch must divide --groups x --group-size")
        dtype = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
        profile = str(self.out.path.absolute().with_suffix(f".{part}.txt"))
        return Workload(**options, random_weights=random_weights, device=self._device, dtype=dtype, profile=profile)

    def _start(self, side: Side, work: Workload) -> SideProcess:
        seconds = self.time_limit or (PARTS[self.out.part].gpu_seconds if self._device == "cuda" else _CPU_SECONDS)
        work = replace(work, view="" if side == NO_VIEW else work.view, plain_path=side == PLAIN_PATH)
        return SideProcess(side, work, self.folder, seconds, self._deadline)

    def _baselines(self, part: str, work: Workload) -> list[Side]:
        """Return at most one side to compare with, because a third model might not fit in memory."""
        if work.view:
            return [NO_VIEW]
        if PARTS[part].beside_plain_path and self.with_baseline:
            return [PLAIN_PATH]
        if PARTS[part].has_baseline and self.with_baseline:  # TRL cannot be told each length, or be given video
            sides = TRL if find_spec("trl") and not (work.length_sigma or work.frames) else PLAIN
            return [sides.get(work.baseline, sides["images-once"])]
        return [Side(self.against.name, "ours", str(self.against))] if self.against and part != "ablations" else []

    def _compare_steps(self, part: str, work: Workload) -> None:
        sides = [OURS, *self._baselines(part, work)]
        repeats = PARTS[part].repeats
        first = [WARM_UP] if self.warm_up or repeats else []
        kinds = first + [SEEN if repeats else NEW] * (1 if part == "ablations" else self.steps)
        turns = [(side, kind) for kind in kinds for side in sides]
        turns += [(OURS, kind) for kind in (ABLATIONS if part == "ablations" else [PROFILED] * self.profile)]
        # Two models and their optimisers do not fit one GPU together, nor a laptop under a large load.
        is_apart = work.device == "cuda" or PARTS[part].is_large
        sessions = [[turn for turn in turns if turn[0] == side] for side in sides] if is_apart else [turns]
        results: Steps = dict(self._baseline_steps.get(repeats, {}))
        for session in sessions:
            results |= take_turns(work, session, self._start, self.out)
            for line in report(results):
                self.out.say(line)
        self._baseline_steps[part] = {turn: steps for turn, steps in results.items() if turn[0] != OURS}
        if (OURS, PROFILED) in results:
            self.out.say(f"The profile is in {work.profile}")

    def _relay(self, part: str, work: Workload) -> None:
        with closing(self._start(Side(part, part), replace(work, schedule=(NEW,) * self.steps))) as worker:
            try:
                while message := worker.receive():
                    self.out.say(message["line"])
            except SideFailed as error:
                self.out.failed(part, error)


def _side_for(tokens: int, model: str) -> int:
    """The width, in pixels, of a square image that the model reads as about that many tokens."""
    config = transformers.AutoConfig.from_pretrained(model)
    vision = config.vision_config
    merged = getattr(vision, "spatial_merge_size", None) or getattr(config, "scale_factor", 2)
    return math.isqrt(tokens) * vision.patch_size * merged
