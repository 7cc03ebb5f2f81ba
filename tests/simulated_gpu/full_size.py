"""Full-size recipes on the simulated GPU, shapes only, as the first rank of their jobs, beside `vlm_rl.check`'s plan.

    python -m tests.simulated_gpu.full_size [CASE ...]           # all cases, if none is named
    python -m tests.simulated_gpu.full_size --save [CASE ...]    # also update peaks.json, which the tests read
    python -m tests.simulated_gpu.full_size --real CASE          # on a real GPU, with random weights

Each takes the step of `+check.step=true`, with images as large as the model takes and every reply at its limit.
"""

import argparse
import copy
import io
import json
import resource
import tempfile
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from tests.simulated_gpu import state
from vlm_rl.check.plan import PHASES, Plan
from vlm_rl.check.plan.job import Job
from vlm_rl.check.step import take_worst_step
from vlm_rl.check.worst_case import EpisodeSize, longest_episode
from vlm_rl.config import compose
from vlm_rl.data.writer import write_parquet
from vlm_rl.job.build import task_check
from vlm_rl.job.tasks import Tasks
from vlm_rl.models.loading import ModelLoader
from vlm_rl.testing.random_models import SHAPE_OF, write_real_shape
from vlm_rl.types import Task

GIB = 1 << 30
PEAKS_FILE = Path(__file__).with_name("peaks.json")
USABLE_GIB = {16: 14.5, 24: 23.6, 80: 79.2, 141: 139.8}  # what torch reports for a T4, an RTX 4090, an H100 and an H200
_ROWS = 8
_IMAGE_SIZE, _SQUARE_SIZE, _FRAME_SIZE = (1280, 1024), (1024, 1024), (448, 448)  # 980 and 1,024 of Qwen3's tokens


class Case(NamedTuple):
    recipe: str
    gpus: int
    gb: int
    overrides: str = ""

    @property
    def is_t4(self):
        return self.gb == 16


# Their long episodes fill the engine's cache with a few groups. Further ones would only take minutes.
_FEWER_GROUPS = {
    "extract_grpo_qwen3vl_4b": "trainer.groups_per_batch=8 eval.num_episodes=40",
    "ocr_grpo_qwen3vl_4b": "trainer.groups_per_batch=8 eval.num_episodes=40",
    "grounding_grpo_qwen3vl_4b": "trainer.groups_per_batch=5 eval.num_episodes=40",
    "miniwob_grpo_qwen3vl_4b": "trainer.groups_per_batch=3 eval.num_episodes=24 env.browsers=1",
    "zoom_grpo_qwen3vl_4b": "trainer.groups_per_batch=3 eval.num_episodes=24",
}
# Each recipe, on the hardware that the docs name.
RECIPES = {
    recipe: Case(recipe, gpus, gb, _FEWER_GROUPS.get(recipe, ""))
    for (gpus, gb), recipes in {
        (1, 16): "extract_grpo_qwen3vl_8b_16gb",
        (1, 24): """caption_grpo_qwen3vl_4b classify_grpo_qwen3vl_4b geospot_ppo_qwen3vl_4b_lora
            grounding_grpo_qwen3vl_4b nlvr2_grpo_qwen3vl_4b video_grpo_qwen3vl_4b vqa_grpo_gemma3_4b
            vqa_grpo_internvl3_2b vqa_grpo_qwen35_4b vqa_grpo_qwen3vl_4b zoom_grpo_qwen3vl_4b
            extract_grpo_qwen3vl_4b ocr_grpo_qwen3vl_4b miniwob_grpo_qwen3vl_4b""",
        (2, 80): "geospot_ppo_qwen3vl_4b",
        (4, 80): "geospot_ppo_qwen2vl_7b vqa_grpo_qwen35_35b_a3b",
        (8, 80): "geo3k_grpo_qwen25vl_7b geo3k_grpo_qwen3vl_4b geospot_ppo_qwen3vl_32b_lora_megatron",
        (32, 80): "geo3k_grpo_qwen3vl_30b_a3b_megatron geo3k_grpo_qwen3vl_32b_megatron",
    }.items()
    for recipe in recipes.split()
}
_VQA, _FULL = "vqa_grpo_qwen3vl_4b", "model.lora.rank=0"
_32B = "model.path=Qwen/Qwen3-VL-32B-Instruct rollout=sglang rollout.tensor_parallel=4"
_FEW = "trainer.groups_per_batch=8 eval.num_episodes=8 trainer.eval_interval=0"
# Other layouts that the docs give, and settings that move the peak elsewhere.
VARIANTS = {
    "4b_lora": Case(_VQA, 1, 80, _FEW),
    "3b_full": Case(_VQA, 1, 80, f"{_FEW} {_FULL} model=qwen25vl_3b algorithm.kl_coef=0"),
    "3b_full_8bit": Case(_VQA, 1, 80, f"{_FEW} {_FULL} model=qwen25vl_3b algorithm.kl_coef=0 optim.name=adamw_8bit"),
    "4b_offload": Case(_VQA, 1, 24, f"{_FEW} {_FULL} backend.cpu_offload=true model.vision_cache_mb=128"),
    "4b_lora_no_checkpointing": Case(_VQA, 1, 80, f"{_FEW} backend.gradient_checkpointing=false"),
    "2b_tower_no_checkpointing": Case(
        _VQA,
        1,
        80,
        f"{_FEW} {_FULL} model.path=Qwen/Qwen3-VL-2B-Instruct model.freeze_vision=false "
        "backend.gradient_checkpointing=false",
    ),
    "32b_full_16": Case(_VQA, 16, 80, f"{_32B} {_FULL} rollout.memory_fraction=0.4 trainer.groups_per_batch=128"),
    "35b_embedded": Case("vqa_grpo_qwen35_35b_a3b", 1, 141, "rollout=embedded rollout.tensor_parallel=1"),
    "32b_lora_4": Case(_VQA, 4, 80, _32B),
}
CASES = RECIPES | VARIANTS


