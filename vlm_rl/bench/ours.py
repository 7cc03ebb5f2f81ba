"""Our side: the real trainer, with its data loading and logging."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any

from vlm_rl.bench.ablations import ABLATIONS
from vlm_rl.bench.limit import needed_flops
from vlm_rl.bench.workload import NEW, QUESTION, SEEN, Workload
from vlm_rl.config import compose
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.job.build import build_trainer
from vlm_rl.job.tasks import Tasks
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.policy import FastPolicy
from vlm_rl.settings import Settings
from vlm_rl.tracking import RunLog
from vlm_rl.types import Group, Metrics


class _Done(Exception):
    """Ends the run before it saves."""


def settings_for(work: Workload) -> Settings:
    settings = compose(
        [
            "env=custom",
            "+env.rewards.bench._target_=vlm_rl.bench.workload.our_reward",
            "algorithm=grpo",
            "algorithm.kl_coef=0",
            "data.shuffle=false",
            f"seed={work.seed}",
            f"algorithm.group_size={work.group_size}",
            f"trainer.groups_per_batch={work.groups}",
            f"trainer.total_steps={len(work.schedule) + 1}",
            f"sampling.max_new_tokens={work.new_tokens}",
            f"backend.max_tokens_per_pack={work.pack_tokens}",
            f"optim.lr={work.learning_rate}",
            f"model.device={work.device}",
            f"model.dtype={work.dtype}",
            f"model.max_pixels={work.max_pixels}",
            f"model.freeze_vision={not work.train_vision}",
        ]
    )
    settings.model.path = work.model
    return settings


def loader_for(work: Workload, settings: Settings) -> ModelLoader:
    class Loader(ModelLoader):
        def load_model(self, merge_lora: bool = True) -> tuple[Any, dict]:
            return work.load_model(), {}

    loader = Loader(settings.model)
    loader.family.stop_ids = frozenset()  # every reply runs to the limit
    return loader


def run(work: Workload, folder: Path, ready: Callable[[], None], step_done: Callable[[Metrics], None]) -> None:
    settings, rows = settings_for(work), work.rows()
    settings.output_dir, settings.data.train = str(folder), str(folder / "train.parquet")
    records = (
        {
            "data_source": "bench",
            "prompt": user_prompt(QUESTION, 1),
            "images": [image],
            "ability": "",
            "reward_model": {"style": "rule", "ground_truth": label},
            "extra_info": {"index": index},
        }
        for index, (image, label) in enumerate(rows)
    )
    write_parquet(records, folder / "train.parquet")
    tasks = Tasks(settings)
    trainer = build_trainer(settings, tasks, tasks.open("train"), None, loader_for(work, settings))
    policy, limits = trainer.backend.policy, {}
    if isinstance(policy, FastPolicy) and not work.learnable:
        limits = needed_flops(policy, work, rows[0][0])

    class Log(RunLog):
        def log_step(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
            super().log_step(step, groups, metrics)
            episodes = [episode for group in groups for episode in group.episodes]
            seen = {
                "prompt_tokens": fmean(len(group.prompt) for group in groups),
                "reply_tokens": fmean(len(episode.reply_token_ids) for episode in episodes),
                "reward/mean": fmean(episode.reward or 0.0 for episode in episodes),
            }
            step_done({**metrics, **seen, **limits.get(SEEN if work.schedule[step - 1] == SEEN else NEW, {})})
            turned_off.close()
            if step == len(work.schedule):
                raise _Done
            if work.schedule[step] in ABLATIONS:
                turned_off.enter_context(ABLATIONS[work.schedule[step]](trainer))

    quiet = redirect_stderr(StringIO())  # no progress bar
    with suppress(_Done), ExitStack() as turned_off, quiet, Log(folder, settings.trainer.total_steps, 0) as log:
        ready()
        trainer.run(log)
