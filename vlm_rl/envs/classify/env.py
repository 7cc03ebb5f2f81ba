import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vlm_rl.envs.base import BaseEnv, with_instruction
from vlm_rl.envs.classify.rewards import Accuracy, label_of
from vlm_rl.envs.options import require_text
from vlm_rl.envs.rewards import GroundTruths, RewardsConfig
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Observation, Row, Task

log = logging.getLogger(__name__)

_ACCURACY = "vlm_rl.envs.classify.rewards.Accuracy"


class ClassifyEnv(BaseEnv):
    """`{labels}` in `instruction` lists `labels`."""

    def __init__(self, rewards: RewardsConfig, instruction: str = "", labels: Sequence[Any] | None = None) -> None:
        require_text("env.instruction", instruction)
        self._known = Accuracy(labels)
        # The data's own labels differ from file to file, and a model must be evaluated on the prompt that it learned.
        if "{labels}" in instruction and labels is None:
            raise UserError("env.instruction lists {labels}: give them, as in env.labels=[cat,dog]")
        self.instruction = instruction.replace("{labels}", ", ".join(self._known.labels))
        parts = dict(rewards)
        for name, part in parts.items():
            if isinstance(part, Mapping) and part.get("_target_") == _ACCURACY:
                parts[name] = {"labels": labels, **part}
        super().__init__(parts)

    def prepare(self, ground_truths: GroundTruths, evaluation: bool) -> None:
        super().prepare(ground_truths, evaluation)
        before = self._known.labels.lookalikes()
        self._known.prepare(ground_truths, evaluation)
        if (lookalikes := self._known.labels.lookalikes()) != before:
            log.warning(
                f"Some labels differ only in case or separators, and are scored as different classes: "
                f"{lookalikes!r:.300}. If they are one class, spell it one way, or list the classes in env.labels."
            )

    def known_answers(self) -> Iterable[str]:
        return self._known.labels

    def reset(self, task: Task) -> tuple[Any, Observation]:
        return task, with_instruction(task.row.messages, self.instruction)

    def check(self, row: Row) -> None:
        label = label_of(row.ground_truth)
        if self._known.is_fixed and not self._known.labels.has(label):
            raise BadRow(f"its label {label!r} is not in env.labels: add it there, or correct the row")

    def demonstrate(self, task: Task) -> Sequence[str]:
        label = label_of(task.row.ground_truth)
        return [(self._known.labels.has(label) and self._known.labels.spelling(label)) or label]
