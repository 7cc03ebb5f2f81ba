"""Run folders written by hand, for shapes and sizes that training would take too long to reach."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from vlm_rl.tracking.episodes import SCHEMA, step_file


def episode(index=0, reply="yes", reward=1.0, **columns):
    return {
        "slot": index,
        "index": index,
        "env": "vqa",
        "prompt": "<image>Is it?",
        "ground_truth": '"yes"',
        "reply": reply,
        "reward": reward,
        "reward_parts": json.dumps({"accuracy": reward}),
        "info": "{}",
        "stop_reason": "done",
        "scripted": False,
        "image_digests": [f"picture{index}"],
        "turn_observations": [""],
        "turn_image_digests": [[]],
        "turn_replies": [reply],
        "turn_rewards": [reward],
    } | columns


def write_episodes(path, episodes):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(episodes, SCHEMA), path)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_pictures(folder, digests, side=32):
    """Noise, which JPEG compresses least."""
    (folder / "thumbnails").mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for digest in digests:
        pixels = random.integers(0, 256, (side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "thumbnails" / f"{digest}.jpg")


def write_run(folder, metrics, config=None, finished=True, **results):
    """`results` are the evaluations: `baseline`, `warm_start` after trainer.sft_steps, and `model` at the end."""
    folder.mkdir(parents=True)
    (folder / "provenance.json").write_text('{"format": 1}')
    (folder / "config.yaml").write_text(yaml.safe_dump({"trainer": {"total_steps": 3}, **(config or {})}))
    write_lines(folder / "metrics.jsonl", [{"step": step, **record} for step, record in enumerate(metrics, 1)])
    steps = {"baseline": 0, "warm_start": (config or {}).get("trainer", {}).get("sft_steps"), "model": len(metrics)}
    history = [{"step": steps[name], "name": name, "results": own} for name, own in results.items()]
    write_lines(folder / "evaluations.jsonl", history)
    if finished:
        (folder / "summary.json").write_text(json.dumps({"total_steps": len(metrics), "final_reward": 0.5}))
    return folder


def write_warm_started(folder, rl_steps=2, algorithm="grpo", **results):
    """Two supervised steps of 30 seconds and 7 tokens, then RL steps of 60 seconds and 10 tokens."""
    supervised = {"loss/sft": 2.0, "time/step": 30.0, "episodes/count": 1, "episodes/scripted": 1, "episodes/tokens": 7}
    rl = {"reward/mean": 0.5, "time/step": 60.0, "episodes/count": 2, "episodes/scripted": 0, "reply/tokens_mean": 5.0}
    config = {"algorithm": {"name": algorithm}, "trainer": {"sft_steps": 2, "total_steps": 2 + rl_steps}}
    write_run(folder, [supervised, supervised | {"loss/sft": 1.0}] + [rl] * rl_steps, config, **results)
    for step in (1, 2):
        demonstration = episode(reply="demonstrated", scripted=True, advantage=1.0)
        write_episodes(step_file(folder / "episodes", step), [demonstration])
    return folder


def write_sweep_file(folder, overrides, subdir="${hydra.job.num}", params=None):
    sweeper = {"_target_": "hydra._internal.core_plugins.basic_sweeper.BasicSweeper", "params": params}
    hydra = {"sweep": {"subdir": subdir}, "sweeper": sweeper, "overrides": {"task": overrides}}
    (folder / "multirun.yaml").write_text(yaml.safe_dump({"hydra": hydra}))


def write_long_run(folder, steps=10_000):
    """Long replies full of markup, large thumbnails, a thousand categories, and a file for every step."""
    random = np.random.default_rng(0)
    keys = ["reward/mean", "policy/entropy", "loss/kl", "reply/tokens_mean", "time/rollout", "time/update"]
    keys += ["reward/location", "env/accuracy", *(f"env/figure_{number}" for number in range(32))]
    metrics = [
        dict(zip(keys, values, strict=True)) | {"curriculum/stage": place // 2500, "episodes/count": 128}
        for place, values in enumerate(random.random((steps, len(keys))).tolist())
    ]
    categories = {f"kind {number}": {"reward": 0.5, "episodes": 2} for number in range(1000)}
    results = {"reward": 0.5, "episodes": 2000, "within_25km": 0.1, "within_750km": 0.4, "by_category": categories}
    write_run(folder, metrics, baseline=results, model=results)

    def episodes(indices):
        for index in indices:
            guess, truth = random.uniform(-60, 60, (2, 2)).tolist()
            info = json.dumps({"_guess_position": guess, "_truth_position": truth, "distance_km": 1.0})
            yield episode(index, "<think>地図</think> " * 60, info=info, category=f"kind {index % 1000}")

    write_episodes(first := step_file(folder / "episodes", 1), list(episodes(sorted([*range(16)] * 8))))
    for step in range(2, steps + 1):
        os.link(first, step_file(folder / "episodes", step))
    write_episodes(step_file(folder / "evaluations", 0, "baseline"), list(episodes(range(2000))))
    write_episodes(step_file(folder / "evaluations", steps, "model"), list(episodes(range(2000))))
    write_pictures(folder, [f"picture{index}" for index in range(0, 2000, 8)], side=256)
    return folder


def data_of(page):
    """What the page's scripts are given."""
    return json.loads(page.read_text("utf-8").partition('id="data">')[2].partition("</script>")[0])


def html_of(page):
    """The page's markup, without its scripts."""
    return page.read_text("utf-8").partition("<script")[0]
