import json
import logging
import re
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import pyarrow.parquet as pq
import pytest

from tests.helpers import train_colours
from tests.report.folders import data_of, episode, html_of, write_episodes, write_lines, write_long_run, write_run
from vlm_rl.errors import UserError
from vlm_rl.evaluation import Evaluation
from vlm_rl.evaluation.storage import write_evaluation
from vlm_rl.report import refresh, write_report
from vlm_rl.report.curves import thinned
from vlm_rl.tracking.episodes import step_file

STEPS = [{"reward/mean": 0.1}, {"reward/mean": None}, {"reward/mean": 0.3}]


def test_a_run_of_ten_thousand_steps_stays_small_and_says_what_it_left_out(tmp_path, monkeypatch):
    folder, opened, parquet_file = write_long_run(tmp_path / "run"), set(), pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda path: opened.add(path) or parquet_file(path))
    page = refresh(folder)

    assert 6_000_000 < page.stat().st_size < 15_000_000  # the budget is used, and holds
    assert len(opened) < 50
    html, data = html_of(page), data_of(page)
    for note in ("mean of 25 steps", "of 1,280,000 training episodes", "50 largest of 1,000", "a sample of 300"):
        assert note in html
    assert {None, 1, 10_000} <= {card["step"] for card in data["browser"]["cards"]}
    assert [stage["step"] for stage in data["curves"]["stages"]] == [1, 2501, 5001, 7501]


def test_thinning_averages_spans_and_passes_over_gaps():
    records = [{"step": step, "kl": value} for step, value in enumerate([1, 3, None, None, None, 5, 7], 1)]
    assert thinned(records, "kl", 2) == {"x": [2, 6, 7], "y": [2, 5, 7]}


def test_a_run_in_progress_is_shown_up_to_its_last_whole_step(tmp_path):
    folder = write_run(tmp_path / "run", STEPS[:1], finished=False, baseline={"reward": 0.25})
    write_episodes(step_file(folder / "episodes", 1), [episode()])
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "rew')
    page = refresh(folder)
    assert "at step 1 of 3" in html_of(page) and "Only the baseline" in html_of(page)
    assert [card["step"] for card in data_of(page)["browser"]["cards"]] == [1]


def test_without_a_stored_verdict_the_page_claims_no_gain(tmp_path):
    folder = write_run(tmp_path / "run", STEPS, baseline={"reward": 0.25}, model={"reward": 0.5})
    assert "no test of whether a difference is noise" in html_of(refresh(folder))
    assert "Nothing has been evaluated" in html_of(refresh(write_run(tmp_path / "other", STEPS)))


def test_a_sweep_lists_unfinished_failed_and_damaged_jobs(tmp_path):
    def job(name, reward, **more):
        results = {"reward": reward, "intervals": {"reward": [reward - 0.2, reward + 0.2]}}
        return write_run(tmp_path / name, STEPS, {"seed": int(name), "data": {"val": name}}, model=results, **more)

    (tmp_path / "multirun.yaml").touch()
    (tmp_path / ".submitit/1").mkdir(parents=True)
    (tmp_path / "3").mkdir()
    (job("0", 0.9) / "provenance.json").write_text('{"format": 99}')
    job("2", 0.5, finished=False)
    refresh(job("10", 0.6))

    html = html_of(refresh(tmp_path))
    statuses = [
        "upgrade vlm_rl",
        "stopped or killed at step 3",
        "failed or starting",
        'href="10/report.html"',
        "finished 3",
    ]
    assert [html.index(status) for status in statuses] == sorted(map(html.index, statuses))
    for sentence in ("No winner yet: 3 of the 4 jobs have not finished", "differ in data.val", "cannot be listed"):
        assert sentence in html


def test_a_setting_is_a_column_unless_it_follows_from_the_algorithm(tmp_path):
    for place, (name, size, kl) in enumerate([("ppo", 1, 0), ("grpo", 5, 0), ("grpo", 5, 0.1)]):
        write_run(tmp_path / str(place), STEPS, {"algorithm": {"name": name, "group_size": size, "kl_coef": kl}})
    table, _, rest = html_of(write_report([tmp_path], tmp_path / "all.html")).partition('id="differences"')
    assert "<th>algorithm.kl_coef</th>" in table
    assert "group_size" not in table and "group_size" in rest


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("provenance.json", '{"format": 99}', "upgrade vlm_rl"),
        ("config.yaml", "a: [", "cannot read .*config.yaml"),
        ("summary.json", "[]", "cannot read .*summary.json"),
        ("episodes/step_00000001.parquet", "cut off", "cannot read .*step_00000001.parquet"),
    ],
)
def test_a_damaged_folder_is_refused_by_name_and_only_warns_a_run(
    tmp_path, caplog, monkeypatch, name, content, message
):
    folder = write_run(tmp_path / "run", STEPS)
    earlier = refresh(folder).read_bytes()
    (folder / "episodes").mkdir()
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        write_report([folder], tmp_path / "page.html")
    monkeypatch.setattr(logging.getLogger("vlm_rl"), "propagate", True)
    assert refresh(folder) is None
    assert "was not written" in caplog.text
    assert (folder / "report.html").read_bytes() == earlier


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("missing", "page.html", "is not a folder"),
        ("empty", "page.html", "holds no run"),
        ("run", "run/metrics.jsonl", "ends in .html"),
        ("run", "run/config.yaml/page.html", "cannot write"),
    ],
)
def test_wrong_paths_are_explained(tmp_path, folder, out, message):
    write_run(tmp_path / "run", STEPS)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        write_report([tmp_path / folder], tmp_path / out)


