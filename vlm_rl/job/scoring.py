"""The record of what decides the model's input and the meaning of a score. Two scores compare only if it agrees."""

import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlm_rl.data.dataset import Dataset
from vlm_rl.job.tasks import Tasks
from vlm_rl.settings import Settings
from vlm_rl.tracking.files import Record, plain
from vlm_rl.tracking.user_code import code_digest
from vlm_rl.utils.disk import checksum
from vlm_rl.utils.nested import leaves
from vlm_rl.utils.secrets import without_secrets

# By a key's last name. Any key that is not listed counts, so a new one is safe by default.
_CHANGE_NO_SCORE = {
    "data": ("train", "val", "val_sets", "shuffle", "balance_by", "check_rows"),  # the rows count by their content
    "env": ("concurrency", "processes", "call_timeout", "default_data"),
    "eval": ("baseline", "replies"),
    "sampling": ("temperature", "top_p", "top_k"),  # evaluation has its own
}
_NOT_OF_THE_INPUT = ("path", "replies", "base", "revision", "lora", "continues_adapter", "saw_video")


def scoring_record(settings: Settings, tasks: Tasks, sets: Iterable[Dataset], source: Mapping[str, Any]) -> Record:
    """By config key. `sets` are those that are evaluated, and `source` describes the model."""
    values = asdict(settings)
    record = leaves({"model": source}, skip=_NOT_OF_THE_INPUT)
    for section, skipped in _CHANGE_NO_SCORE.items():
        record |= leaves({section: values[section]}, skip=skipped)
    record["sampling.keep_images"] = record.pop("model.keep_images", None)  # it may be the checkpoint's
    record |= {"env.code": code_digest(settings.env, settings.eval.envs), "eval.seed": settings.eval.seed or 0}
    for key, value in list(record.items()):  # such as a prompt template, or a reward's rubric
        if isinstance(value, str) and os.path.isfile(path := os.path.expanduser(value)):
            record[key] = f"{checksum(Path(path)):08x}"
    if settings.algorithm.teacher:  # the distance to it is measured on sampled replies
        record |= {
            "algorithm.teacher": settings.algorithm.teacher,
            "sampling.temperature": settings.sampling.temperature,
        }
    for dataset in sets:
        record[f"{dataset.key}.fingerprint"] = tasks.provenance_of(dataset)["fingerprint"]
        if repeated := tasks.training_rows.get(dataset.key):
            record[f"{dataset.key}.training_rows"] = f"{zlib.crc32(str(sorted(repeated)).encode()):08x}"
    return without_secrets(plain({key: value for key, value in record.items() if value is not None}))
