"""Evaluate a model, a baseline or stored replies: python -m vlm_rl.eval +recipe=NAME [overrides]"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_rl.config import choices_of, run_command, without_synthetic_val, write_settings
from vlm_rl.errors import UserError
from vlm_rl.job.launch import launch_in_folder
from vlm_rl.models.trained import EXPORT_FILE
from vlm_rl.settings import Settings
from vlm_rl.settings.backend import BackendSettings
from vlm_rl.utils.collectives import rank

if TYPE_CHECKING:
    from vlm_rl.data.dataset import Dataset
    from vlm_rl.evaluation import Evaluation
    from vlm_rl.job.tasks import Tasks
    from vlm_rl.models.loading import ModelLoader


def evaluate(settings: Settings) -> float | None:
    """Evaluate on `data.val`, into `settings.output_dir`. Returns the mean reward."""
    if settings.eval.replies and settings.eval.baseline not in (None, "none"):
        raise UserError("eval.replies is scored with no model loaded: leave out eval.baseline")
    if settings.eval.replies and settings.data.val_sets:
        raise UserError("eval.replies are replies to the rows of data.val alone: leave out data.val_sets")
    if settings.eval.num_episodes == 0 and not settings.eval.replies:
        raise UserError("eval.num_episodes=0 switches evaluation off: give a count, or -1 for every row")
    # No backend is built, so its settings must not start a process group.
    job = partial(_evaluate_on_rank, backend=settings.backend)
    return launch_in_folder(
        job, replace(settings, data=without_synthetic_val(settings).data, backend=BackendSettings())
    )


def _evaluate_on_rank(settings: Settings, backend: BackendSettings) -> float | None:
    from vlm_rl.evaluation.storage import check_evaluation_folder, write_evaluation
    from vlm_rl.job.scoring import scoring_record
    from vlm_rl.job.tasks import TaskCheck, Tasks
    from vlm_rl.report import refresh
    from vlm_rl.tracking import write_provenance
    from vlm_rl.tracking.history import score_of
    from vlm_rl.tracking.user_code import keep_code

    settings, folder = replace(settings, backend=backend), Path(str(settings.output_dir))
    check_evaluation_folder(folder)
    tasks = Tasks(settings)
    dataset = tasks.open("val")
    if settings.eval.replies:
        _introduce_model(settings, tasks)
        model = tasks.evaluator(dataset, TaskCheck(tasks.envs)).score_replies(settings.eval.replies)
        baseline, origin = None, {"replies": settings.eval.replies}
    else:
        model, baseline, origin = _evaluate_models(settings, tasks, dataset)
    if rank():
        return None
    write_settings(settings, folder)
    kept = keep_code(settings, folder)
    sets = [dataset, *tasks.val_sets.values()]
    data = {one.key: tasks.provenance_of(one) for one in sets}
    write_provenance(folder, origin, data, scoring=scoring_record(settings, tasks, sets, origin), user_code=kept)
    write_evaluation(folder, model, baseline)
    if page := refresh(folder):
        print(f"The report is {page}")
    return score_of(model.results)


def _introduce_model(settings: Settings, tasks: Tasks) -> None:
    """To an env that reads replies in the model's own terms. No weights are loaded."""
    from vlm_rl.envs.model_aware import ModelAwareEnv, introduce

    if any(isinstance(env, ModelAwareEnv) and env.needs_viewer for env in tasks.envs.values()):
        from vlm_rl.job.build import open_for_sampling

        introduce(tasks.envs.values(), open_for_sampling(settings.model).family)


def _evaluate_models(
    settings: Settings, tasks: Tasks, dataset: Dataset
) -> tuple[Evaluation, Evaluation | None, dict[str, Any]]:
    from vlm_rl.job import build

    loader = build.open_for_sampling(settings.model)
    source, loaders = loader.source, [loader]
    if settings.eval.baseline not in (None, "none"):
        other = replace(settings.model, path=str(settings.eval.baseline), revision=None)
        loaders.append(build.open_for_sampling(other, "eval.baseline", like=loader))
    elif settings.eval.baseline is None and (loader.checkpoint or loader.adapter):
        base = replace(settings.model, path=source.base, revision=source.revision, quantization=source.quantization)
        loaders.append(build.open_for_sampling(base, like=loader))
    for one in loaders:
        for own in (dataset, *tasks.val_sets.values()):
            build.checked_data_sampler(settings, tasks, own, one)

    _leave_out_training_rows(settings, tasks, (dataset, *tasks.val_sets.values()), loader)
    views = build.ViewLoader(settings, loader) if settings.algorithm.teacher else None
    teacher = views.load(build.TEACHER) if views else None

    def run(one: build.ModelLoader) -> Evaluation:
        evaluator = build.build_evaluator(tasks, dataset, one)
        with build.sampling_engine(one, settings) as (policy, engine):
            return build.build_evaluate(settings, tasks, evaluator, policy, engine, teacher)(one is loader)

    model, *baselines = map(run, loaders)
    return model, next(iter(baselines), None), {"path": settings.model.path, **loader.source.as_json()}


def _leave_out_training_rows(settings: Settings, tasks: Tasks, sets: Sequence[Dataset], loader: ModelLoader) -> None:
    """A checkpoint's run knows its training data. For an export or an adapter, the user may name it."""
    from vlm_rl.checkpoint.pruning import origin_of
    from vlm_rl.data.dataset import Dataset
    from vlm_rl.job.trained_rows import leave_out_rows_of

    is_trained = loader.adapter or (Path(settings.model.path).expanduser() / EXPORT_FILE).is_file()
    if loader.checkpoint:
        leave_out_rows_of(Path(origin_of(loader.checkpoint)), sets, settings, tasks)
    elif is_trained and settings.data.train and choices_of(settings).covers("data.train"):
        train = Dataset(settings.data.train, settings.data, "data.train", tasks.videos, tasks.needs_prompts)
        tasks.find_training_rows(sets, train, range(len(train)))


if __name__ == "__main__":
    from vlm_rl import eval as command  # by its real name, so that it can be passed on to its ranks

    run_command(command.evaluate, __doc__)
