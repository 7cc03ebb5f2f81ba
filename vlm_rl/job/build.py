"""Config to objects: the only module that names the concrete engines and backends."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from vlm_rl.algorithms.algorithm import Algorithm, Needs
from vlm_rl.algorithms.views import View
from vlm_rl.backends.backend import Backend
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.callbacks import Callbacks
from vlm_rl.checkpoint.pruning import origin_of
from vlm_rl.checkpoint.saving import Checkpoints, check_shared, checkpoint_to_resume
from vlm_rl.data.curriculum import Curriculum
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.router import Router
from vlm_rl.data.sampler import DataSampler
from vlm_rl.envs.model_aware import introduce
from vlm_rl.envs.mutation import has_own_step, refuse_changed_state
from vlm_rl.errors import BadRow, UserError
from vlm_rl.evaluation import Evaluation, Evaluator
from vlm_rl.evaluation.teacher import with_kl
from vlm_rl.evaluation.training_rows import ALWAYS_COMPARED
from vlm_rl.guards import Guards
from vlm_rl.job.first_prompt import describe_prompt
from vlm_rl.job.precision import as_opened, check_sampling, check_training, refuse_overflow
from vlm_rl.job.tasks import TaskCheck, Tasks
from vlm_rl.job.trained_rows import FINGERPRINT, leave_out_rows_of
from vlm_rl.job.views import ViewLoader
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.plain_policy import PlainPolicy
from vlm_rl.models.policy import FastPolicy, Policy
from vlm_rl.models.weights import OwnWeights, WeightSource
from vlm_rl.rollout.collector import Collector
from vlm_rl.rollout.embedded.engine import EmbeddedEngine
from vlm_rl.rollout.embedded.plain import PlainEngine
from vlm_rl.rollout.engine import Engine
from vlm_rl.rollout.groups import Rollout
from vlm_rl.rollout.server.engine import ServerEngine
from vlm_rl.rollout.sglang import SglangEngine
from vlm_rl.rollout.vllm import VllmEngine
from vlm_rl.settings import ModelSettings, SamplingSettings, Settings
from vlm_rl.settings.algorithm import TEACHER, AlgorithmSettings
from vlm_rl.trainer import Evaluate, Trainer
from vlm_rl.types import Group, Row, Stage, Task
from vlm_rl.utils.collectives import rank, shared_errors, world_size
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.signals import check_for_interrupt
from vlm_rl.warm_start import WarmStart

log = logging.getLogger(__name__)

SERVER_ENGINES: dict[str, type[ServerEngine]] = {"sglang": SglangEngine, "vllm": VllmEngine}
_STALE_IMPORTANCE_CAP = 2.0


def open_model(settings: ModelSettings, key: str = "model.path", like: ModelLoader | None = None) -> ModelLoader:
    transformers.logging.disable_progress_bar()
    loader = ModelLoader(settings, key, like)
    on_gpu = loader.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"the CPU with {torch.get_num_threads()} thread(s)"
    ranks = f", in each of {world_size()} ranks" if world_size() > 1 else ""
    decoder = f" with an {loader.quantization} decoder" if loader.quantization else ""
    log.info(f"model: {settings.path}, in {loader.dtype}{decoder} on {hardware}{ranks}")
    return loader


def open_for_sampling(settings: ModelSettings, key: str = "model.path", like: ModelLoader | None = None) -> ModelLoader:
    return open_model(settings.for_inference(), key, like)


def build_engine(policy: Policy, settings: Settings) -> Engine:
    """An embedded engine that samples from `policy` itself."""
    if isinstance(policy, PlainPolicy):
        return PlainEngine(policy)
    assert isinstance(policy, FastPolicy)
    return EmbeddedEngine(policy, settings.rollout)


def open_engine(policy: Policy, loader: ModelLoader, settings: Settings) -> Engine:
    """The engine that the settings choose. Sync its weights before sampling, and close it after."""
    if settings.rollout.name == "embedded":
        return build_engine(policy, settings)
    return SERVER_ENGINES[settings.rollout.name](policy, loader.source, settings)


@contextmanager
def sampling_engine(loader: ModelLoader, settings: Settings) -> Iterator[tuple[Policy, Engine]]:
    """A model ready to sample with any engine, for the commands that do not train."""
    check_sampling(as_opened(settings, loader.source))
    if settings.rollout.name == "embedded":
        policy = loader.load_policy(merge_lora=False)
        yield policy, build_engine(policy, settings)
        return
    settings.rollout.check_installed(loader.device.type == "cuda")
    policy, weights = loader.load_on_meta(merge_lora=loader.dtype == "float32")  # where merging loses nothing
    policy.requires_grad_(False)
    with closing(open_engine(policy, loader, settings)) as engine:
        engine.sync_weights(weights)
        yield policy, engine


def build_backend(loader: ModelLoader, settings: Settings, needs: Needs) -> Backend:
    backend: Callable[[Policy, Settings, bool, WeightSource], Backend] = FsdpBackend
    if settings.backend.name == "megatron":
        from vlm_rl.backends.megatron import MegatronBackend, check_model

        check_model(loader.family, settings)
        backend = MegatronBackend
    torch.manual_seed(derive_seed(settings.seed, "adapters"))
    trains_a_copy = world_size() > 1 or settings.backend.cpu_offload or backend is not FsdpBackend
    if trains_a_copy and settings.rollout.name != "embedded":
        policy, start = loader.load_on_meta(needs.values)
    else:
        policy = loader.load_policy(needs.values)
        start = OwnWeights(policy)
    return backend(policy, settings, needs.reference, start)


def task_check(tasks: Tasks, loader: ModelLoader, training: bool = False) -> TaskCheck:
    """From here on, videos are sampled and boxes written as this model wants them."""
    tasks.videos.settings, tasks.videos.plan = loader.source.input.video, loader.family.plan_video
    introduce(tasks.all_envs.values(), loader.family)
    return tasks.check(loader.family.lay_out_prompt, loader.family.context_length, training)


def checked_data_sampler(settings: Settings, tasks: Tasks, dataset: Dataset, loader: ModelLoader) -> DataSampler:
    """A data sampler whose dataset has passed the check of some of its rows."""
    if server := SERVER_ENGINES.get(settings.rollout.name):
        server.check_family(loader.family, dataset.has_video)
    loader.record_window(settings.sampling.keep_images)
    training = dataset.key == "data.train"
    data = settings.data if training else replace(settings.data, balance_by=None)
    router = Router(dataset, tasks.routes_of(dataset), allow_empty=not training)
    routes = [route for route in router.routes if len(router.route_rows(route.env))]
    sampler = DataSampler(dataset, routes, data, settings.seed, task_check(tasks, loader, training))
    sampler.check_sample()
    if training:
        check_stages(settings, sampler)
        with shared_errors():
            check_states(settings, tasks, dataset)
    return sampler


def check_stages(settings: Settings, sampler: DataSampler) -> None:
    """A mistake in a late stage's parameters must not wait for that stage."""
    for index, stage in enumerate(settings.curriculum.stages):
        sampler.check_stage(Stage(index, stage.name, stage.params))


