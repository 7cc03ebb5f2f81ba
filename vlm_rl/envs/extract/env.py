import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from vlm_rl.envs.base import BaseEnv, with_instruction
from vlm_rl.envs.extract.fields import Path, f1, fields_of, is_right, paths_in
from vlm_rl.envs.extract.parser import objects_in
from vlm_rl.envs.extract.truth import json_text, truth_of
from vlm_rl.envs.extract.values import plain
from vlm_rl.envs.options import require_text
from vlm_rl.envs.rewards import GroundTruths, RewardsConfig
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Metrics, Observation, Reply, Row, Task, Transition, text_of

log = logging.getLogger(__name__)

_LOGGED_FIELDS = 20
_ROWS_COUNTED = 1000  # to find the most common fields


class ExtractEnv(BaseEnv):
    """`fields` are the keys that are asked for and scored. `{fields}` in `instruction` lists them."""

    def __init__(self, rewards: RewardsConfig, instruction: str = "", fields: Sequence[str] | None = None) -> None:
        super().__init__(rewards)
        require_text("env.instruction", instruction)
        example = "as in env.fields=[date,total]"
        if fields is None:
            # A row's own keys would tell the model which fields its document has.
            if "{fields}" in instruction:
                raise UserError(f"env.instruction lists {{fields}}: give them, {example}")
        elif not (isinstance(fields, list | tuple) and fields and all(isinstance(key, str) for key in fields)):
            raise UserError(f"env.fields={fields!r} must list one or more keys as text, {example}")
        elif len(set(map(plain, fields))) < len(fields):
            raise UserError(f"env.fields={fields!r} repeats a key: list each one once")
        elif "{fields}" not in instruction:
            instruction = f"{instruction} Use these keys: {{fields}}.".lstrip()
        self.fields = fields or ()
        self.instruction = instruction.replace("{fields}", ", ".join(self.fields))
        self._logged: dict[bool, set[Path]] = {}
        self._has_warned = False

    def prepare(self, ground_truths: GroundTruths, evaluation: bool) -> None:
        super().prepare(ground_truths, evaluation)
        paths = Counter[Path]()
        for ground_truth in islice(ground_truths(), _ROWS_COUNTED):
            with suppress(BadRow):  # `check` names such rows
                paths.update(paths_in(self._truth(ground_truth)))
        self._logged[evaluation] = {path for path, _ in paths.most_common(_LOGGED_FIELDS)}
        if paths and not evaluation:
            self._refuse_unknown_fields(ground_truths)

    def check(self, row: Row) -> None:
        truth, prompt = self._truth(row.ground_truth), plain(text_of(row.messages) + self.instruction).replace("_", "")
        if not self._has_warned and (unnamed := [key for key in truth if plain(key).replace("_", "") not in prompt]):
            self._has_warned = True
            log.warning(
                f"The prompt of row {row.index} does not name the keys {unnamed!r:.200}, so only a warm start can "
                "teach them. To name them, set env.fields=[KEY,KEY], or describe them in env.instruction."
            )

    def reset(self, task: Task) -> tuple[Any, Observation]:
        if self.fields and task.row.ground_truth is not None:
            task = replace(task, row=replace(task.row, ground_truth=json_text(self._truth(task.row.ground_truth))))
        return task, with_instruction(task.row.messages, self.instruction)

    def step(self, state: Task, reply: Reply) -> Transition:
        result = super().step(state, reply)
        return result if result.reward is None else result._replace(info={**self._metrics(state, reply), **result.info})

    def demonstrate(self, task: Task) -> Sequence[str]:
        return [json_text(self._truth(task.row.ground_truth))]

    def _truth(self, ground_truth: Any) -> dict[str, Any]:
        truth = truth_of(ground_truth)
        by_key = {plain(key): value for key, value in truth.items()}
        return {key: by_key.get(plain(key)) for key in self.fields} or truth

    def _metrics(self, task: Task, reply: Reply) -> Metrics:
        """They are logged whichever reward parts are in use."""
        truth = truth_of(task.row.ground_truth)
        wanted, answers = fields_of(truth), list(map(fields_of, objects_in(reply.text)))
        score = min((f1(answer, wanted) for answer in answers), default=0.0)
        metrics = {"f1": score, "accuracy": float(score == 1), "answered": float(bool(answers))}
        logged = self._logged.get(task.evaluation)
        for path in islice((path for path in paths_in(truth) if logged is None or path in logged), _LOGGED_FIELDS):
            right = bool(answers) and all(is_right(answer, wanted, path) for answer in answers)
            metrics[f"{'.'.join(path)}_accuracy".lstrip("_")] = float(right)
        return metrics

    def _refuse_unknown_fields(self, ground_truths: GroundTruths) -> None:
        unseen = {plain(key): key for key in self.fields}
        for ground_truth in ground_truths() if unseen else ():
            with suppress(BadRow):
                for key in truth_of(ground_truth):
                    unseen.pop(plain(key), None)
            if not unseen:
                return
        if unseen:
            raise UserError(
                f"env.fields lists {list(unseen.values())}, which no training row has: "
                "give the outermost keys of the ground truth"
            )
