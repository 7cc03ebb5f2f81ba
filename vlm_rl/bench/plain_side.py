"""The baseline that needs no TRL: a GRPO step in plain transformers, with `generate` and padded rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from vlm_rl.bench.images_once import encode_images_once
from vlm_rl.bench.limit import easyr1_counts
from vlm_rl.bench.ours import settings_for
from vlm_rl.bench.workload import QUESTION, Workload, score
from vlm_rl.errors import UserError
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.ops import onednn
from vlm_rl.models.parts import vision_parameters
from vlm_rl.types import Message, Metrics, Video


def load_baseline_model(work: Workload, speed_up: Callable[[Any], object] = encode_images_once) -> Any:
    model = work.load_model()
    for parameter in vision_parameters(model).values():
        parameter.requires_grad_(work.train_vision)
    if onednn.is_faster():  # both sides get the same matrix library
        onednn.use_for_linear_layers(model)
    if work.baseline != "stock":
        speed_up(model)
    return model


def padded_inputs(model: Any, family: ModelFamily, images: Sequence[Image | Video], copies: int) -> dict[str, Tensor]:
    """Build the processor's output by hand, because Qwen's needs torchvision. Each image is prepared once."""
    prompts = [family.render((Message("user", (image, QUESTION)),)).token_ids for image in images]
    width = max(map(len, prompts))
    rows = [(width - len(prompt), prompt) for prompt in prompts for _ in range(copies)]
    inputs = {
        "input_ids": torch.tensor([[family.end_of_turn_id] * padding + list(prompt) for padding, prompt in rows]),
        "attention_mask": torch.tensor([[0] * padding + [1] * len(prompt) for padding, prompt in rows]),
    }
    pixels = [_pixels(family, image) for image in images]
    for key in pixels[0].keys() & {"pixel_values", "image_grid_thw"}:
        inputs[key] = torch.cat([part for one in pixels for part in [one[key].to(model.device)] * copies])
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == family.image_token_id).int()
    return {key: value.to(model.device) for key, value in inputs.items()}


def _pixels(family: ModelFamily, shown: Image | Video) -> Any:
    if not isinstance(shown, Video):
        return family.image_processor(images=[[shown]], return_tensors="pt")
    if family.files.config.model_type != "smolvlm":
        raise UserError("the plain side reads video for SmolVLM2 alone: add --without-trl, or leave out --model")
    return family.image_processor(images=[list(shown.frames)], do_image_splitting=False, return_tensors="pt")


def generate(
    model: Any, family: ModelFamily, inputs: dict[str, Tensor], lengths: Sequence[int], copies: int = 1
) -> Tensor:
    """A finished row stays in the batch until the longest row ends, as is usual in `generate`."""
    model.generation_config = GenerationConfig(pad_token_id=family.end_of_turn_id)  # with no stop token
    width = inputs["input_ids"].shape[1]
    ends = width + torch.tensor(lengths, device=model.device)
    output = model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        num_return_sequences=copies,
        max_new_tokens=max(lengths),
        suppress_tokens=family.placeholder_ids,
        stopping_criteria=StoppingCriteriaList([lambda tokens, *_, **__: tokens.shape[1] >= ends]),
    )
    return output[:, width:]


def run(work: Workload, folder: Path, ready: Callable[[], None], step_done: Callable[[Metrics], None]) -> None:
    model, family, rows = load_baseline_model(work), ModelLoader(settings_for(work).model).family, work.rows()
    if work.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # or a frozen tower would go backward too
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, size = torch.optim.AdamW(trained, work.learning_rate, weight_decay=0, fused=True), work.group_size
    ready()
    for step, kind in enumerate(work.schedule):
        stills, labels = zip(*rows[step * work.groups :][: work.groups], strict=True)
        images = [Video.of(work.clip(still), 1.0) if work.frames else still for still in stills]
        lengths, start = work.reply_lengths(kind), perf_counter()
        inputs = padded_inputs(model, family, images, size)
        prompts = inputs["attention_mask"].sum(1).tolist()
        replies = generate(model.eval(), family, inputs, lengths)
        rewards = [score(token, labels[row // size]) for row, token in enumerate(replies[:, 0].tolist())]
        sampled = perf_counter()
        for group, image in enumerate(images):  # one micro-batch per group
            own = slice(group * size, (group + 1) * size)
            inputs = padded_inputs(model, family, [image], size)
            (_loss(model.train(), inputs, replies[own], lengths[own], rewards[own]) / len(images)).backward()
        float(torch.nn.utils.clip_grad_norm_(trained, 1.0))
        optimizer.step()
        optimizer.zero_grad()
        step_done(
            {"time/rollout": sampled - start, "time/update": perf_counter() - sampled, "reward/mean": fmean(rewards)}
            | {"prompt_tokens": fmean(prompts), "reply_tokens": fmean(lengths)}
            | easyr1_counts(family.text_config, list(map(sum, zip(prompts, lengths, strict=True))))
        )


def _loss(model: Any, inputs: dict[str, Tensor], replies: Tensor, lengths: list[int], rewards: list[float]) -> Tensor:
    """The update is on-policy, so the ratio is 1 and nothing is clipped."""
    replies = replies[:, : max(lengths)]
    mask = (torch.arange(replies.shape[1]) < torch.tensor(lengths)[:, None]).to(replies.device)
    added = {"input_ids": replies, "attention_mask": mask, "mm_token_type_ids": torch.zeros_like(mask)}
    inputs = {key: torch.cat([value, added[key]], 1) if key in added else value for key, value in inputs.items()}
    logits = model(**inputs, use_cache=False, logits_to_keep=replies.shape[1] + 1).logits[:, :-1]
    logprobs = logits.log_softmax(-1).gather(2, replies[..., None])[..., 0].float()
    reward = torch.tensor(rewards, device=replies.device)
    advantages = (reward - reward.mean()) / (reward.std() + 1e-6)
    ratio = (logprobs - logprobs.detach()).exp()
    return -((ratio * mask).sum(1) / mask.sum(1) * advantages).mean()