def check_states(settings: Settings, tasks: Tasks, dataset: Dataset) -> None:
    """One row of each env. An episode that is alone in its group shares its state with none."""
    stepping = {name: env for name, env in tasks.envs.items() if has_own_step(env)}
    if not stepping or max(settings.algorithm.group_size, settings.eval.samples_per_row) <= 1:
        return
    router, stage = Router(dataset, tasks.routes, allow_empty=True), Curriculum(settings.curriculum).stage(0)
    for name, env in stepping.items():
        for index in router.route_rows(name)[:1]:
            if isinstance(row := dataset.row_or_fault(int(index)), Row):
                refuse_changed_state(env, Task(row, name, stage, settings.seed))


def build_evaluator(tasks: Tasks, val: Dataset, loader: ModelLoader, batch_rows: int = 0) -> Evaluator:
    of = partial(tasks.evaluator, check=task_check(tasks, loader), batch_rows=batch_rows)
    evaluator = of(val)
    evaluator.others = {
        name: evaluator if one.name == val.name and tasks.routes_of(one) == tasks.routes else of(one)
        for name, one in tasks.val_sets.items()
    }
    return evaluator


def evaluation_sampling(settings: Settings) -> SamplingSettings:
    return replace(settings.sampling, temperature=settings.eval.temperature, top_k=0, top_p=1.0)