def settings_for(case, folder):
    """With the published model's shapes in place of the model."""
    words = [f"+recipe={case.recipe}", f"nproc={case.gpus}", *case.overrides.split(), f"output_dir={folder}/run"]
    settings = compose(words)
    shape = SHAPE_OF[settings.model.path]
    settings.model.path = str(Path(folder, shape))
    if not Path(folder, shape).exists():
        write_real_shape(shape, Path(folder, shape))
    return settings


def measure(case, folder, real=False):
    """The worst episode, and the peak of each phase in GiB."""
    settings = settings_for(case, folder)
    size = _SQUARE_SIZE if case.is_t4 else _IMAGE_SIZE
    settings.data.train = settings.data.val = str(_write_rows(case.recipe.partition("_")[0], Path(folder), size))
    settings.data.check_rows = 1
    Path(settings.output_dir).mkdir(exist_ok=True)
    if not real:
        from tests.simulated_gpu.first_rank import as_first_rank
        from tests.simulated_gpu.install import install

        resource.setrlimit(resource.RLIMIT_DATA, (8 * GIB, 8 * GIB))  # a tensor that is real by mistake must fail
        install(values=False, gpus=8, total_memory=int(USABLE_GIB[case.gb] * GIB), card="T4" if case.is_t4 else "H100")
    loader, tasks = ModelLoader(settings.model), Tasks(settings)
    task_check(tasks, loader)
    rows, [name] = tasks.open("train"), tasks.envs
    episode = longest_episode(settings, loader.family, tasks.envs, [Task(rows.row(0), name)])
    with patch.object(ModelLoader, "load_model", _random_model) if real else as_first_rank(settings):
        step = take_worst_step(settings, loader, [(index, name) for index in range(len(rows))])
    assert not state.refusals and not step.record.errors, (state.refusals, step.record.errors)
    peaks = {phase: round(step.allocated[phase] / GIB, 2) for phase in PHASES}
    return {"episode": asdict(episode), "peaks": peaks} | ({"reserved": round(step.peak / GIB, 2)} if real else {})


def plan_for(case, folder, episode):
    """`vlm_rl.check`'s, for the episode that `measure` has found."""
    settings = settings_for(case, folder)
    family, gpu_bytes = ModelLoader(settings.model).family, int(USABLE_GIB[case.gb] * GIB)
    dtype = "float16" if case.is_t4 else "bfloat16"
    return Plan(Job(settings, family, dtype, EpisodeSize(**episode), case.gpus, gpu_bytes))


def simulate(case, folder):
    """In a process of its own, so that nothing is left from the case before."""
    from tests.simulated_gpu.tiny_jobs import simulated_process

    with simulated_process(initializer=None) as process:
        return process.submit(measure, case, folder).result()


def _random_model(loader, merge_lora=True):
    with torch.device("cpu" if loader.quantization else loader.device):
        config = copy.deepcopy(loader.family.files.config)
        return AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, loader.dtype)), {}


def _write_rows(env, folder, size):
    """The env's synthetic rows. Each image is made large, and different from all others."""

    def stored(image, size, *marks):
        image = image.convert("RGB").resize(size, Image.Resampling.NEAREST)
        image.paste(tuple(4 * mark for mark in (*marks, 0)), (0, 0, 64, 64))
        image.save(file := io.BytesIO(), "JPEG")
        return {"bytes": file.getvalue(), "path": None}

    def enlarged(number, row):
        row = row | {"images": [stored(image, size, number, place) for place, image in enumerate(row["images"])]}
        for video in row.get("videos", ()):
            video["video"] = [stored(video["video"][0], _FRAME_SIZE, number, place) for place in range(32)]
        return row

    if not (path := folder / f"{env}_{size[0]}.parquet").exists():
        rows = import_module(f"vlm_rl.envs.{env.replace('miniwob', 'gym')}.drawn").draw("train", _ROWS)
        write_parquet([enlarged(*pair) for pair in enumerate(rows)], path)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"among: {', '.join(CASES)}")
    parser.add_argument("--real", action="store_true", help="run one single-GPU case on this machine's GPU")
    parser.add_argument("--save", action="store_true", help="update peaks.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}")
    if arguments.real and (arguments.save or [CASES[name].gpus for name in arguments.cases] != [1]):
        parser.error("--real takes one case that has one GPU, and saves nothing")
    if arguments.real and not torch.cuda.is_available():
        parser.error("--real needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases or CASES:
            found = measure(CASES[name], folder, real=True) if arguments.real else simulate(CASES[name], folder)
            saved = json.loads(PEAKS_FILE.read_text())
            rows = {"real": found, "simulated": saved[name]} if arguments.real else {"simulated": found}
            planned = plan_for(CASES[name], folder, found["episode"]).peaks
            rows["planned"] = {"peaks": {phase: planned[phase] / GIB for phase in PHASES}}
            print(f"{name}, peak GiB of live tensors:")
            for source, row in rows.items():
                print(f"  {source:<10}", *(f"{phase} {size:6.2f} " for phase, size in row["peaks"].items()), flush=True)
            if arguments.real:
                print(f"  The allocator reserved up to {found['reserved']:.2f} GiB on {torch.cuda.get_device_name()}.")
            if arguments.save:
                lines = (f'"{key}": {json.dumps(row)}' for key, row in sorted((saved | {name: found}).items()))
                PEAKS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
