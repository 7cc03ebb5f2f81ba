"""How a model was asked in training. Checkpoints and exports store this, so that the run and the data may be gone."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vlm_rl.config.stored import stored_values, where_it_was
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.questions import Question, questions_of
from vlm_rl.data.router import Router
from vlm_rl.errors import UserError
from vlm_rl.job.tasks import Tasks, routes_in, without_rewards
from vlm_rl.models.trained import PROMPTING_FILE, as_of_step, read_versioned_json, run_and_step, write_versioned_json
from vlm_rl.settings import DataSettings, Settings
from vlm_rl.settings.fields import validated
from vlm_rl.tracking.provenance import read_provenance
from vlm_rl.tracking.user_code import FOLDER, KeptFiles, kept_for, with_kept_files
from vlm_rl.utils.disk import replacing
from vlm_rl.utils.secrets import without_known_secrets, without_secrets

FORMAT_VERSION = 1
ONLY_ENV = ""  # the key of `questions`, unless the env is a mix

_SECTIONS = ("data", "env", "sampling", "curriculum")
_NOT_OF_THE_PROMPT = ("train", "val", "val_sets", "shuffle", "balance_by", "check_rows", "on_bad_row")


@dataclass(frozen=True)
class Prompting:
    values: dict[str, Any]  # the config's sections that shape a prompt or a reply
    questions: dict[str, Question] = field(default_factory=dict)  # by env; empty if they are not known
    user_code: KeptFiles = field(default_factory=dict)  # what the env needs of the user's own files

    @classmethod
    def of(cls, values: Mapping[str, Any], questions: Mapping[str, Question], kept: KeptFiles) -> "Prompting":
        data = {key: value for key, value in values["data"].items() if key not in _NOT_OF_THE_PROMPT}
        if os.path.isfile(path := os.path.expanduser(data["prompt_template"] or "")):
            data["prompt_template"] = Path(path).read_text("utf-8-sig").strip()
        env = {key: value for key, value in without_rewards(values["env"]).items() if key != "default_data"}
        own = {name: values[name] for name in _SECTIONS} | {"data": data, "env": env}
        named = {name if "mix" in env else ONLY_ENV: question for name, question in questions.items()}
        return cls(without_secrets(own), named, kept_for(env, kept))

    @classmethod
    def read(cls, path: Path) -> "Prompting":
        fields = read_versioned_json(path, FORMAT_VERSION)
        try:
            questions = {name: Question(**one) for name, one in fields["questions"].items()}
            # The file may come from anyone. Other sections, and Hydra's `defaults`, could name code to run.
            values = {
                name: {key: value for key, value in fields["values"][name].items() if key != "defaults"}
                for name in _SECTIONS
            }
            return cls(values, questions, fields["user_code"])
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged: restore it, or export the model again") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / PROMPTING_FILE) as partial:
            write_versioned_json(partial, without_known_secrets(asdict(self)), FORMAT_VERSION)

    def values_with_code(self, model: Path) -> dict[str, Any]:
        """`values`, in which the env's own code is that which the model's run, or its export, has kept."""
        run, _ = run_and_step(model)
        directory = read_provenance(run).get("directory") if run else None
        return with_kept_files(self.values, self.user_code, code_folder(model), directory)


def is_game(env: Mapping[str, Any]) -> bool:
    """Whether that env makes its task from a seed, so that it has nothing to ask about a new image."""
    return str(env.get("_target_")).startswith(("vlm_rl.envs.gym.", "vlm_rl.envs.miniwob.", "vlm_rl.envs.openenv."))


def write_prompting(settings: Settings, tasks: Tasks, train: Dataset, kept: KeptFiles, run: Path) -> None:
    questions = {}
    with suppress(UserError):  # a damaged row that the run skips must not stop it here
        questions = questions_of(train, Router(train, tasks.routes).env_of)
    Prompting.of(asdict(settings), questions, kept).write(run)


def prompting_of(model: Path) -> Prompting | None:
    """Of a checkpoint or an export. An earlier release stored none, so it is read from the run and its data."""
    if (model / PROMPTING_FILE).is_file():
        return Prompting.read(model / PROMPTING_FILE)
    run, step = run_and_step(model)
    if not run or not (values := stored_values(run, step)):
        return None
    provenance, questions = read_provenance(run), {}
    data = values["data"] = values["data"] | {
        key: where_it_was(values["data"][key], provenance) for key in ("train", "prompt_template")
    }
    with suppress(UserError):
        train = Dataset(data["train"], validated(DataSettings, data), "data.train", needs_prompt=False)
        then = provenance.get("data", {}).get("data.train", {}).get("fingerprint", "")
        if train.fingerprint().startswith(then):
            questions = questions_of(train, Router(train, routes_in(values["env"])).env_of)
    return Prompting.of(values, questions, provenance.get("user_code", {}))


def code_folder(model: Path) -> Path:
    run, step = run_and_step(model)
    return as_of_step(run / FOLDER, step) if run else model / FOLDER
