"""The rows that a model was trained on before this job, which are not held out from it."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from vlm_rl.data.dataset import Dataset
from vlm_rl.errors import UserError
from vlm_rl.evaluation.training_rows import ALWAYS_COMPARED
from vlm_rl.job.tasks import Tasks
from vlm_rl.models.trained import STATE_FILE
from vlm_rl.settings import DataSettings, Settings
from vlm_rl.settings.fields import validated
from vlm_rl.tracking.episodes import step_files
from vlm_rl.tracking.provenance import read_provenance
from vlm_rl.utils.collectives import shared_errors

log = logging.getLogger(__name__)

FINGERPRINT = "the fingerprint of data.train's content"  # in a checkpoint's identity


def leave_out_rows_of(checkpoint: Path, sets: Sequence[Dataset], settings: Settings, tasks: Tasks) -> None:
    try:
        with shared_errors():
            train, rows = _rows_trained_on(checkpoint, settings, tasks)
    except UserError as error:
        log.warning(f"The training data of {checkpoint} was not found, so its rows cannot be left out. {error}")
    else:
        tasks.find_training_rows(sets, train, rows)


def _rows_trained_on(checkpoint: Path, settings: Settings, tasks: Tasks) -> tuple[Dataset, Sequence[int]]:
    """Its data is looked for where its run had it, and then at this job's `data.train`, in case it has moved."""
    run, state = checkpoint.parent.parent, checkpoint / STATE_FILE
    then = _data_settings_of(run) or settings.data
    fingerprint = json.loads(state.read_bytes())["identity"].get(FINGERPRINT, "") if state.exists() else ""
    directory = Path(read_provenance(run).get("directory", ""))
    sources = then.train if isinstance(then.train, list) else [then.train]
    places = ([str(directory / str(one)) for one in sources], then.train, settings.data.train)
    for source in places:
        with suppress(UserError):
            # The questions are worded as this job words its own.
            own = replace(then, prompt_template=settings.data.prompt_template)
            train = Dataset(source, own, "data.train", tasks.videos, tasks.needs_prompts)
            if train.fingerprint().startswith(fingerprint):
                logged = len(train) > ALWAYS_COMPARED and _logged_rows(run)
                return train, logged or range(len(train))
    raise UserError(f"It was {then.train}: set data.train to where that is now.")


def _data_settings_of(run: Path) -> DataSettings | None:
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):  # a checkpoint may have been copied out of its run
        return validated(DataSettings, yaml.safe_load((run / "config.yaml").read_bytes())["data"], "data.")
    return None


def _logged_rows(run: Path) -> list[int]:
    files = (pq.read_table(path, columns=["index"]) for _, path in step_files(run / "episodes"))
    return sorted({index for table in files for index in table["index"].to_pylist()})
