"""The loop of `vlm_rl.predict`. Every rank reads the source and samples its share, and the first one writes."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_rl.config.prompting import Prompting
from vlm_rl.data.prefetch import WORKERS
from vlm_rl.data_prep.progress import progress_bar
from vlm_rl.errors import BadRow, Interrupted, UserError
from vlm_rl.evaluation.evaluator import CHUNK_ROWS
from vlm_rl.job.allocator import share_one_heap
from vlm_rl.job.launch import count_ranks, launch
from vlm_rl.predict.asking import Asker
from vlm_rl.predict.inputs import Input
from vlm_rl.predict.options import Options, settings_for
from vlm_rl.predict.output import Output, Prediction, open_output
from vlm_rl.settings import Settings
from vlm_rl.tracking.console import notify
from vlm_rl.tracking.files import plain
from vlm_rl.tracking.user_code import code_digest
from vlm_rl.types import Episode, Group, Task
from vlm_rl.utils.collectives import all_gather, all_gather_list, broadcast, own_share, rank, shared_errors, world_size
from vlm_rl.utils.disk import checksum
from vlm_rl.utils.nested import leaves
from vlm_rl.utils.secrets import without_known_secrets
from vlm_rl.utils.signals import StopRequest, check_for_interrupt

if TYPE_CHECKING:
    from vlm_rl.models.loading import ModelLoader

log = logging.getLogger(__name__)

Numbered = tuple[int, Input]
Check = Callable[[Task], None]

_REFUSED_ROWS = 16  # if the env or the model takes none of this many rows, the fault is not the rows'


def predict(options: Options, overrides: Sequence[str] = ()) -> str:
    """Returns a summary for the user; under torchrun, on the first rank."""
    options = options.checked()
    settings, prompting = settings_for(options, overrides)
    count_ranks(settings)
    return launch(partial(_predict_on_rank, options=options, prompting=prompting), settings)


def _predict_on_rank(settings: Settings, options: Options, prompting: Prompting | None) -> str:
    share_one_heap()
    with shared_errors():
        asker = Asker(settings, options, prompting)
    log.info(f"--source: {asker.inputs.description}")

    from vlm_rl.job import build
    from vlm_rl.job.precision import refuse_overflow
    from vlm_rl.rollout.groups import Rollout

    loader = build.open_for_sampling(settings.model)
    if server := build.SERVER_ENGINES.get(settings.rollout.name):
        server.check_family(loader.family, asker.inputs.has_videos)
    check, env = build.task_check(asker.tasks, loader), asker.tasks.envs[asker.env_name]
    with ExitStack() as stack:

        @cache  # a job that finds every reply in the store loads no weights
        def rollout() -> Rollout:
            _, engine = stack.enter_context(build.sampling_engine(loader, settings))
            return Rollout({asker.env_name: env}, loader.family, engine, build.evaluation_sampling(settings))

        def roll_out(tasks: list[Task]) -> list[Group]:
            groups = rollout().run(tasks, 1)
            if loader.dtype == "float16":
                with shared_errors():
                    refuse_overflow(groups)
            return groups

        output = None
        with shared_errors():
            if not rank():
                _show_first_prompt(asker, check, loader)
                columns = [*asker.inputs.shown_columns, *Prediction._fields]
                identity = _identity(settings, options, asker, loader)
                output = stack.enter_context(open_output(options.out, columns, identity))
        stack.enter_context(StopRequest())
        size = world_size() * (options.batch_size or max(CHUNK_ROWS, env.concurrency))
        counts = Counter[str]()
        try:
            _predict_all(asker, partial(_predict_batch, asker, check, roll_out), size, output, counts, settings)
        except Interrupted as stop:
            done = f"{options.out} has {counts['rows']:,} of {len(asker.inputs):,} rows"
            raise Interrupted(stop.args[0], f"interrupted: {done}. The same command continues") from None
    return _summary(counts, options.out, settings)


def _predict_all(
    asker: Asker,
    sample: Callable[[Sequence[Numbered]], list[Prediction]],
    size: int,
    output: Output | None,
    counts: Counter[str],
    settings: Settings,
) -> None:
    """Only the first rank has an `output`."""
    with closing(progress_bar("predicting", len(asker.inputs), disable=not output)) as progress:
        for batch in _batches(enumerate(asker.inputs), size):
            check_for_interrupt()
            # Equal rows get equal greedy replies, but samples of their own.
            keys = [_digest(one.content, index if settings.eval.temperature else None) for index, one in batch]
            found = broadcast(output.known(keys) if output else {})
            counts["known"] += sum(key in found for key in keys)
            wanted = {key: one for key, one in zip(keys, batch, strict=True) if key not in found}
            new = dict(zip(wanted, sample(list(wanted.values())), strict=True))
            with shared_errors():
                if output:
                    output.keep(new)
                for key, (_, one) in zip(keys, batch, strict=True):
                    prediction = found.get(key) or new[key]
                    counts.update(["rows", prediction.stop_reason])
                    if prediction.error:
                        notify(f"No reply for {one.where}: {prediction.error}")
                    if output:
                        output.write(plain([*one.shown, *prediction]))
            progress.update(len(batch))


def _predict_batch(
    asker: Asker, check: Check, roll_out: Callable[[list[Task]], list[Group]], batch: Sequence[Numbered]
) -> list[Prediction]:
    """Every rank gets those of the whole batch."""
    own = [batch[place] for place in own_share(len(batch))]
    with shared_errors(), ThreadPoolExecutor(WORKERS) as pool:
        loaded = pool.map(lambda one: asker.task(one[0], one[1].content), own)
        found = [_checked(task, check) for task in loaded]
    tasks = [task for task in found if isinstance(task, Task)]
    groups = iter(roll_out(tasks) if any(all_gather(bool(tasks))) else ())
    return all_gather_list(
        _failure(task) if isinstance(task, BadRow) else _prediction(next(groups).episodes[0]) for task in found
    )


def _checked(task: Task | BadRow, check: Check) -> Task | BadRow:
    try:
        if isinstance(task, Task):
            check(task)
    except BadRow as error:
        return error
    return task


def _prediction(episode: Episode) -> Prediction:
    if episode.failed:
        return _failure(episode.info.get("error", "the episode failed"))
    return Prediction(plain(episode.answer.text), episode.stop_reason)


def _failure(reason: object) -> Prediction:
    return Prediction(error=without_known_secrets(str(reason)))


def _show_first_prompt(asker: Asker, check: Check, loader: "ModelLoader") -> None:
    """Raises if no row can be asked, as when the env needs a label."""
    from vlm_rl.job.first_prompt import describe_prompt

    env, faults, refused = asker.tasks.envs[asker.env_name], list[str](), 0
    for index, one in enumerate(asker.inputs):
        loaded = asker.task(index, one.content)
        if isinstance(task := _checked(loaded, check), Task):
            if env.is_checked_by_reset:
                log.info(describe_prompt(env, task, loader.family))
            return
        if not faults or (isinstance(loaded, Task) and not refused):
            faults.append(f"{one.where}: {task}")
        if (refused := refused + isinstance(loaded, Task)) == _REFUSED_ROWS:
            break
    hint = "\nIf the env needs a label to write its prompt, set env=custom, and give the whole prompt with --prompt."
    raise UserError(
        f"no row can be put to the model. {faults[-1]}{hint * (refused > 0 and 'tokens' not in faults[-1])}"
    )


def _identity(settings: Settings, options: Options, asker: Asker, loader: "ModelLoader") -> dict[str, Any]:
    """The engine, the ranks and the batch size may change, since they change no reply beyond rounding."""
    source = loader.source.as_json()
    folder = Path(loader.checkpoint or loader.adapter or loader.source.base)
    weights = [path for pattern in ("*.safetensors", "*.bin") for path in sorted(folder.glob(pattern))]
    checksums = [checksum(path) for path in weights if not path.name.startswith("optimizer")]
    base = None if folder == Path(source["base"]) and checksums else source["base"]  # a model's folder may move
    data, sampling = settings.data, settings.sampling
    env = leaves(settings.env, skip=("rewards", "concurrency", "call_timeout"))
    template = Path(data.prompt_template).expanduser() if data.prompt_template else None
    return {
        "model": _digest(base, source["revision"], checksums),
        "--source": _digest(options.source.resolve()),
        "prompt": _digest(
            (options.prompt, asdict(asker.question), data.system_prompt, data.ignore_columns),
            template and (template.read_bytes() if os.path.isfile(template) else data.prompt_template),
            (options.env, env, code_digest(settings.env), asker.stage),
        ),
        "precision, image limit or chat template argument": _digest(source | {"base": None}),
        "sampling setting": _digest(sampling, settings.eval.temperature and (settings.eval.temperature, settings.seed)),
    }


def _digest(*values: Any) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()


def _batches(rows: Iterator[Numbered], size: int) -> Iterator[list[Numbered]]:
    return iter(lambda: list(islice(rows, size)), [])


def _summary(counts: Counter[str], out: Path, settings: Settings) -> str:
    if rank():
        return ""
    lines = [f"{counts['rows'] - counts['error']:,} replies are in {out}"]
    if counts["known"]:
        lines.append(f"{counts['known']:,} of them were known already, and were not sampled again.")
    if counts["error"]:
        lines.append(f"{counts['error']:,} more row(s) have an error and no reply. The same command tries them again.")
    if counts["length"]:
        limit = f"sampling.max_new_tokens={settings.sampling.max_new_tokens}"
        lines.append(f"{counts['length']:,} replies were cut off at {limit}. Their stop_reason is length.")
    return "\n".join(lines)
