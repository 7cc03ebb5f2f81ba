"""Find trouble before training: python -m vlm_rl.check +recipe=NAME [overrides] [+check.step=true]"""

import logging

from vlm_rl.config.validation import validate_training
from vlm_rl.errors import BadRow, UserError
from vlm_rl.job.launch import count_ranks
from vlm_rl.settings import Settings

log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Print what training would meet. Raises `UserError` for whatever would stop it or leave it nothing to learn."""
    validate_training(settings)
    ranks = count_ranks(settings)
    settings.backend.check_ranks(ranks)
    try:
        settings.rollout.check_installed()
    except UserError as error:  # the job may be meant for another machine
        log.warning(f"Warning: training cannot start on this machine: {error}")

    from vlm_rl.data.sources import DRAWN
    from vlm_rl.job.tasks import Tasks

    tasks = Tasks(settings)
    with_val = settings.eval.num_episodes or (settings.data.val and DRAWN not in str(settings.data.val))
    datasets = [tasks.open(split) for split in (("train", "val") if with_val else ("train",))]
    datasets += tasks.val_sets.values()

    from vlm_rl.check.hardware import describe_memory
    from vlm_rl.check.survey import Survey
    from vlm_rl.job.build import load_hooks, open_model

    loader = open_model(settings.model)
    if settings.backend.name == "megatron":
        from vlm_rl.backends.megatron import check_model

        check_model(loader.family, settings)
    _, views, _ = load_hooks(settings, loader, len(tasks.envs) > 1)
    print(describe_memory(loader, settings, ranks, views.models.values()), flush=True)
    faults, surveys = [], []
    for dataset in datasets:
        surveys.append(survey := Survey(settings, tasks, dataset, loader))
        survey.read_rows()
        print(f"\n{survey.describe()}\n", flush=True)
        faults += survey.faults()
    if faults:
        raise BadRow("\n".join(faults))
    if settings.check.step:
        from vlm_rl.check.step import try_worst_step

        print(try_worst_step(settings, surveys[0].longest_rows(settings.trainer.groups_per_batch)), flush=True)
    print("The config and the data are ready to train.")