def build_evaluate(
    settings: Settings, tasks: Tasks, evaluator: Evaluator, policy: Policy, engine: Engine, teacher: View | None = None
) -> Evaluate:
    sampling = evaluation_sampling(settings)
    rollout = Rollout(envs := tasks.all_envs, policy.family, engine, sampling)
    exploring = Rollout(envs, policy.family, engine, replace(sampling, temperature=settings.sampling.temperature))

    def evaluate(with_control: bool) -> Evaluation:
        def roll_out(batch: list[Task], group_size: int = 1) -> list[Group]:
            check_for_interrupt()
            groups = rollout.run(batch, group_size)
            if policy.model.dtype == torch.float16:
                with shared_errors():
                    refuse_overflow(groups)
            if teacher is None:
                return groups
            samples = exploring.run(batch, settings.algorithm.group_size)
            return with_kl(groups, samples, teacher.scores(samples).logprobs)

        return evaluator.run(roll_out, with_control and settings.eval.shuffled_images)

    return evaluate


def load_hooks(settings: Settings, loader: ModelLoader, mixed_envs: bool) -> tuple[Algorithm, ViewLoader, Callbacks]:
    """Users' code and its options, checked. No weights are loaded."""
    algorithm = Algorithm(_with_correction(settings), settings.sampling.max_new_tokens)
    return algorithm, ViewLoader(settings, loader), Callbacks(settings.trainer.callbacks, mixed_envs)


def build_trainer(
    settings: Settings, tasks: Tasks, train: Dataset, val: Dataset | None, loader: ModelLoader
) -> Trainer:
    """Everything that can be refused is checked before the weights load."""
    assert settings.output_dir
    run = Path(settings.output_dir)
    check_training(as_opened(settings, loader.source), world_size(), loader.dtype)
    settings.rollout.check_installed(loader.device.type == "cuda")
    with shared_errors():
        algorithm, view_loader, callbacks = load_hooks(settings, loader, len(tasks.envs) > 1)
    sampler = checked_data_sampler(settings, tasks, train, loader)
    further = tasks.val_sets if val is not None else {}
    for dataset in (val, *further.values()) if val is not None else ():
        checked_data_sampler(settings, tasks, dataset, loader)
    with shared_errors():
        tasks.check_answers_fit(loader.family.chat.encode)
        _show_first_prompt(settings, tasks, train, sampler, loader)
    identity = _identity(settings, tasks.provenance_of(train), loader)
    check_shared(run)
    resumed = checkpoint_to_resume(run, settings.resume)
    source = loader.start_run(resumed, train.has_video)
    checkpoints = Checkpoints(run, source, identity, settings.trainer.keep_checkpoints)
    state = checkpoints.resume_from(resumed) if resumed else {"step": 0}
    if state["step"] > settings.trainer.total_steps:
        raise UserError(
            f"{resumed} is past trainer.total_steps={settings.trainer.total_steps}: raise it, or change output_dir"
        )

    evaluator = None
    if val is not None:
        sets = (val, *further.values())
        tasks.find_training_rows(sets, train, sampler.first_rows(_most_rows_sampled(settings)))
        if loader.checkpoint:
            leave_out_rows_of(Path(origin_of(loader.checkpoint)), sets, settings, tasks)
        evaluator = build_evaluator(
            tasks, val, loader, rows_that_fill_a_rank(settings, world_size(), loader.device.type == "cuda")
        )
    backend = build_backend(loader, settings, algorithm.needs)
    sampler.prepare_rows_with(backend.policy.preprocess_images)
    with shared_errors():
        views = view_loader.load_all(backend)
    teacher = next((view for view in views if view.name == TEACHER and view.scorer), None)
    engine = open_engine(backend.policy, loader, settings)
    rollout = Rollout(tasks.envs, loader.family, engine, settings.sampling)
    size, overlap = settings.trainer.groups_per_batch, settings.rollout.max_staleness
    supervised = Algorithm(AlgorithmSettings(name="sft"), settings.sampling.max_new_tokens)
    sft_steps = 0 if algorithm.needs.demonstrations else settings.trainer.sft_steps
    trainer = Trainer(
        settings=settings.trainer,
        seed=settings.seed,
        collector=Collector(sampler, Curriculum(settings.curriculum), rollout, size, overlap),
        algorithm=algorithm,
        warm_start=WarmStart(supervised, sft_steps, backend, checkpoints, algorithm.needs.reference),
        backend=backend,
        guards=Guards(settings.trainer, loader.dtype),
        checkpoints=checkpoints,
        evaluate=build_evaluate(settings, tasks, evaluator, backend.policy, engine, teacher) if evaluator else None,
        views=views,
        callbacks=callbacks,
    )
    if resumed:
        log.info(f"Resuming from {resumed}")
        trainer.restore(resumed, state)
        checkpoints.adopt()
    return trainer


