"""What an evaluation found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from vlm_rl.evaluation import labels, regressions
from vlm_rl.evaluation.differences import COLUMNS, RowScores, differences, minus, row_scores
from vlm_rl.evaluation.frequencies import beyond_frequencies
from vlm_rl.evaluation.labels import Answer, answers_of, label_metrics, labels_repeat
from vlm_rl.evaluation.regressions import row_means
from vlm_rl.evaluation.relabelled import relabelled
from vlm_rl.evaluation.rows import ROW_COLUMNS, Clusters, renumbered, same_rows
from vlm_rl.evaluation.uncertainty import paired_rows
from vlm_rl.evaluation.verdict import verdict
from vlm_rl.tracking.episodes import EpisodeTable, read_step, step_file
from vlm_rl.tracking.files import Record

_COMPARED = list(dict.fromkeys([*COLUMNS, *ROW_COLUMNS, *labels.COLUMNS, *regressions.COLUMNS]))


@dataclass(slots=True)
class Evaluation:
    results: Record  # one model's object in eval.json
    episodes: EpisodeTable = field(default_factory=EpisodeTable)
    thumbnails: Mapping[str, bytes] = field(default_factory=dict)
    control: "Evaluation | None" = None  # the same rows with their images shuffled
    others: dict[str, "Evaluation"] = field(default_factory=dict)  # of `data.val_sets`
    clusters: Clusters = field(default_factory=dict)
    frames_control: "Evaluation | None" = None  # the rows that have video, with its frames shuffled

    @property
    def controls(self) -> dict[str, "Evaluation"]:
        controls = {"shuffled_images": self.control, "shuffled_frames": self.frames_control}
        return {name: control for name, control in controls.items() if control}

    def row_scores(self) -> RowScores:
        return row_scores(self.episodes.read(COLUMNS))

    def label_metrics(self) -> Record:
        """Empty unless answers are labels."""
        answers = answers_of(self.episodes.read(labels.COLUMNS))
        return label_metrics(answers, self.clusters) if answers else {}

    def compare_with(self, folder: Path, baseline: Record, warm_start: Record | None = None, suffix: str = "") -> None:
        """Add the paired gains and the verdict. The earlier episodes are read from the folder.

        `suffix` is that of a further validation set's files.
        """
        self._compare_with_baseline(folder, f"baseline{suffix}")
        if warm_start:
            before = _stored(folder, f"warm_start{suffix}", warm_start["supervised_steps"])
            before = renumbered(before, same_rows(before, list(self.episodes.read(ROW_COLUMNS))))
            gain = minus(self.row_scores(), row_scores(before))
            self.results["differences"] |= differences(self.clusters, warm_start=gain)
        for name in self.others.keys() & baseline.get("val_sets", {}).keys():
            after_warm_start = warm_start and warm_start["val_sets"][name] | _step_counts(warm_start)
            self.others[name].results |= _step_counts(self.results)
            self.others[name].compare_with(folder, baseline["val_sets"][name], after_warm_start, f"_set_{name}")
        self.results["verdict"] = verdict(self.results, baseline, warm_start)

    def _compare_with_baseline(self, folder: Path, stored_as: str) -> None:
        """The paired gain, its controls and what got worse."""
        own, before = list(self.episodes.read(_COMPARED)), _stored(folder, stored_as)
        numbers = same_rows(before, own)  # a resumed run may have other data
        before, shared = renumbered(before, numbers), set(numbers.values())
        own = [episode for episode in own if episode["index"] in shared]
        gain, blind_gain = minus(row_scores(own), row_scores(before)), {}
        if self.control:
            blind = renumbered(_stored(folder, f"{stored_as}_shuffled_images"), numbers)
            blind_gain = minus(self.control.row_scores(), row_scores(blind))
        unordered = minus(self.frames_control.row_scores(), row_scores(before)) if self.frames_control else {}
        from_images = minus(gain, blind_gain)
        gains = differences(self.clusters, baseline=gain, gain_from_images=from_images, gain_without_order=unordered)
        self.results["differences"] = self.results.get("differences", {}) | gains
        answers = answers_of(own), answers_of(before)
        self._add_label_controls(*answers)
        self.results["regressions"] = regressions.regressions(own, before, answers, self.clusters)

    def _add_label_controls(self, model: Sequence[Answer], baseline: Sequence[Answer]) -> None:
        rows = {answer.row for answer in model} & {answer.row for answer in baseline}
        model, baseline = ([answer for answer in own if answer.row in rows] for own in (model, baseline))
        if not labels_repeat(model):
            return
        control = relabelled(baseline, self.clusters)
        after, before, renamed = (row_means((a.row, a.score) for a in own) for own in (model, baseline, control))
        metrics = label_metrics(control, self.clusters)
        metrics["intervals"] |= {"accuracy": paired_rows(renamed, self.clusters)["interval"]}
        self.results["relabelled_baseline"] = metrics | {
            "accuracy": fmean(renamed.values()),
            "episodes": len(control),
            "unlabelled": {"share": fmean(not answer.named for answer in baseline)},
            "gain": paired_rows({row: after[row] - before[row] for row in after}, self.clusters),
        }
        gaps = {
            "relabelled_baseline": paired_rows({row: after[row] - renamed[row] for row in after}, self.clusters),
            "frequency_matched_baseline": beyond_frequencies(model, baseline, self.clusters),
        }
        self.results["differences"] |= {name: {"accuracy": gap} for name, gap in gaps.items()}


def _step_counts(results: Record) -> Record:
    return {key: results[key] for key in ("supervised_steps", "rl_steps") if key in results}


def _stored(folder: Path, name: str, step: int = 0) -> list[Record]:
    return read_step(step_file(folder / "evaluations", step, name), _COMPARED)
