"""Evaluate a model, a baseline or stored replies: python -m vlm_rl.eval +recipe=NAME [overrides]"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_rl.config import run_command, write_settings
from vlm_rl.config.validation import warn_of_one_process
from vlm_rl.errors import UserError
from vlm_rl.settings import Settings
from vlm_rl.utils.disk import locked

if TYPE_CHECKING:
    from vlm_rl.data.dataset import Dataset
    from vlm_rl.evaluation import Evaluation
    from vlm_rl.job.tasks import Tasks


def evaluate(settings: Settings) -> float | None:
    """Evaluate on `data.val`, into `settings.output_dir`. Returns the mean reward."""
    if settings.eval.replies and settings.eval.baseline not in (None, "none"):
        raise UserError("eval.replies is scored with no model loaded: leave out eval.baseline")
    if settings.eval.replies and settings.data.val_sets:
        raise UserError("eval.replies are replies to the rows of data.val alone: leave out data.val_sets")
    if settings.eval.num_episodes == 0 and not settings.eval.replies:
        raise UserError("eval.num_episodes=0 switches evaluation off: give a count, or -1 for every row")
    warn_of_one_process(settings)

    from vlm_rl.job.tasks import TaskCheck, Tasks
    from vlm_rl.report import refresh
    from vlm_rl.tracking import check_evaluation_folder, write_evaluation, write_provenance
    from vlm_rl.tracking.user_code import keep_code

    assert settings.output_dir
    folder = Path(settings.output_dir)
    with locked(folder):
        check_evaluation_folder(folder)
        tasks = Tasks(settings)
        dataset = tasks.open("val")
        if settings.eval.replies:
            _introduce_model(settings, tasks)
            model = tasks.evaluator(dataset, TaskCheck(tasks.envs)).score_replies(settings.eval.replies)
            baseline, origin = None, {"replies": settings.eval.replies}
        else:
            model, baseline, origin = _evaluate_models(settings, tasks, dataset)
        write_settings(settings, folder)
        keep_code(settings, folder)
        write_provenance(folder, origin, {dataset.key: tasks.provenance_of(dataset)})
        write_evaluation(folder, model, baseline)
        if page := refresh(folder):
            print(f"The report is {page}")
    return model.results["reward"]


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
    limits = replace(settings.model, min_pixels=source.min_pixels, max_pixels=source.max_pixels)
    if settings.eval.baseline not in (None, "none"):
        loaders.append(
            build.open_for_sampling(replace(limits, path=str(settings.eval.baseline), revision=None), "eval.baseline")
        )
    elif settings.eval.baseline is None and (loader.checkpoint or loader.adapter):
        loaders.append(build.open_for_sampling(replace(limits, path=source.base, revision=source.revision)))
    for one in loaders:
        for own in (dataset, *tasks.val_sets.values()):
            build.checked_sampler(settings, tasks, own, one)

    views = build.ViewLoader(settings, loader.family) if settings.algorithm.teacher else None
    teacher = views.load(build.TEACHER) if views else None

    def run(one: build.ModelLoader) -> Evaluation:
        evaluator = build.build_evaluator(tasks, dataset, one)
        with build.sampling_engine(one, settings) as (policy, engine):
            return build.build_evaluate(settings, tasks, evaluator, policy, engine, teacher)(with_control=one is loader)

    model, *baselines = map(run, loaders)
    return model, next(iter(baselines), None), {"path": settings.model.path, **asdict(source)}


if __name__ == "__main__":
    run_command(evaluate, __doc__)
