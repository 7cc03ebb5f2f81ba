"""Config to envs and data sets, checked. No torch here, so that a mistake in either is reported at once."""

import inspect
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from vlm_rl.data.bad_rows import EnvFault
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.layout import VERL_LABEL
from vlm_rl.data.router import Route, Router
from vlm_rl.data.videos import VideoReader
from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.envs.mutation import has_own_step
from vlm_rl.envs.options import require_number
from vlm_rl.envs.per_episode import PerEpisode, name_of
from vlm_rl.envs.rewards import NO_REWARD
from vlm_rl.envs.stepping import FailedReset, reset_env, within_limit
from vlm_rl.errors import BadRow, UserError
from vlm_rl.evaluation.evaluator import Evaluator, chosen_rows
from vlm_rl.evaluation.training_rows import ALWAYS_COMPARED, training_rows_in
from vlm_rl.settings import Settings
from vlm_rl.types import Observation, Prompt, Row, Task, text_of
from vlm_rl.utils.secrets import remember_secrets
from vlm_rl.utils.targets import check_arguments, describe_error, explained, instantiate, load_target

log = logging.getLogger(__name__)

LayOut = Callable[[Observation], Prompt]

_LONGEST_TOKEN = 256  # characters


def build_envs(config: Mapping[str, Any]) -> tuple[dict[str, BaseEnv], list[Route]]:
    if "mix" not in config:
        env = _build_env(config, "env")
        name = _short_name(env)
        return {name: env}, [Route(name, 1.0, ())]
    if others := set(config) - {"mix"}:
        raise UserError(
            f"env.{min(others)} does nothing beside env.mix: set it on one env, as env.mix.NAME.{min(others)}"
        )
    if not config["mix"]:
        raise UserError("env.mix is empty: add envs, as in +env@env.mix.vqa=vqa +env@env.mix.nlvr2=nlvr2")
    envs = {}
    for name, member in config["mix"].items():
        if not isinstance(member, Mapping):
            raise UserError(f"env.mix.{name}={member} is not an env's config: write +env@env.mix.{name}={member}")
        options = {key: value for key, value in member.items() if key not in ("weight", "sources")}
        envs[name] = _build_env(options, f"env.mix.{name}")
    return envs, routes_in(config)


def routes_in(config: Mapping[str, Any]) -> list[Route]:
    """An env that is not a mix has no name until it is built."""
    routes = []
    for name, member in config.get("mix", {"": {}}).items():
        weight, sources = member.get("weight", 1.0), member.get("sources", [name])
        routes.append(Route(name, weight, (sources,) if isinstance(sources, str) else tuple(sources)))
    return routes


