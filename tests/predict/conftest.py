"""A trained run that has lost its code."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import noise
from tests.predict.files import NAMES, SECRET, write_lines
from vlm_rl import main
from vlm_rl.config import compose
from vlm_rl.export import export

RECIPE = """
defaults:
  - override /env: classify
  - override /algorithm: grpo
model: {max_pixels: 3136, device: cpu, lora: {rank: 2}}
env:
  labels: [red, blue]
  instruction: "One of {labels}."
  rewards: {mine: {_target_: "mine/reward.py:score", api_key: "${oc.env:MY_KEY}"}}
data: {train: train.jsonl, val: val.jsonl, system_prompt: 'Pay \\${5}.', prompt_template: mine/ask.jinja}
algorithm: {group_size: 2}
optim: {lr: 0.03}
sampling: {max_new_tokens: 4}
trainer: {total_steps: 3, sft_steps: 1, groups_per_batch: 2, eval_interval: 2, checkpoint_interval: 1}
eval: {constant_answers: 0, shuffled_images: false}
"""


@pytest.fixture(scope="session")
def home(tiny, tmp_path_factory):
    """A run with the user's own recipe, reward and template, which has moved, and whose sources are deleted."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("MY_KEY", SECRET)
        for folder in ("photos", "mine", "others"):
            Path(folder).mkdir()
        for split, folder, first in (("val", "photos", 0), ("train", "others", 10)):
            for number, name in enumerate(NAMES):
                noise(120, 90, first + number).save(f"{folder}/{name}")
            rows = [{"image": f"{folder}/{name}", "question": "Which colour?", "answer": "red"} for name in NAMES]
            write_lines(f"{split}.jsonl", rows)
        Path("mine/photos.yaml").write_text(RECIPE)
        Path("mine/ask.jinja").write_text("Look. {{ content }}\n")
        Path("mine/sibling.py").write_text("BASE = 7\n")
        reward = "from sibling import BASE\ndef score(reply, task, api_key): return sum(reply.token_ids) % BASE\n"
        Path("mine/reward.py").write_text(reward)
        main.train(compose(["+recipe=photos", f"model.path={tiny('qwen2_vl')}", f"output_dir={home}/first"], "mine"))
        Path("first").rename("run")
        shutil.rmtree("mine")
        export("run/checkpoints/step_2", "exported")
    return home
