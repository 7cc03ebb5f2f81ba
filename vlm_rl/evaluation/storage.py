"""Stores an evaluation in a run's folder, compared with the baseline that is stored there."""

from collections.abc import Collection
from itertools import chain
from pathlib import Path

from vlm_rl.errors import UserError
from vlm_rl.evaluation.result import Evaluation
from vlm_rl.evaluation.rows import ROW_COLUMNS, farthest_misses, rows_to_show
from vlm_rl.tracking.console import results_table
from vlm_rl.tracking.episodes import read_step, step_file, step_files, write_thumbnails
from vlm_rl.tracking.files import write_json
from vlm_rl.tracking.provenance import check_run_format
from vlm_rl.tracking.run_log import Log
from vlm_rl.utils.collectives import shared_errors


def record_evaluation(log: Log, step: int, name: str, evaluation: Evaluation) -> None:
    """An evaluation during training, named "baseline", "warm_start" or "model". Every rank calls this."""
    with shared_errors():
        if log.folder:
            write_episodes(log.folder, step, name, evaluation)
            if name != "baseline" and (baseline := log.evaluation_of("baseline")) is not None:
                warm_start = log.evaluation_of("warm_start") if evaluation.results.get("rl_steps") else None
                evaluation.compare_with(log.folder, baseline, warm_start)
        log.log_eval(step, name, evaluation.results)


def write_episodes(
    folder: Path, step: int, name: str, evaluation: Evaluation, path: Path | None = None, baseline: str = "baseline"
) -> None:
    """Into the run folder's `evaluations/`, unless `path` names another place. The control always goes there.

    The thumbnails are those of the rows that the report shows, so the `baseline` is written first.
    """
    stored = folder / "evaluations"
    evaluation.episodes.write(path or step_file(stored, step, name), step)
    before = read_step(step_file(stored, 0, baseline), ROW_COLUMNS)
    shown = set(rows_to_show(list(evaluation.episodes.read(ROW_COLUMNS)), before))
    infos = list(evaluation.episodes.read(["index", "info"]))
    shown |= {infos[place]["index"] for place in farthest_misses(infos)}
    _write_thumbnails_of(shown, evaluation, folder)
    for set_name, other in evaluation.others.items():
        write_episodes(folder, step, f"{name}_set_{set_name}", other, baseline=f"baseline_set_{set_name}")
    for kind in ("shuffled_images", "shuffled_frames"):
        if control := evaluation.controls.get(kind):
            control.episodes.write(step_file(stored, step, name, kind), step)
            _write_thumbnails_of(shown, control, folder)
        else:
            step_file(stored, step, name, kind).unlink(missing_ok=True)


def _write_thumbnails_of(rows: Collection[int], evaluation: Evaluation, folder: Path) -> None:
    episodes = evaluation.episodes.read(["index", "image_digests", "turn_image_digests"])
    digests = {d for e in episodes if e["index"] in rows for d in chain(e["image_digests"], *e["turn_image_digests"])}
    write_thumbnails(folder, {digest: evaluation.thumbnails[digest] for digest in digests & set(evaluation.thumbnails)})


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
    if baseline:
        results["baseline"] = baseline.results
        write_episodes(folder, 0, "baseline", baseline)
        model.compare_with(folder, baseline.results)
    write_episodes(folder, 0, "model", model, step_file(folder / "episodes", 0))
    write_json(folder / "eval.json", results)
    print(results_table(results, {"baseline": "baseline", "model": "model"}))
    print(f"Results are in {folder / 'eval.json'}")
