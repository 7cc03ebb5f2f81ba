"""verl's data and reward, as our keys. The rows decide two things: the reward, and the number of steps."""

import os
import re
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from vlm_rl.from_verl.algorithm import Keys
from vlm_rl.from_verl.launch import VerlConfig

_GEO3K = "hiyouga/geometry3k"
_FUNCTION = "reward.custom_reward_function"


class Files(NamedTuple):
    paths: list[str]
    rows: int | None  # None: they cannot be read on this machine
    sources: set[str]


def located(verl: VerlConfig, path: str) -> str:
    """A relative path starts where the script has gone with `cd`."""
    there = verl.folder / path
    return str(there) if verl.folder.resolve() != verl.folder.cwd() and os.path.exists(there) else path


def files_of(verl: VerlConfig, key: str) -> Files:
    value = verl[key] or []
    paths = [located(verl, str(path)) for path in (value if isinstance(value, list) else [value])]
    rows, sources = 0, set()
    try:
        for path in paths:
            with open(os.path.expanduser(path), "rb") as stream, pq.ParquetFile(stream) as file:
                rows += file.metadata.num_rows
                sources |= set(map(str, file.read(["data_source"])["data_source"].unique().to_pylist()))
    except (OSError, KeyError, pa.ArrowException):
        return Files(paths, None, sources)
    return Files(paths, rows if paths else None, sources)


def data_keys(verl: VerlConfig, train: Files, val: Files) -> Keys:
    if not train.paths:
        verl.notes.append("No data.train_files is given. Set data.train when you run the recipe.")
    keys: Keys = {f"data.{name}": _one_or_all(files.paths) for name, files in (("train", train), ("val", val))}
    for key, usual in (("data.prompt_key", "prompt"), ("data.image_key", "images"), ("data.video_key", "videos")):
        if verl[key] != usual:  # the usual column is found, and unlike a named one it may be absent
            keys[key] = verl[key]
    if not (filters := verl["data.filter_overlong_prompts"]):
        verl.require("data.truncation", ["error"], "a prompt is never cut here: add data.filter_overlong_prompts=True")
    return keys | {"data.on_bad_row": "skip" if filters else "error"}


def _one_or_all(paths: list[str]) -> Any:
    return paths[0] if len(paths) == 1 else paths or None


def length_keys(verl: VerlConfig, train: Files) -> Keys:
    """verl drops the last, partial batch of each epoch, and stops at whichever of its two limits comes first."""
    limit, batch = verl["trainer.total_training_steps"], max(verl["data.train_batch_size"], 1)
    if train.rows is None and limit:
        return {"trainer.total_steps": limit}
    epochs = verl["trainer.total_epochs"]
    if train.rows is None:
        verl.notes.append(
            "The rows could not be counted, so the run may take up to one step per epoch more than verl, which drops "
            "each epoch's partial batch. Convert where the data is to get verl's number."
        )
        return {"trainer.epochs": epochs}
    if train.rows < batch:
        verl.refuse("data.train_batch_size", f"the data has only {train.rows} rows, so verl would take no step")
    steps = max(train.rows // batch, 1) * epochs
    if not limit or steps < limit:
        filtered = ", if no prompt is too long" * verl["data.filter_overlong_prompts"]
        verl.notes.append(f"With total_epochs={epochs}, verl takes {steps} steps on these {train.rows} rows{filtered}.")
    return {"trainer.total_steps": min(steps, limit or steps)}


def reward_keys(verl: VerlConfig, train: Files, val: Files, env: str | None) -> Keys:
    is_dapo = verl.choice("reward.reward_manager.name", {"naive": False, "batch": False, "prime": False, "dapo": True})
    keys = _overlong_penalty(verl) if is_dapo else {}
    if env:
        return keys | {"env": env}
    if path := verl[f"{_FUNCTION}.path"]:
        source = re.sub("^file://", "", path)
        source = source.removeprefix("pkg://").replace("/", ".") if "pkg://" in path else located(verl, source)
        part = {"_target_": f"{source}:{verl[f'{_FUNCTION}.name']}", **verl[f"{_FUNCTION}.reward_kwargs"]}
        for name in sorted(part.keys() & {"weight", "train_only", "processes"}):
            verl.refuse(f"{_FUNCTION}.reward_kwargs.{name}", "a reward part has a key of that name: rename yours")
        return keys | {"env": "custom"} | {f"env.rewards.score.{name}": value for name, value in part.items()}
    fix = f"add {_FUNCTION}.path=FILE.py, or choose one of our envs with --env NAME"
    if others := sorted((train.sources | val.sources) - {_GEO3K}):
        verl.refusals.append(f"data_source {', '.join(others[:5])}: we do not have verl's reward for it: {fix}")
    elif train.rows is None:
        where = ", ".join(train.paths) or "the data"
        unread = f"verl chooses the reward by data_source, which could not be read from {where}."
        if not (train.paths and all(re.search("(?i)geo(metry)?3k", path) for path in train.paths)):
            verl.notes.append(f"{unread} So the recipe has no reward: run it with env=NAME, or {fix}.")
            return keys | {"env": "custom"}
        verl.notes.append(f"{unread} The path suggests Geometry3K. If that is wrong, {fix}.")
    verl.notes.append("env=geo3k has verl's weights for accuracy and format, but its own grader in place of mathruler.")
    return keys | {"env": "geo3k"}


def _overlong_penalty(verl: VerlConfig) -> Keys:
    options, tokens = verl["reward.reward_kwargs"], verl["data.max_response_length"]
    if not options.get("overlong_buffer_cfg.enable"):
        return {}
    length, factor = options.get("overlong_buffer_cfg.len"), options.get("overlong_buffer_cfg.penalty_factor")
    if isinstance(length, int) and factor == 1 and options.get("max_resp_len") == tokens > 0:
        return {"algorithm.overlong_fraction": length / tokens}
    reason = f"it needs a len, a penalty_factor of 1, and max_resp_len={tokens}"
    verl.refuse("reward.reward_kwargs.overlong_buffer_cfg", reason)
    return {}
