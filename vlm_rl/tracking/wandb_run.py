"""Weights & Biases' view of the logs."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_rl.errors import UserError
from vlm_rl.tracking.views import Sample, scalars
from vlm_rl.utils.disk import replacing


class WandbRun:
    """Give it the run's past first: it passes on the steps that W&B lacks, and no others.

    Online, the server says how far it has got. Offline, the earlier attempt's folder is dropped and written again.
    """

    def __init__(self, folder: Path, config: Mapping[str, Any], resumed: bool) -> None:
        id_file, settings = folder / "wandb" / "run_id", config["tracking"]
        if settings["wandb_mode"] == "offline":  # wandb would still send its own crash reports
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if not (resumed and id_file.exists()):
            with replacing(id_file) as partial:
                partial.write_text(secrets.token_hex(6))
        for earlier in id_file.parent.glob("offline-run-*"):
            shutil.rmtree(earlier)
        try:
            self._run = wandb.init(
                project=settings["wandb_project"],
                entity=settings["wandb_entity"],
                mode=settings["wandb_mode"],
                id=id_file.read_text(),
                resume="allow",
                reinit="create_new",
                name="/".join(folder.parts[-2:]),
                dir=folder,
                config=dict(config),
                # Its console would take over the progress bar's stream, and its metadata holds the command line.
                settings=wandb.Settings(console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases did not start: {error}\n"
                "Check tracking.wandb_project and `wandb login`, or set tracking.wandb_mode=offline."
            ) from None
        self._image, self._first_new_step = wandb.Image, self._run.step

    def add(self, step: int, unix_time: float, values: Mapping[str, Any], samples: list[Sample]) -> None:
        shown: dict[str, Any] = scalars(values)
        if step >= self._first_new_step:
            if images := [self._image(str(path), caption=sample.text) for sample in samples for path in sample.images]:
                shown["samples"] = images
            self._run.log(shown, step=step)
        elif "eval" in values:  # its step is closed, as when a run was stopped just before its last evaluation
            self._run.summary.update(shown)

    def flush(self) -> None: ...

    def close(self) -> None:
        self._run.finish()
