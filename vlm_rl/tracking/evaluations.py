"""An evaluation, and where it is kept."""

from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet as pq

from vlm_rl.errors import UserError
from vlm_rl.tracking.console import results_table
from vlm_rl.tracking.differences import COLUMNS, RowScores, differences, minus, row_scores
from vlm_rl.tracking.episodes import EpisodeTable, step_file, step_files, write_thumbnails
from vlm_rl.tracking.files import Record, write_json
from vlm_rl.tracking.provenance import check_run_format
from vlm_rl.tracking.verdict import verdict


@dataclass(slots=True)
class Evaluation:
    results: Record  # one model's object in eval.json
    episodes: EpisodeTable = field(default_factory=EpisodeTable)
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    control: "Evaluation | None" = None  # the same rows with their images shuffled

    def row_scores(self) -> RowScores:
        return row_scores(self.episodes.read(COLUMNS))


def compare_with_baseline(folder: Path, model: Evaluation, baseline: Record) -> None:
    """Add the paired gain to the model's results and verdict. The baseline's episodes are read from the folder."""

    def stored(name: str) -> RowScores:
        path = step_file(folder / "evaluations", 0, name)
        return row_scores(pq.ParquetFile(path).read(COLUMNS).to_pylist()) if path.exists() else {}

    gain = minus(model.row_scores(), stored("baseline"))
    blind_gain = minus(model.control.row_scores(), stored("baseline_shuffled_images")) if model.control else {}
    gains = differences(baseline=gain, gain_from_images=minus(gain, blind_gain))
    model.results["differences"] = model.results.get("differences", {}) | gains
    model.results["verdict"] = verdict(model.results, baseline)


def write_episodes(folder: Path, step: int, name: str, evaluation: Evaluation, path: Path | None = None) -> None:
    """Into the run folder's `evaluations/`, unless `path` names another place. The control always goes there."""
    evaluation.episodes.write(path or step_file(folder / "evaluations", step, name), step)
    write_thumbnails(folder, evaluation.thumbnails)
    if evaluation.control:
        write_episodes(folder, step, f"{name}_shuffled_images", evaluation.control)
    else:
        step_file(folder / "evaluations", step, f"{name}_shuffled_images").unlink(missing_ok=True)


def check_evaluation_folder(folder: Path) -> None:
    """Call before evaluating, so that no work is lost to a folder that `write_evaluation` would refuse."""
    check_run_format(folder)
    if (folder / "metrics.jsonl").exists():
        raise UserError(
            f"output_dir={folder} holds a training run, whose eval.json and episodes would be overwritten: "
            f"name another folder, such as output_dir={folder / 'eval'}"
        )


def write_evaluation(folder: Path, model: Evaluation, baseline: Evaluation | None) -> None:
    """The folder of `vlm_rl.eval`. It replaces an earlier evaluation there."""
    check_evaluation_folder(folder)
    for _, path in step_files(folder / "evaluations"):
        path.unlink()
    results = {"model": model.results}
    write_episodes(folder, 0, "model", model, step_file(folder / "episodes", 0))
    if baseline:
        results["baseline"] = baseline.results
        write_episodes(folder, 0, "baseline", baseline)
        compare_with_baseline(folder, model, baseline.results)
    write_json(folder / "eval.json", results)
    print(results_table(results, {"baseline": "baseline", "model": "model"}))
    print(f"Results are in {folder / 'eval.json'}")
