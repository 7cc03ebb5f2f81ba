"""Checks of the settings' combinations, each with its fix. The ranges and choices are in the fields' annotations."""

import logging
import math

from vlm_rl.config.choices import choices_of
from vlm_rl.errors import refuse_any
from vlm_rl.settings import LoraSettings, OptimSettings, Settings

log = logging.getLogger(__name__)


def validate(settings: Settings) -> None:
    for section in ("algorithm", "curriculum", "backend", "rollout", "eval", "sample", "tracking"):
        getattr(settings, section).validate()
    model, optim = settings.model, settings.optim
    trains_vision = not model.freeze_vision or model.train_projector
    refuse_any(
        (
            model.train_projector and not model.freeze_vision,
            "model.train_projector trains the projector under a frozen tower: set model.freeze_vision=true, "
            "or leave it out to train both",
        ),
        (
            not model.lora.rank and model.lora != LoraSettings(),
            "model.lora has options set, but model.lora.rank=0 switches it off: set a rank, such as 16",
        ),
        (
            model.lora.vision and model.freeze_vision,
            "model.lora.vision trains the tower: set model.freeze_vision=false",
        ),
        (
            bool(model.vision_cache_dir) and trains_vision,
            "model.vision_cache_dir keeps features of a frozen tower and projector: freeze both, or set it to null",
        ),
        (
            (model.min_pixels or 0) > (model.max_pixels or math.inf),
            "model.min_pixels is above model.max_pixels: lower it",
        ),
        (
            len(optim.betas) != 2 or not all(0 <= beta < 1 for beta in optim.betas),
            "optim.betas takes two numbers from 0 to below 1, as in optim.betas=[0.9,0.999]",
        ),
        (
            optim.min_lr_ratio > 0 and optim.schedule == "constant",
            "optim.min_lr_ratio is where a schedule ends: set optim.schedule=cosine or linear",
        ),
        (
            optim.critic_lr != OptimSettings().critic_lr
            and not (settings.algorithm.has_critic or settings.algorithm.has_own_advantage),
            f"optim.critic_lr would be ignored, because {settings.algorithm.name} has no critic: remove it",
        ),
        (
            settings.trainer.keep_checkpoints < 1 and settings.trainer.keep_checkpoints != -1,
            "trainer.keep_checkpoints takes a number from 1 up, or -1 to keep them all",
        ),
        (
            settings.algorithm.mini_batches > settings.trainer.groups_per_batch,
            "a mini-batch is whole groups: lower algorithm.mini_batches, or raise trainer.groups_per_batch",
        ),
        (
            settings.rollout.name == "sglang" and len(settings.sampling.stop) > 32,
            "SGLang takes at most 32 strings in sampling.stop: remove some",
        ),
        (
            settings.rollout.name == "vllm" and (settings.sampling.top_k > 0 or settings.sampling.top_p < 1),
            "vLLM has no log-probs from before top-k and top-p, so the importance ratio would be wrong: "
            "set sampling.top_k=0 sampling.top_p=1, or rollout=sglang",
        ),
        (
            settings.rollout.name == "vllm"
            and any(0 < one < 0.01 or one > 2 for one in (settings.sampling.temperature, settings.eval.temperature)),
            "vLLM takes a temperature of 0, or from 0.01 to 2: change sampling.temperature or eval.temperature",
        ),
        ("" in settings.sampling.stop, "sampling.stop holds an empty string, which would end every reply: remove it"),
    )
    for name, env in settings.eval.envs.items():
        key = f"eval.envs.{name}"
        refuse_any(
            (name not in settings.data.val_sets, f"{key} has no rows to score: add +data.val_sets.{name}=SOURCE"),
            (not isinstance(env, dict) or "mix" in env, f"{key} must be one env, as in +{key}=vqa"),
        )


def validate_training(settings: Settings) -> None:
    refuse_any(
        (
            settings.rollout.max_staleness > 0 and settings.algorithm.name == "sft",
            "algorithm=sft samples nothing, so there is nothing to overlap: set rollout.max_staleness=0",
        ),
        (
            settings.optim.sft_lr is not None
            and not (settings.trainer.sft_steps or settings.algorithm.name == "sft")
            and choices_of(settings).covers("optim.sft_lr"),
            "optim.sft_lr would be ignored, because no step is supervised: set trainer.sft_steps, or remove it",
        ),
        (settings.sampling.temperature == 0, "sampling.temperature=0 explores nothing: train with a value above 0"),
        (
            bool(settings.eval.baseline or settings.eval.replies),
            "eval.baseline and eval.replies are for `python -m vlm_rl.eval`; "
            "in training, the baseline is the model before the first step",
        ),
        (
            settings.trainer.eval_interval > 0 and settings.eval.num_episodes == 0,
            "eval.num_episodes=0 switches evaluation off: set trainer.eval_interval=0 too",
        ),
        (
            bool(settings.data.val_sets) and settings.eval.num_episodes == 0,
            "eval.num_episodes=0 switches evaluation off: leave out data.val_sets",
        ),
    )
    gamma, tokens = settings.algorithm.gamma, settings.sampling.max_new_tokens
    if gamma is not None and not settings.algorithm.has_own_advantage and gamma**tokens < 0.01:
        log.warning(f"algorithm.gamma={gamma} makes the reward vanish over {tokens} tokens: use algorithm=ppo_long")


def warn_of_one_process(settings: Settings) -> None:
    if settings.nproc > 1:
        log.warning(f"nproc={settings.nproc} is for training, eval and predict: this command runs in one process")
