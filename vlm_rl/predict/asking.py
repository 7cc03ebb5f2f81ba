"""From an input to its task, by the same steps that a row of the training data takes."""

from dataclasses import replace
from typing import Any

from vlm_rl.config.prompting import ONLY_ENV, Prompting
from vlm_rl.data.images import load_image
from vlm_rl.data.layout import Layout
from vlm_rl.data.options import option_columns
from vlm_rl.data.questions import Question
from vlm_rl.data.template import PromptTemplate
from vlm_rl.data_prep.examples import GEO3K_SOURCE
from vlm_rl.data_prep.image_refs import ImageFile
from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.geospot import GeoSpotEnv
from vlm_rl.errors import BadRow, UserError
from vlm_rl.evaluation.own_input import unlabelled
from vlm_rl.job.tasks import Tasks
from vlm_rl.predict.inputs import Content, open_inputs
from vlm_rl.predict.options import Options
from vlm_rl.settings import Settings
from vlm_rl.types import Stage, Task
from vlm_rl.utils.seeds import derive_seed


class Asker:
    """It refuses, before any model is loaded, if it cannot know what to ask."""

    def __init__(self, settings: Settings, options: Options, prompting: Prompting | None) -> None:
        self._settings, self._options = settings, options
        self.tasks = tasks = Tasks(settings, with_rewards=False)
        is_mix = "mix" in settings.env
        if options.env and not is_mix:
            raise UserError(f"--env is for a mix of envs, which {options.model} was not trained on: leave it out")
        if len(tasks.envs) > 1 and options.env not in tasks.envs:
            raise UserError(f"{options.model} was trained on a mix: set --env to one of {', '.join(tasks.envs)}")
        self.env_name = options.env if options.env in tasks.envs else next(iter(tasks.envs))
        env = tasks.envs[self.env_name]
        self._prepare(env)
        tasks.envs[self.env_name] = unlabelled(env)

        data = settings.data
        template = PromptTemplate(data.prompt_template) if data.prompt_template is not None else None
        known = prompting.questions.get(self.env_name if is_mix else ONLY_ENV) if prompting else None
        self.question = known or Question()
        if isinstance(env, GeoSpotEnv) and env.prompt != "row":
            if options.prompt:
                raise UserError("--prompt would be ignored, because GeoSpot writes its own prompt: set env.prompt=row")
            self.question = replace(self.question, text="", before=[])
        elif template and not template.variables & {"content", self.question.column}:
            if options.prompt:
                raise UserError("--prompt would be ignored by the run's template: set data.prompt_template=null")
            self.question = replace(self.question, text="")
        trained = {"image": data.image_key, "video": data.video_key, "question": known and known.column}
        names = {field: name for field, name in trained.items() if name}
        self.inputs = open_inputs(options, names, self.question.text is None, env.shows_row)
        self._check_question(known, prompting, env)
        self._layout = self._layout_of(template, env.shows_row)
        stages = settings.curriculum.stages
        self.stage = Stage(len(stages) - 1, stages[-1].name or "last", stages[-1].params) if stages else Stage()

    def task(self, index: int, content: Content | BadRow) -> Task | BadRow:
        """With its images decoded. Several threads may call it."""
        if isinstance(content, BadRow):
            return content
        images, videos = _references(content.images), _references(content.videos)
        asked, count = self._options.prompt or content.question, len(videos) if self.inputs.has_videos else None
        try:
            prompt = self.question.prompt(asked, len(images), count, content.system)
            record = {**content.others, self.question.column: prompt, "images": images, "videos": videos}
            row = self._layout.row(index, record, load_image, self.tasks.videos.read)
        except BadRow as error:
            return error
        row = replace(row, data_source=row.data_source or self.question.data_source)
        return Task(row, self.env_name, self.stage, derive_seed(self._settings.seed, "eval", index), evaluation=True)

    def _prepare(self, env: BaseEnv) -> None:
        """A user's env may take a part of its prompt from the labels, such as a list of the classes."""
        is_own = not type(env).prepare.__module__.startswith("vlm_rl.envs.")
        if is_own and not self._settings.data.train:
            raise UserError(
                f"{type(env).__name__}.prepare reads the training labels, and the prompt may depend on them: "
                "add data.train=FILE"
            )
        if self._settings.data.train and not is_own:
            raise UserError("data.train would be ignored, because this env does not read it: leave it out")
        if is_own:
            self.tasks.open("train")

    def _check_question(self, known: Question | None, prompting: Prompting | None, env: BaseEnv) -> None:
        model, inputs = self._options.model, self.inputs
        is_asked = env.shows_row or known  # an agent's program may read the rows' questions
        if self.question.text is None and is_asked and not (self._options.prompt or inputs.has_questions):
            if known:
                reason = f"the training rows of {model} ask different questions"
            elif prompting:
                reason = f"{model} does not store its question, and its training data is no longer there"
            else:
                reason = f"{model} is no run, checkpoint or export that stores one"
            raise UserError(
                f'the question is not known, because {reason}: add --prompt "What is this?", '
                "or give --source a table with the columns image and question"
            )
        if self.question.text is None and not is_asked:
            self.question = replace(self.question, text="")
        has_system = inputs.has_system or self._settings.data.system_prompt is not None
        if self.question.before is None and not (has_system or inputs.has_conversations):
            raise UserError(
                f"the training rows of {model} differ in their system message or earlier turns: set "
                "data.system_prompt=TEXT, or data.system_prompt='' for none, or give a table with a column system"
            )

    def _layout_of(self, template: PromptTemplate | None, shows_row: bool) -> Layout:
        question, inputs = self.question, self.inputs
        # As in training, an agent's row needs no prompt.
        has_prompt = any((shows_row, template, self._options.prompt, inputs.has_questions, question.text))
        own = [*[question.column] * has_prompt, "images", *["videos"] * inputs.has_videos]
        names = [*own, *(name for name in inputs.other_columns if name not in (*own, "videos"))]
        if template and "extra_info" not in names and (missing := sorted(template.variables - {"content", *names})):
            raise UserError(
                f"the run's data.prompt_template reads {', '.join(missing)}: give --source a table with such columns"
            )
        # A fixed question has no options, and the converter leaves out Geometry3K's.
        has_options = (inputs.has_questions or question.text is None) and question.data_source != GEO3K_SOURCE
        read = template.variables if template else ()
        hidden = [] if has_options else [name for name in option_columns(names) if name not in read]
        data = self._settings.data
        data = replace(
            data,
            prompt_key=question.column * has_prompt,
            image_key="images",
            video_key="videos" * inputs.has_videos,
            answer_key="",
            ignore_columns=[name for name in (*data.ignore_columns, *hidden) if name not in own],
        )
        where = str(self._options.source)
        return Layout(names, dict.fromkeys(names), data, template, where, {}, lambda _: (), has_prompt)


def _references(found: Any) -> Any:
    """A file is given by its path, so that an error names it."""
    if isinstance(found, ImageFile):
        return found.path
    return list(map(_references, found)) if isinstance(found, list | tuple) else found
