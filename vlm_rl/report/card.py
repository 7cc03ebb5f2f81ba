"""The model card of an export. It gives the results of the exported step, and of no other."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from vlm_rl.errors import UserError
from vlm_rl.models.trained import ModelSource, as_of_step, run_and_step
from vlm_rl.report.costs import as_duration
from vlm_rl.report.results import Score, gain, on_set, score, verdict_of
from vlm_rl.report.runs import MODELS, SUPERVISED, Run, read_config
from vlm_rl.tracking.files import Record
from vlm_rl.tracking.provenance import read_provenance
from vlm_rl.utils.live_code import PASSED
from vlm_rl.utils.nested import leaves
from vlm_rl.utils.secrets import HIDDEN, without_known_secrets, without_secrets

_SETTINGS = (
    *("algorithm.group_size", "algorithm.kl_coef", "algorithm.teacher", "trainer.groups_per_batch", "optim.lr"),
    *(
        "optim.sft_lr",
        "optim.schedule",
        "model.lora.rank",
        "model.quantization",
        "model.freeze_vision",
        "sampling.temperature",
    ),
    *("sampling.max_new_tokens", "seed"),
)


def model_card(checkpoint: Path, source: ModelSource, is_adapter: bool, knows_prompt: bool, is_game: bool) -> str:
    """`source` has the base model, and the precision of the export. `predict` refuses the env if it `is_game`."""
    is_published = not os.path.isabs(source.base)
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "image-text-to-text"}
    header |= {"base_model": source.base} if is_published else {}
    revision = f", at revision `{source.revision}`" if source.revision else ""
    kind = "a LoRA adapter for" if is_adapter else "a fine-tuned version of"
    lines = [
        f"---\n{yaml.safe_dump(header | {'tags': ['vlm_rl']})}---",
        f"# {_text(Path(source.base).name)}, fine-tuned",
    ]
    lines.append(
        f"This is {kind} the base model {_code(_name(source.base))}{revision}. Its weights are in {source.dtype}."
    )
    if source.quantization:
        lines.append(
            f"It was trained on that base with its decoder quantized to 4 bits ({_code(source.quantization)}). "
            + (
                "Load the base in the same way. On the unquantized base, the adapter gives other replies."
                if is_adapter
                else "The weights hold those values, dequantized, with the adapter merged. Do not quantize them again."
            )
        )
    folder, step = run_and_step(checkpoint)
    try:
        run = Run.read(folder) if folder else None
    except UserError:  # damaged logs must not keep the weights from being exported
        run = None
    if run:
        provenance = without_secrets(read_provenance(run.folder))
        then = leaves(without_secrets(read_config(as_of_step(run.folder / "config.yaml", step))))
        at_step = replace(run, settings=then).until(step)
        lines += _training(at_step, run, step, provenance)
        lines += _results(at_step, run, step)
        lines += _repeating(run, step, provenance)
    else:
        lines.append("It was exported without its run's logs, so its data, method and results are not known here.")
    if not is_game:
        asked = "It asks the model as in training." if knows_prompt else "Add `--prompt` with the question."
        lines += ["## Use", f"This command needs the package vlm_rl. {asked}"]
        lines.append("```\npython -m vlm_rl.predict THIS_FOLDER --source photos --out predictions.csv\n```")
    return without_known_secrets("\n\n".join(lines) + "\n", run.secrets if run else ())


def _training(at_step: Run, run: Run, step: int, provenance: Record) -> Iterator[str]:
    settings = at_step.settings
    yield "## Data"
    sets = [
        [_code(key), _code(_name(own["source"])), f"{own['rows']:,}", _code(own["fingerprint"])]
        for key, own in provenance.get("data", {}).items()
    ]
    yield _table(["set", "source", "rows", "fingerprint"], sets)
    if any("drawn://" in own["source"] for own in provenance.get("data", {}).values()):
        yield "A source that begins with `drawn://` is a synthetic dataset."
    yield "## Method"
    supervised, name = min(at_step.supervised_steps, step), settings.get("algorithm.name")
    phases = [_steps(supervised, "supervised")] * (supervised > 0)
    phases += [f"{_steps(step - supervised, 'RL')} with {_code(name)}"] * (at_step.method != SUPERVISED)
    seconds = at_step.seconds_by_step.get(step)
    text = f"The model is step {step:,} of its run, which has {run.steps:,}. It took {', and then '.join(phases)}"
    text += f", in {as_duration(seconds)} of training." if seconds else "."
    if (start := provenance.get("model", {})).get("path") and (run.folder / "starting_weights").is_dir():
        text += f" The run began from an earlier checkpoint, {_code(_name(start['path']))}."
    if any(run.folder.glob("*_until_step_*")):
        text += " Its settings or its code were changed when it was resumed. The table has the settings of this step."
    yield text
    rows = {key: _name(value) for key, value in settings.items() if re.fullmatch(r"env\..*(_target_|weight)", key)}
    rows |= {key: _name(settings[key]) for key in _SETTINGS if settings.get(key) is not None}
    yield _table(
        ["setting", "value"],
        [[_code(key), _code(value.replace(PASSED, "a function passed from Python: "))] for key, value in rows.items()],
    )


def _results(at_step: Run, run: Run, step: int) -> Iterator[str]:
    yield "## Results"
    evaluated = sorted({entry["step"] for entry in run.history if entry["step"]})
    results = dict(at_step.results)
    if at_step.evaluated_step("warm_start") == step and "warm_start" in results:
        results["model"] = results.pop("warm_start")
    if not (model := results.get("model")):
        yield "This step was not evaluated, so no result is claimed." + (
            f" The run's results are of other weights, at step {', '.join(map(str, evaluated))}." if evaluated else ""
        )
        return
    this = "this model (supervised)" if at_step.method == SUPERVISED else "this model (after RL)"
    titles = {"baseline": "untrained", "warm_start": "warm start", "model": this}
    if (run.folder / "starting_weights").is_dir():
        titles["baseline"] = "before this run"
    temperature = at_step.settings.get("eval.temperature")
    decoding = f"sampling at temperature {temperature}" if temperature else "greedy decoding"
    yield (
        f"These are the checkpoint's results, measured during the run with {decoding}. Brackets hold 95% intervals "
        "over the evaluated rows. They come from one seed, so they do not show how much another run would differ."
    )
    for name in ["", *model.get("val_sets", {})]:
        own = on_set(results, name)
        metrics = [key for key in ("reward", "accuracy") if own["model"].get(key) is not None]
        rows = {titles[side]: [score(own[side], key) for key in metrics] for side in MODELS if own.get(side)}
        controls = {
            "shuffled_images": "this model, with the images shuffled",
            "constant_answer": "best constant answer",
        }
        rows |= {
            title: [score(own["model"][side], key) for key in metrics]
            for side, title in controls.items()
            if side in own["model"]
        }
        for side, title in {"baseline": "gain from training", "warm_start": "gain from RL"}.items():
            rows |= {title: [gain(own, key, side) for key in metrics]} if own.get(side) else {}
        kind = "training rows, which are not held out" if own["model"].get("training_rows") else "validation data"
        key = f"data.val_sets.{name}" if name else "data.val"
        yield f"On {own['model'].get('episodes', 0):,} episodes of {_code(key)} ({kind}):"
        yield _table(["", *metrics], [[title, *map(_with_interval, scores)] for title, scores in rows.items()])
    if len(evaluated) > 1:
        yield (
            f"The run was evaluated at {len(evaluated)} steps. If this one was chosen for its result, "
            "that result is optimistic: confirm it on a test set."
        )
    yield "\n".join(f"- {_text(one['text'])}" for one in verdict_of(replace(at_step, results=results)))


def _repeating(run: Run, step: int, provenance: Record) -> Iterator[str]:
    words = ["python", "-m", "vlm_rl.main", "--config-dir", run.folder.name, "+recipe=repeat"]
    model = provenance.get("model", {})
    if model.get("revision") and model.get("path") == model.get("base"):
        words.append(f"model.revision={model['revision']}")
    for key, value in run.settings.items():
        if HIDDEN in str(value):
            words.append(f"{key}=${{oc.env:{re.sub(r'[^A-Z0-9]+', '_', key.upper())}}}")
        elif str(value).startswith(PASSED):
            words.append(f"{key}=FILE.py:FUNCTION")
    yield "## Repeating the run"
    text = (
        f"The run's folder, {_code(run.folder.name)}, holds its config and its code. This command also needs the data."
    )
    text += " Set the environment variables that it names, since secrets are not stored." * any(
        "oc.env" in one for one in words
    )
    text += " Put the functions that were passed from Python in a file, and name it." * any(
        "FILE.py" in one for one in words
    )
    text += " It uses the settings that the run ended with." * any(run.folder.glob("*_until_step_*"))
    yield text
    yield f"```\n{shlex.join([*words, f'output_dir={_plain(run.folder.name)}_repeated'])}\n```"
    code, packages = provenance.get("code", {}), provenance.get("packages", {})
    versions = [f"vlm_rl {code.get('version')}" + f" (commit {code.get('commit')})" * bool(code.get("commit"))]
    versions[0] += ", with local changes" * bool(code.get("modified"))
    versions += [f"{name} {packages[name]}" for name in ("torch", "transformers") if name in packages]
    yield f"The run used {'; '.join(versions)}. Other versions or other hardware can give other weights."


def _steps(count: int, kind: str) -> str:
    return f"{count:,} {kind} step{'s' * (count != 1)}"


def _name(value: Any) -> str:
    """A card is for others, who have no use for the folders of this machine."""
    return ", ".join(re.sub(r"^[/~].*/(?=.)", "", one) for one in str(value).split(", "))


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _text(text: str) -> str:
    """A verdict may quote a reply, which must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def _code(text: Any) -> str:
    return "`" + " ".join(str(text).replace("`", "'").replace("|", "\\|").split()) + "`"


def _with_interval(own: Score) -> str:
    interval = " [{:.3f}, {:.3f}]".format(*own.interval) if own.interval else ""
    return "" if own.value is None else f"{own.value:.3f}{interval}"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])