def _show_first_prompt(
    settings: Settings, tasks: Tasks, train: Dataset, sampler: DataSampler, loader: ModelLoader
) -> None:
    if rank() == 0 and isinstance(row := train.row_or_fault(0, pixels=False), Row):
        stage = Curriculum(settings.curriculum).stage(0)
        task = Task(row, sampler.router.env_of(0), stage, settings.seed)
        with suppress(BadRow):  # it is one to skip
            task_check(tasks, loader)(task)
            if (env := tasks.envs[task.env]).is_checked_by_reset:
                log.info(describe_prompt(env, task, loader.family))


def _most_rows_sampled(settings: Settings) -> int:
    """How far into the data's order the run can get, with room for the rows that it passes over."""
    rows = settings.trainer.total_steps * settings.trainer.groups_per_batch
    rows *= (1 + settings.algorithm.dynamic_sampling_rounds) * (2 if settings.data.on_bad_row == "skip" else 1)
    accepted = (settings.curriculum.min_priority or 0.1) if settings.curriculum.name == "adaptive" else 1
    return max(math.ceil(rows / accepted), ALWAYS_COMPARED)


def rows_that_fill_a_rank(settings: Settings, ranks: int, on_gpu: bool) -> int:
    """For evaluation: as many as it has in a training step; on a GPU, as many replies."""
    rows = settings.trainer.groups_per_batch / ranks
    replies_each = settings.algorithm.group_size / settings.eval.samples_per_row if on_gpu else 1
    return math.ceil(rows * replies_each)


def _with_correction(settings: Settings) -> AlgorithmSettings:
    """Stale samples always get the importance correction."""
    if settings.rollout.max_staleness and settings.algorithm.importance_cap is None:
        return replace(settings.algorithm, importance_cap=_STALE_IMPORTANCE_CAP)
    return settings.algorithm


def _identity(settings: Settings, train: dict[str, Any], loader: ModelLoader) -> dict[str, Any]:
    """What may not change on resuming. `train` is the training data's provenance."""
    return {
        "model.path": origin_of(loader.checkpoint) if loader.checkpoint else loader.adapter or loader.source.base,
        "model.revision": loader.source.revision,
        "model.lora": asdict(settings.model.lora),
        "model.freeze_vision": settings.model.freeze_vision,
        "model.train_projector": settings.model.train_projector,
        "model.quantization": loader.quantization,
        "optim.name": settings.optim.name,
        "algorithm.name": settings.algorithm.name,
        "seed": settings.seed,
        "the number of rows in data.train": train["rows"],
        FINGERPRINT: train["fingerprint"],
        "data.shuffle": settings.data.shuffle,
        "data.balance_by": settings.data.balance_by,
        "curriculum.name": settings.curriculum.name,
    }
