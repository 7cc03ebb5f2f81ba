"""A row as the model reads it, so that a wrong column or template is seen before any training."""

from itertools import groupby

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.stepping import reset_env
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.tracking.console import printable
from vlm_rl.types import PromptFrames, Task

_PROMPT_CHARACTERS = 2000


def describe_prompt(env: BaseEnv, task: Task, family: ModelFamily) -> str:
    prompt = family.render(reset_env(env, task)[1])
    decode, text = family.chat.tokenizer.decode, ""
    for is_image, run in groupby(prompt.token_ids, family.placeholder_ids.__contains__):
        ids = list(run)
        text += f"[{len(ids)} x {decode(ids[:1])}]" if is_image else decode(ids)
    if len(text) > _PROMPT_CHARACTERS:
        text = f"{text[: _PROMPT_CHARACTERS // 2]} [...] {text[-_PROMPT_CHARACTERS // 2 :]}"
    stills = [one for one in prompt.images if not isinstance(one, PromptFrames)]
    images = "".join(f"; a {one.image.width} x {one.image.height} image is {one.num_tokens}" for one in stills)
    for video in task.row.videos:
        images += f"; a video of {video.info.seconds:.1f} s is shown as {len(video.frames)} frames"
    lines = "".join(f"\n    | {line}" for line in text.split("\n"))
    label = f"\n    its label: {task.row.ground_truth!r:.200}" * (task.row.ground_truth is not None)
    return printable(f"  row {task.row.index} as the model reads it ({len(prompt)} tokens{images}):{lines}{label}")