def test_the_command_needs_neither_torch_nor_hydra(tmp_path):
    runs = [write_run(tmp_path / name, STEPS) for name in ("a", "b")]
    command = [sys.executable, "-X", "importtime", "-m", "vlm_rl.report", *runs, "--out", tmp_path / "new/page.html"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "jinja2" in imports and not {"torch", "hydra", "omegaconf"} & set(imports)
    assert "Comparison of 2 runs" in html_of(tmp_path / "new/page.html")


def test_two_jobs_may_write_one_page_at_once(tmp_path, monkeypatch):
    folder = write_run(tmp_path / "run", STEPS)

    def another_job_finishes_first(_):
        monkeypatch.undo()
        assert refresh(folder)

    monkeypatch.setattr("vlm_rl.utils.disk.sync", another_job_finishes_first)
    assert refresh(folder) == folder / "report.html" and not list(folder.glob(".*.partial"))


def test_of_many_rows_the_worst_the_best_and_the_most_changed_are_kept_with_their_images(tmp_path):
    def evaluation(rewards):
        rows = [episode(row, reward=rewards.get(row, 0.5), prompt=f"row {row}") for row in range(900)]
        found = Evaluation(
            {"reward": 0.5, "episodes": 900}, thumbnails={f"picture{row}": b"jpeg" for row in range(900)}
        )
        found.episodes.add(rows)
        return found

    model = evaluation({7: 0.0, 301: 1.0, 555: None})
    write_evaluation(tmp_path, model, evaluation({7: 0.0, 301: 1.0, 123: 0.45, 777: 0.55}))
    browser = data_of(refresh(tmp_path))["browser"]
    rows = {card["row"] for card in browser["cards"]}
    assert len(rows) == 200 and {7, 301, 555, 123, 777} <= rows
    assert browser["images"].keys() == {f"picture{row}" for row in rows}
    assert len(list((tmp_path / "thumbnails").iterdir())) <= 400


def test_the_image_of_the_farthest_miss_is_kept_among_equal_rewards(tmp_path):
    info = json.dumps({"_guess_position": [0, 0], "distance_km": 9000})
    found = Evaluation({"reward": 0.0}, thumbnails={f"picture{row}": b"jpeg" for row in range(900)})
    found.episodes.add([episode(row, reward=0.0, info=info if row == 451 else "{}") for row in range(900)])
    write_evaluation(tmp_path, found, None)
    assert (tmp_path / "thumbnails/picture451.jpg").exists()


def test_before_is_joined_to_the_same_row_or_to_none(tmp_path):
    folder = write_run(tmp_path / "run", STEPS, baseline={"reward": 0.25}, model={"reward": 0.5})
    write_episodes(step_file(folder / "evaluations", 0, "baseline"), [episode(0, "of 0"), episode(1, "of 1")])
    now = [episode(0, image_digests=["picture1"]), episode(1, image_digests=["new"])]
    write_episodes(step_file(folder / "evaluations", 3, "model"), now)
    moved, new = data_of(refresh(folder))["browser"]["cards"]
    assert moved["columns"][0]["episodes"][0]["turns"][0]["reply"] == "of 1"
    assert [column["title"] for column in new["columns"]] == ["After"]


def test_secrets_that_an_earlier_release_stored_stay_off_the_page(tmp_path):
    url = "https://me:Zq81xW7pLm42@host/v1"
    folder = write_run(tmp_path / "run", STEPS, {"env": {"url": url}, "data": {"val": url}}, model={"reward": 0.5})
    write_lines(folder / "events.jsonl", [{"step": 1, "kind": "failed", "text": f"{url} is down"}])
    write_episodes(step_file(folder / "episodes", 1), [episode(info=json.dumps({"error": url}))])
    write_run(tmp_path / "other", STEPS, {"env": {"url": "none"}}, model={"reward": 0.5})
    for page in (refresh(folder), refresh(tmp_path)):
        assert "Zq81xW7pLm42" not in page.read_text() and "@host/v1" in page.read_text()


class Watcher:
    """Notes what the page says after each step, and stops the run when told to."""

    seen: ClassVar = []

    def __init__(self, folder, stop_at):
        self.page, self.stop_at = Path(folder, "report.html"), stop_at

    def on_step(self, step, metrics, groups):
        self.seen.append(html_of(self.page).partition("<header>")[2].partition("</header>")[0])
        if step == self.stop_at:
            raise KeyboardInterrupt


def test_the_page_is_current_while_a_run_goes_on_and_after_it_stops(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_rl.tracking.run_log.REPORT_SHARE", 1)
    folder, key = tmp_path / "run", "+trainer.callbacks.watch"
    watch = [f"{key}._target_={__name__}.Watcher", f"{key}.folder={folder}", f"{key}.stop_at=4"]
    train_colours(tiny("qwen2_vl"), folder, *watch)
    assert "finished 2 steps" in html_of(folder / "report.html")
    with pytest.raises(KeyboardInterrupt):
        train_colours(tiny("qwen2_vl"), folder, *watch, "trainer.total_steps=5")
    assert [re.search("running, at step (.)", header)[1] for header in Watcher.seen] == ["0", "1", "2", "3"]
    assert "stopped or killed at step 4 of 5" in html_of(folder / "report.html")