def without_rewards(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return _for_each_env(lambda one: {**one, "rewards": {}} if "rewards" in one else one, config)


def _for_each_env(
    change: Callable[[Mapping[str, Any]], Mapping[str, Any]], config: Mapping[str, Any]
) -> Mapping[str, Any]:
    if not isinstance(mix := config.get("mix"), Mapping):
        return change(config)
    return {**config, "mix": {name: change(one) if isinstance(one, Mapping) else one for name, one in mix.items()}}


def _short_name(env: BaseEnv) -> str:
    return name_of(env).lower().removesuffix("env") or "env"


def _unpaid(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An env that has no reward part gets one of 0."""
    parts = config.get("rewards", {} if config.get("_target_") == "vlm_rl.envs.BaseEnv" else None)
    if not isinstance(parts, Mapping) or any(parts.values()):
        return config
    return {**config, "rewards": {NO_REWARD: {"_target_": "vlm_rl.envs.rewards.no_reward"}}}


def _build_env(config: Mapping[str, Any], key: str) -> BaseEnv:
    options = {name: value for name, value in config.items() if name not in ("call_timeout", "default_data")}
    target = load_target(options.get("_target_"), f"{key}._target_")
    with explained(key):
        parameters = inspect.signature(target).parameters.values()
        takes_it = any(one.name == "concurrency" or one.kind is one.VAR_KEYWORD for one in parameters)
        concurrency = options.get("concurrency") if takes_it else options.pop("concurrency", None)
        if isinstance(target, type) and issubclass(target, EpisodeEnv):
            own = {name: value for name, value in options.items() if name not in ("_target_", "rewards")}
            if own and target.__init__ is object.__init__:
                raise UserError(f"{key}.{min(own)} is not an option of {target.__name__}, which has none")
            check_arguments(target, own, key)
            env = PerEpisode(target, own, options.get("rewards"))
        else:
            env = instantiate(options, key)
    if not isinstance(env, BaseEnv):
        kinds = "subclass vlm_rl.envs.BaseEnv or EpisodeEnv"
        raise UserError(f"{key}._target_={config['_target_']} is not an env: {kinds}")
    if concurrency is not None and (isinstance(env, PerEpisode) or not takes_it):
        require_number(f"{key}.concurrency", concurrency, at_least=1, whole=True)
        env.concurrency = concurrency
    if "call_timeout" in config:
        env.call_timeout = config["call_timeout"]
    if env.call_timeout is not None:
        require_number(f"{key}.call_timeout", env.call_timeout, at_least=0.001)
    return env


@dataclass(frozen=True)
class TaskCheck:
    """Raises `BadRow` for a task that cannot be rolled out. A prompt is never cut, so no image is cut either."""

    envs: Mapping[str, BaseEnv]
    lay_out: LayOut | None = None
    max_prompt_tokens: int = 0
    demonstrated_steps: float = 0  # a task of one of these first steps needs a demonstration

    def __call__(self, task: Task) -> None:
        self.prompt_length(task)

    def unless_env_fails(self, task: Task) -> None:
        with suppress(EnvFault):
            self(task)

    def prompt_length(self, task: Task) -> int:
        """In tokens; 0 without a model to count them."""
        env = self.envs[task.env]
        _call(env, "check", task.row)
        env.rewards.check(task)
        state, messages = reset_env(env, task, in_group=True) if env.is_checked_by_reset else (None, task.row.messages)
        if isinstance(state, FailedReset):
            raise EnvFault(state.reason)
        if task.progress[0] < self.demonstrated_steps:
            _call(env, "demonstrate", task)
        if not (self.lay_out and env.is_checked_by_reset):
            return 0
        limit = self.max_prompt_tokens
        if (characters := len(text_of(messages))) > _LONGEST_TOKEN * limit:  # counting would take long
            raise BadRow(f"its prompt has {characters:,} characters, and the limit is {limit} tokens: shorten it")
        if (length := len(prompt := self.lay_out(messages))) > limit:
            lower = "model.video.max_frames, .fps or .max_pixels" if task.row.videos else "model.max_pixels"
            raise BadRow(
                f"its prompt has {length} tokens, images included, and the limit is {limit}: "
                f"lower {lower}, or raise data.max_prompt_tokens (and sampling.max_episode_tokens, if set)"
            )
        if not env.is_per_episode:  # each of its episodes has an object of its own to reset
            task.checked.result = state, messages, prompt
        return length


def _call(env: BaseEnv, method: str, argument: Any) -> None:
    try:
        within_limit(env, partial(getattr(env, method), argument))
    except UserError:
        raise
    except Exception as error:
        kind = EnvFault if isinstance(error, OSError) else BadRow  # a time-out or a lost connection may pass
        raise kind(f"{name_of(env)}.{method}: {describe_error(error)}") from error


class Tasks:
    """A run's envs, and the data sets that feed them."""

    def __init__(self, settings: Settings, with_rewards: bool = True) -> None:
        self._settings = settings
        remember_secrets(asdict(settings))
        self.videos = VideoReader(settings.model.video)
        self._fingerprints: dict[Dataset, str] = {}  # taking one reads from every file
        self.training_rows: dict[str, list[int]] = {}  # in each validation set, by its key
        config = settings.env if with_rewards else without_rewards(settings.env)
        self.envs, self.routes = build_envs(
            config if with_rewards and settings.algorithm.reads_rewards else _for_each_env(_unpaid, config)
        )
        self.needs_prompts = any(env.shows_row for env in self.envs.values())
        self._own_envs: dict[str, BaseEnv] = {}  # those of `eval.envs`
        self._own_routes: dict[str, list[Route]] = {}  # by the set's key
        for name, config in settings.eval.envs.items():
            env = _build_env(config, f"eval.envs.{name}")
            self._own_envs[own_name := f"{_short_name(env)} on {name}"] = env
            self._own_routes[f"data.val_sets.{name}"] = [Route(own_name)]
        if settings.curriculum.name == "geospot" and not any("geospot" in name for name in self.envs):
            log.warning(
                "The stages of curriculum=geospot set GeoSpot's reward, and other built-in envs do not read them"
            )

    def open(self, split: str) -> Dataset:
        key = f"data.{split}"
        data = self._settings.data
        same_task = (source for name, source in data.val_sets.items() if name not in self._settings.eval.envs)
        source = getattr(data, split) or (next(same_task, None) if split == "val" else None)
        if not source:
            fix = ", or eval.num_episodes=0 to train without evaluation" if split == "val" else ""
            raise UserError(f"{key} is not set: give {key}=FILE.parquet{fix}, or choose a +recipe (--help lists them)")
        dataset = Dataset(source, self._settings.data, key, self.videos, self.needs_prompts)
        router = Router(dataset, self.routes, allow_empty=split == "val")
        self._check_layout(dataset, router)
        self._prepare(dataset, router, split == "val")
        origin = f"the built-in synthetic set, {', '.join(dataset.files)}" if dataset.synthetic else dataset.name
        _announce(dataset, origin)
        return dataset

    @cached_property
    def val_sets(self) -> dict[str, Dataset]:
        sets = {}
        for name, source in self._settings.data.val_sets.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise UserError(f"data.val_sets.{name}: its name goes into file names, so use letters, digits, _ and -")
            key = f"data.val_sets.{name}"
            needs_prompt = any(self.all_envs[route.env].shows_row for route in self._own_routes.get(key, self.routes))
            sets[name] = dataset = Dataset(source, self._settings.data, key, self.videos, needs_prompt)
            self._check_layout(dataset, router := Router(dataset, self.routes_of(dataset), allow_empty=True))
            if dataset.key in self._own_routes:
                self._prepare(dataset, router, evaluation=True)
            _announce(dataset, dataset.name)
        return sets

    @property
    def all_envs(self) -> dict[str, BaseEnv]:
        return self.envs | self._own_envs

    def routes_of(self, dataset: Dataset) -> list[Route]:
        return self._own_routes.get(dataset.key, self.routes)

    def _prepare(self, dataset: Dataset, router: Router, evaluation: bool) -> None:
        group_size = 1 if self._settings.eval.replies else self._settings.eval.samples_per_row
        for route in router.routes:
            env = self.all_envs[route.env]
            with explained(f"{name_of(env)}.prepare, on {dataset.key},"):
                env.prepare(partial(_ground_truths, dataset, router, route.env), evaluation)
            for part in env.rewards.left_out_of_evaluation(group_size) if evaluation else ():
                log.info(f"{part} compares a group's replies, so it stays out of evaluation, whose groups hold one")

    def _check_layout(self, dataset: Dataset, router: Router) -> None:
        """That no label is missing, and that the template is not lost on an env with a prompt of its own."""
        data = self._settings.data
        if data.answer_key is None and (found := dataset.first_unlabelled()):
            index, layout = found
            env, row = self.all_envs[router.env_of(index)], dataset.row_or_fault(index, pixels=False)
            if isinstance(row, Row) and (
                (env.rewards.needs_labels and "extra_info" not in layout.columns) or _refuses(env, row)
            ):
                raise BadRow(
                    f"{dataset.key}: {dataset.locate(index)} has no label: set data.answer_key to one of "
                    f"{', '.join(layout.columns)}, or to '' with env=custom if the reward needs none"
                )
        if data.prompt_template and isinstance(row := dataset.row_or_fault(0, pixels=False), Row):
            if not (env := self.all_envs[router.env_of(0)]).is_checked_by_reset:
                return
            state, messages = reset_env(env, Task(row, router.env_of(0)))
            words = text_of(row.messages[-1:]).replace("<image>", " ").replace("<video>", " ").split()
            if not isinstance(state, FailedReset) and not all(word in text_of(messages) for word in words):
                raise UserError(
                    "data.prompt_template would be ignored, because the env writes its own prompt: remove it, "
                    "or for GeoSpot set env.prompt=row"
                )

    def provenance_of(self, dataset: Dataset) -> dict[str, Any]:
        if dataset not in self._fingerprints:
            self._fingerprints[dataset] = dataset.fingerprint()
        return {"source": dataset.name, "rows": len(dataset), "fingerprint": self._fingerprints[dataset]}

    def check(self, lay_out: LayOut, context_length: int, training: bool) -> TaskCheck:
        settings = self._settings
        room = settings.sampling.episode_limit(context_length) - 1
        steps = math.inf if settings.algorithm.name == "sft" else settings.trainer.sft_steps
        if steps and settings.data.on_bad_row == "skip":  # a row with no demonstration is skipped for the whole run
            steps = math.inf
        return TaskCheck(self.all_envs, lay_out, min(settings.data.max_prompt_tokens, room), steps if training else 0)

    def check_answers_fit(self, encode: Callable[[str], Sequence[int]]) -> None:
        """Where a reply that is cut off earns nothing, an answer that is too long could never be learned."""
        settings, answers = self._settings, [one for env in self.envs.values() for one in env.known_answers()]
        if answers and settings.algorithm.on_truncation == "zero":
            needed, longest = max((len(encode(answer)) + 1, answer) for answer in answers)  # with the stop token
            if needed > settings.sampling.max_new_tokens:
                raise UserError(
                    f"the answer {longest!r} needs {needed} tokens, and a longer reply than sampling.max_new_tokens="
                    f"{settings.sampling.max_new_tokens} earns nothing: set sampling.max_new_tokens={needed + 2}"
                )

    def evaluator(self, dataset: Dataset, check: TaskCheck, batch_rows: int = 0) -> Evaluator:
        settings, router = self._settings, Router(dataset, self.routes_of(dataset), allow_empty=True)
        in_use = check if settings.eval.replies else check.unless_env_fails
        on_bad_row, seed, own = settings.data.on_bad_row, settings.seed, settings.eval
        own, turns = replace(own, seed=own.seed or 0), settings.sampling.max_turns
        repeated = self.training_rows.get(dataset.key, ())
        envs = {route.env: self.all_envs[route.env] for route in router.routes}
        return Evaluator(dataset, router, envs, own, on_bad_row, seed, in_use, batch_rows, turns, repeated)

    def find_training_rows(self, sets: Iterable[Dataset], train: Dataset, trained: Sequence[int]) -> None:
        """Evaluators that are built after this leave out the rows that repeat one of `trained`, too."""
        own = self._settings.eval
        chosen = {dataset: chosen_rows(len(dataset), own.num_episodes, own.seed or 0) for dataset in sets}
        if len(trained) > ALWAYS_COMPARED:
            log.info(f"Comparing the validation rows with {len(trained):,} training rows")
        by_fields = any(map(_makes_its_tasks, self.envs.values()))
        found = training_rows_in(chosen, train, trained, by_fields)
        for dataset, rows in chosen.items():
            known = self.training_rows.get(dataset.key, [])
            self.training_rows[dataset.key] = repeated = sorted({*known, *found[dataset.key]})
            if repeated != known:
                outcome = "They are left out" if len(repeated) < len(rows) else "Its results are training results"
                log.warning(
                    f"{dataset.key}: {len(repeated):,} of {len(rows):,} rows have the images and the question of a "
                    f"training row, as {dataset.locate(repeated[0])} does. {outcome}."
                )


def _makes_its_tasks(env: BaseEnv) -> bool:
    """Whether two rows with the same text may be different tasks, as the seeds of a game are."""
    return env.is_per_episode or has_own_step(env) or not type(env).reset.__module__.startswith("vlm_rl.envs.")


def _announce(dataset: Dataset, origin: str) -> None:
    columns = "".join(f"\n  {text}" for text in dict.fromkeys(layout.describe() for layout in dataset.layouts))
    log.info(f"{dataset.key}: {len(dataset):,} rows of {origin}{columns * (not dataset.synthetic)}")


def _refuses(env: BaseEnv, row: Row) -> bool:
    try:
        _call(env, "check", row)
    except BadRow as error:
        return "ground" in str(error)
    return False


def _ground_truths(dataset: Dataset, router: Router, env: str) -> Iterator[Any]:
    labels = dataset.column(VERL_LABEL)
    return (labels[index] for index in router.route_rows(env))
