from collections.abc import Sequence

from vlm_rl.envs.ocr.rewards import transcript_of
from vlm_rl.envs.vqa import VqaEnv
from vlm_rl.types import Row, Task


class OcrEnv(VqaEnv):
    def check(self, row: Row) -> None:
        transcript_of(row.ground_truth)

    def demonstrate(self, task: Task) -> Sequence[str]:
        return [transcript_of(task.row.ground_truth)]
