"""Writes released_runs.zip with the released code itself: python tests/compat/make_released_runs.py

Each run stops early. `expected.json` holds the episodes of the same run left to reach its end.
"""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pyarrow.parquet as pq

HERE = Path(__file__).parent
MADE_IN = Path("/tmp/vlm_rl_released")  # the runs record absolute paths
STEPS = 8
COLUMNS = ["step", "slot", "index", "sample", "reply_token_ids", "reward"]
# commit: the step that it stops at, and its own overrides
RUNS = {
    "0a3f7df": (6, ["algorithm=grpo", "trainer.checkpoint_interval=1"]),
    "3a01650": (2, ["algorithm=ppo", "algorithm.kl_coef=0.1", "curriculum=adaptive", "nproc=2"]),
}
REWARD = "def even(reply, task):\n    return float(reply.token_ids[0] % 2 == 0)\n"
INPUTS = """
from pathlib import Path
from PIL import Image
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.models.random_models import write_tiny_model

write_tiny_model("qwen2_vl", Path("model"))
rows = [
    {
        "data_source": "x",
        "prompt": user_prompt("Which?", 1),
        "images": [{"path": "missing.png"} if n == 4 else Image.new("RGB", (56, 56), (25 * n, 0, 99))],
        "ability": "",
        "reward_model": {"style": "rule", "ground_truth": "a"},
        "extra_info": {"index": n},
    }
    for n in range(10)
]
write_parquet(rows, "rows.parquet")
"""


def overrides(root, commit):
    return [
        "env=custom",
        f"+env.rewards.even._target_={root}/reward.py:even",
        f"model.path={root}/model",
        "model.device=cpu",
        "model.lora.rank=1",
        "model.lora.target_modules=[q_proj]",
        f"data.train={root}/rows.parquet",
        f"data.val={root}/rows.parquet",
        "data.on_bad_row=skip",
        "eval.num_episodes=3",
        "trainer.groups_per_batch=3",
        "sampling.max_new_tokens=3",
        "optim.lr=1e-2",
        *RUNS[commit][1],
        "algorithm.group_size=4",
    ]


def python(commit, *arguments):
    environment = os.environ | {"PYTHONPATH": str(MADE_IN / "code" / commit)}
    subprocess.run(["python", *arguments], cwd=MADE_IN, env=environment, check=True)


def main():
    for commit in RUNS:
        (code := MADE_IN / "code" / commit).mkdir(parents=True)
        subprocess.run(f"git archive {commit} | tar -x -C {code}", shell=True, cwd=HERE.parents[1], check=True)
    python("3a01650", "-c", INPUTS)
    (MADE_IN / "reward.py").write_text(REWARD)
    expected = {}
    for commit, (stop, _) in RUNS.items():
        for steps, folder in ((stop, commit), (STEPS, f"code/unbroken_{commit}")):
            where = [f"trainer.total_steps={steps}", f"output_dir={MADE_IN / folder}"]
            python(commit, "-m", "vlm_rl.main", *overrides(MADE_IN, commit), *where)
        expected[commit] = pq.read_table(MADE_IN / folder / "episodes", columns=COLUMNS).to_pylist()
        provenance = MADE_IN / commit / "provenance.json"  # without the paths of the machine that made it
        provenance.write_text(json.dumps(json.loads(provenance.read_text()) | {"command": [], "platform": ""}))
    (MADE_IN / "expected.json").write_text(json.dumps(expected))
    with zipfile.ZipFile(HERE / "released_runs.zip", "w", zipfile.ZIP_LZMA) as archive:
        for path in sorted(MADE_IN.rglob("*")):
            name = path.relative_to(MADE_IN)
            if path.is_file() and not {"code", "tensorboard", "report.html", "__pycache__"} & set(name.parts):
                archive.write(path, name)
    shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main()
