"""Where an evaluation is kept."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from vlm_rl.errors import UserError
from vlm_rl.tracking.console import results_table
from vlm_rl.tracking.episodes import step_file, step_files, write_thumbnails
from vlm_rl.tracking.files import write_json
from vlm_rl.tracking.provenance import check_run_format

if TYPE_CHECKING:
    from vlm_rl.evaluation import Evaluation


def write_episodes(folder: Path, step: int, name: str, evaluation: Evaluation, path: Path | None = None) -> None:
    """Into the run folder's `evaluations/`, unless `path` names another place. The control always goes there."""
    evaluation.episodes.write(path or step_file(folder / "evaluations", step, name), step)
    write_thumbnails(folder, evaluation.thumbnails)
    for set_name, other in evaluation.others.items():
        write_episodes(folder, step, f"{name}_set_{set_name}", other)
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
        model.compare_with_baseline(folder, baseline.results)
    write_json(folder / "eval.json", results)
    print(results_table(results, {"baseline": "baseline", "model": "model"}))
    print(f"Results are in {folder / 'eval.json'}")
