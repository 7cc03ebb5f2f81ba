"""Train: python -m vlm_rl.main +recipe=NAME [overrides] [--multirun]"""

import gc
import json
import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from vlm_rl.config import (
    choices_of,
    note_changed_settings,
    refuse_to_replace,
    resume_command,
    run_command,
    without_synthetic_val,
    write_settings,
)
from vlm_rl.config.resuming import as_it_began, run_to_resume
from vlm_rl.config.stored import stored_values
from vlm_rl.config.validation import validate_training
from vlm_rl.errors import UserError
from vlm_rl.job.launch import count_ranks, is_first_process, launch_in_folder
from vlm_rl.job.precision import check_installed, check_training
from vlm_rl.job.steps import announce_steps, with_steps
from vlm_rl.models.trained import checkpoints_in
from vlm_rl.report import refresh
from vlm_rl.settings import Settings
from vlm_rl.utils.collectives import broadcast, rank
from vlm_rl.utils.secrets import remember_secrets

log = logging.getLogger("vlm_rl.main")


def train(settings: Settings) -> float | None:
    """Run a whole training job in `settings.output_dir`.

    Returns the last step's validation reward, or the final training reward if nothing is evaluated.
    """
    remember_secrets(asdict(settings))
    settings = without_synthetic_val(as_it_began(settings))
    validate_training(settings)
    if keys := [key for key, value in asdict(settings.check).items() if value]:
        raise UserError(f"check.{keys[0]} is for `python -m vlm_rl.check`: run that, or remove it")
    if not settings.output_dir:
        raise UserError("output_dir is not set: name the run's folder")
    if settings.about:
        log.info(settings.about)
    if not settings.data.train:  # said here, since starting ranks takes torch
        raise UserError("data.train is not set: give data.train=FILE.parquet, or choose a +recipe (--help lists them)")
    settings.backend.check_ranks(ranks := count_ranks(settings))
    check_training(settings, ranks, settings.model.dtype)
    check_installed(settings)
    gc.collect()  # an earlier job of a sweep may have left its model in a reference cycle
    folder = Path(settings.output_dir)
    try:
        return launch_in_folder(partial(run_rank, go_on=resume_command(folder)), settings)
    except BaseException:
        if is_first_process() and (folder / "report.html").exists():  # it says "running" while the folder is held
            refresh(folder)
        raise


def run_rank(settings: Settings, go_on: str | None = None) -> float | None:
    """One rank's part of the job. `go_on` is the command that resumes it."""
    # Imported late, and torch last, so that each mistake is reported as early as it can be.
    from vlm_rl.checkpoint.best import best_step
    from vlm_rl.checkpoint.pruning import keep_weights, start_of
    from vlm_rl.config.prompting import write_prompting
    from vlm_rl.job.scoring import scoring_record
    from vlm_rl.job.tasks import Tasks
    from vlm_rl.tracking import Log, RunLog, check_run_format, write_provenance
    from vlm_rl.tracking.history import changed_keys, training_seconds
    from vlm_rl.tracking.user_code import keep_code

    folder, chosen = Path(str(settings.output_dir)), choices_of(settings).as_record()
    check_run_format(folder)
    if not checkpoints_in(folder):
        refuse_to_replace(settings, folder)
    tasks = Tasks(settings)
    train_set = tasks.open("train")
    val_set = tasks.open("val") if settings.eval.num_episodes else None
    held_out = [] if val_set is None else [val_set, *tasks.val_sets.values()]
    began = stored_values(run) if (run := run_to_resume(settings)) else {}
    settings = with_steps(settings, len(train_set), began.get("trainer", {}))
    announce_steps(settings)
    total_steps = settings.trainer.total_steps

    from vlm_rl.job.build import build_trainer, open_model

    loader = open_model(replace(settings.model, path=start_of(folder, settings.model.path)))
    trainer = build_trainer(settings, tasks, train_set, val_set, loader)
    if trainer.is_finished(training_seconds(folder, trainer.step)) and broadcast((folder / "summary.json").exists()):
        key = "trainer.epochs" if settings.trainer.epochs else "trainer.total_steps"
        key = key if trainer.step == total_steps else "trainer.max_minutes"
        log.warning(f"{folder} has finished its {trainer.step} steps: raise {key}, or change output_dir")
        return _objective(folder)
    if rank():
        trainer.run(Log())
        return None
    if trainer.resumed:
        note_changed_settings(settings, folder, trainer.step)
    if loader.checkpoint:
        keep_weights(folder, loader.checkpoint)
    write_settings(settings, folder)
    kept = keep_code(settings, folder, trainer.step)
    write_prompting(settings, tasks, train_set, kept, folder)
    data = {dataset.key: tasks.provenance_of(dataset) for dataset in (train_set, *held_out)}
    scoring = scoring_record(settings, tasks, held_out, source := loader.source.as_json())
    changed = changed_keys(folder, scoring) if trainer.resumed else []
    model = {"path": settings.model.path, **source}
    write_provenance(folder, model, data, chosen=chosen, scoring=scoring, user_code=kept)
    if go_on:
        log.info(f"To resume after an interruption: {go_on}")
    report = partial(refresh, folder)
    with RunLog(folder, total_steps, trainer.step, len(tasks.envs) > 1, settings, report, report) as run_log:
        run_log.note_rescoring(changed)
        trainer.run(run_log)
        run_log.finish(best_step(folder))
    return _objective(folder)


def _objective(folder: Path) -> float | None:
    """What a sweeper compares."""
    from vlm_rl.tracking.history import score_of

    if (folder / "eval.json").exists() and (results := json.loads((folder / "eval.json").read_bytes()).get("model")):
        return score_of(results)
    return json.loads((folder / "summary.json").read_bytes())["final_reward"]


if __name__ == "__main__":
    from vlm_rl import main  # by its real name, so that a launcher's job can pass it on to its ranks

    run_command(main.train, __doc__)
