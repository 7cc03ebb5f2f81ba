"""What an evaluation found."""

from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet as pq

from vlm_rl.evaluation.differences import COLUMNS, RowScores, differences, minus, row_scores
from vlm_rl.evaluation.verdict import verdict
from vlm_rl.tracking.episodes import EpisodeTable, step_file
from vlm_rl.tracking.files import Record


@dataclass(slots=True)
class Evaluation:
    results: Record  # one model's object in eval.json
    episodes: EpisodeTable = field(default_factory=EpisodeTable)
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    control: "Evaluation | None" = None  # the same rows with their images shuffled
    others: dict[str, "Evaluation"] = field(default_factory=dict)  # of `data.val_sets`

    def row_scores(self) -> RowScores:
        return row_scores(self.episodes.read(COLUMNS))

    def compare_with_baseline(self, folder: Path, baseline: Record, stored_as: str = "baseline") -> None:
        """Add the paired gain to the results and the verdict. The baseline's episodes are read from the folder."""

        def stored(name: str) -> RowScores:
            path = step_file(folder / "evaluations", 0, name)
            return row_scores(pq.ParquetFile(path).read(COLUMNS).to_pylist()) if path.exists() else {}

        gain = minus(self.row_scores(), stored(stored_as))
        blind_gain = minus(self.control.row_scores(), stored(f"{stored_as}_shuffled_images")) if self.control else {}
        gains = differences(baseline=gain, gain_from_images=minus(gain, blind_gain))
        self.results["differences"] = self.results.get("differences", {}) | gains
        self.results["verdict"] = verdict(self.results, baseline)
        for name in self.others.keys() & baseline.get("val_sets", {}).keys():
            self.others[name].compare_with_baseline(folder, baseline["val_sets"][name], f"baseline_set_{name}")
