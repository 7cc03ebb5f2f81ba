"""A job's episodes as a DataFrame."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from vlm_rl.errors import UserError
from vlm_rl.report.runs import Run, is_run, reading
from vlm_rl.tracking.episodes import SCHEMA, step_files
from vlm_rl.tracking.metrics import PART_PREFIX

_JSON = ("ground_truth", "info")


def episodes_frame(folder: Path, evaluation: str | None, columns: Sequence[str] | None) -> pd.DataFrame:
    """JSON is parsed, and each reward part is a column. Tokens are left out, unless `columns` names them."""
    if not is_run(folder):
        raise UserError(f"{folder} holds no run or evaluation: name a folder that was a job's output_dir")
    if unknown := [name for name in columns or () if name not in SCHEMA.names]:
        raise UserError(f"episodes have no column {unknown[0]!r}: choose from {', '.join(SCHEMA.names)}")
    names = list(columns or (name for name in SCHEMA.names if not name.endswith(("token_ids", "logprobs"))))
    files: dict[str | None, list[Path]] = {None: [path for _, path in step_files(folder / "episodes")]}
    if Run.read(folder).is_evaluation:
        files["model"] = files[None]
    for _, path in step_files(folder / "evaluations"):
        files.setdefault(path.stem.split("_", 2)[2], []).append(path)
    if evaluation not in files:
        known = ", ".join(filter(None, files)) or "nothing, since it has not been evaluated"
        raise UserError(f"{folder} has no evaluation {evaluation!r}: choose from {known}")
    tables = [SCHEMA.empty_table().select(names)]
    for path in files[evaluation]:
        with reading(path):
            tables.append(pq.ParquetFile(path).read(names))  # an earlier release wrote fewer columns
    frame = pa.concat_tables(tables, promote_options="permissive").to_pandas()
    for name in set(_JSON) & set(names):
        frame[name] = frame[name].map(json.loads, na_action="ignore")
    if "reward_parts" in names:
        parts = pd.DataFrame(list(map(json.loads, frame.pop("reward_parts").fillna("{}"))))
        frame = frame.join(parts.add_prefix(PART_PREFIX))
    return frame
