"""Find problems before training: python -m vlm_rl.check +recipe=NAME [overrides]

+check.gpu_memory_gb=24 plans for GPUs of that size, on any machine. +check.step=true takes one real step.
+check.signal=true samples replies, and says whether RL has anything to learn from.
"""

import logging
from dataclasses import replace

from vlm_rl.config import without_synthetic_val
from vlm_rl.config.validation import validate_training
from vlm_rl.errors import BadRow, UserError
from vlm_rl.job.launch import count_ranks
from vlm_rl.job.precision import as_opened, check_installed, check_training
from vlm_rl.settings import Settings

log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Print a report on the data and the memory. Raise `UserError` if training would fail or could learn nothing."""
    settings = without_synthetic_val(settings)
    validate_training(settings)
    if settings.check.signal_rows and not settings.check.signal:
        raise UserError("check.signal_rows would be ignored: add +check.signal=true, or remove it")
    ranks = count_ranks(settings)
    settings.backend.check_ranks(ranks)
    check_training(settings, ranks, settings.model.dtype)
    try:
        settings.rollout.check_installed()
        check_installed(settings)
    except UserError as error:  # the job may be meant for another machine
        log.warning(f"Warning: training cannot start on this machine: {error}")

    from vlm_rl.data.sources import SYNTHETIC_SCHEME
    from vlm_rl.job.tasks import Tasks

    tasks = Tasks(settings)
    datasets = []
    if settings.data.train or settings.check.step or settings.check.signal or not settings.check.gpu_memory_gb:
        with_val = settings.eval.num_episodes or (settings.data.val and SYNTHETIC_SCHEME not in str(settings.data.val))
        datasets = [tasks.open(split) for split in (("train", "val") if with_val else ("train",))]
        datasets += tasks.val_sets.values()

    from vlm_rl.check.hardware import report_memory
    from vlm_rl.check.survey import Survey
    from vlm_rl.check.worst_case import longest_episode
    from vlm_rl.job.build import load_hooks, open_model
    from vlm_rl.models.loading import ModelLoader

    # The user may plan for GPUs that this machine does not have.
    here = replace(settings, model=replace(settings.model, device="cpu")) if settings.check.gpu_memory_gb else settings
    loader = open_model(settings.model) if here is settings else ModelLoader(here.model)
    settings = as_opened(settings, loader.source)
    check_training(settings, ranks, loader.dtype)
    if settings.backend.name == "megatron":
        from vlm_rl.backends.megatron import check_model

        check_model(loader.family, settings)
    algorithm, views, _ = load_hooks(here, loader, len(tasks.envs) > 1)
    faults, surveys = [], []
    for dataset in datasets:
        surveys.append(survey := Survey(settings, tasks, dataset, loader))
        survey.read_rows()
        print(f"\n{survey.describe()}\n", flush=True)
        faults += survey.faults()
    if faults:
        raise BadRow("\n".join(faults))
    longest = [task for survey in surveys for task in survey.longest_tasks()]
    episode = longest_episode(settings, loader.family, tasks.all_envs, longest, sum(map(len, datasets)))
    report_memory(settings, loader, episode, ranks, views.models.values())
    if settings.check.step:
        from vlm_rl.check.step import try_worst_step

        # An evaluation batch has as many rows as a training batch has replies.
        rows = surveys[0].longest_rows(settings.trainer.groups_per_batch * settings.algorithm.group_size)
        print(try_worst_step(settings, rows), flush=True)
    if settings.check.signal:
        from vlm_rl.check.signal import describe_signal, sample_groups

        groups = sample_groups(here, tasks, datasets[0], algorithm)
        print(f"\n{describe_signal(groups, settings.trainer.sft_steps)}\n")
    print("The config and the data are ready to train." if datasets else "Set data.train to check your data too.")
