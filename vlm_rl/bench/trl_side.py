"""TRL's side of the benchmark: GRPOTrainer, with the options that would slow it down turned off."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from vlm_rl.bench.images_once import encode_images_once
from vlm_rl.bench.limit import easyr1_counts
from vlm_rl.bench.plain_side import load_baseline_model
from vlm_rl.bench.workload import QUESTION, Workload, placeholder_ids, prompt_text, score
from vlm_rl.types import Metrics


def run(
    work: Workload,
    folder: Path,
    ready: Callable[[], None],
    step_done: Callable[[Metrics], None],
    speed_up: Callable[[Any], object] = encode_images_once,
) -> None:
    model, processor, rows = load_baseline_model(work, speed_up), work.load_processor(), work.rows()
    prompt_ids = processor(text=[prompt_text(processor)], images=[[rows[0][0]]])["input_ids"][0]
    metrics: Metrics = {"prompt_tokens": len(prompt_ids)}

    def reward(completion_ids: list[list[int]], label: list[str], **_: Any) -> list[float]:
        rewards = [score(ids[0], one) for ids, one in zip(completion_ids, label, strict=True)]
        metrics.update({"reply_tokens": fmean(map(len, completion_ids)), "reward/mean": fmean(rewards)})
        lengths = [len(prompt_ids) + len(ids) for ids in completion_ids]
        metrics.update(easyr1_counts(model.config.get_text_config(), lengths))
        return rewards

    generate, kinds = model.generate, iter(work.schedule)

    def generate_to_length(*arguments: Any, **keywords: Any) -> Any:
        length = max(work.reply_lengths(next(kinds)))  # a warm-up is short
        return generate(*arguments, **keywords, min_new_tokens=length, max_new_tokens=length)

    model.generate = generate_to_length

    class Report(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ready()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_done(dict(metrics))

    episodes = work.groups * work.group_size
    micro_batch = work.trl_micro_batch or episodes
    config = GRPOConfig(
        output_dir=str(folder),
        seed=work.seed,
        use_cpu=work.device == "cpu",
        bf16=work.dtype == "bfloat16",
        gradient_checkpointing=work.gradient_checkpointing,
        use_liger_kernel=work.trl_liger,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=episodes // micro_batch,
        num_generations=work.group_size,
        max_completion_length=work.new_tokens,
        generation_kwargs={"suppress_tokens": placeholder_ids(model.config)},
        beta=0.0,
        learning_rate=work.learning_rate,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        max_steps=len(work.schedule),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompt = [{"role": "user", "content": QUESTION}]
    dataset = Dataset.from_list([{"prompt": prompt, "image": image, "label": label} for image, label in rows])
    trainer = GRPOTrainer(model, reward, config, dataset, processing_class=processor, callbacks=[Report()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
