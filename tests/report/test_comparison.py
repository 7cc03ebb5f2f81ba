import pytest

from tests.report.folders import data_of, html_of, write_lines, write_run, write_sweep_file, write_warm_started
from vlm_rl.report import refresh, write_report
from vlm_rl.report.comparison import comparison_of
from vlm_rl.report.runs import Run
from vlm_rl.tracking.history import training_seconds


def compared(*folders, sweeps=()):
    return comparison_of(folders, folders[0].parent / "page.html", sweeps)


def sentences(comparison):
    return " ".join(one["text"] for one in comparison["verdict"])


def test_rl_and_supervised_runs_are_compared_with_their_time_tokens_and_other_sets(tmp_path):
    def results(reward, other):
        return {"reward": reward, "val_sets": {"<b>ocr": {"reward": other}}}

    before, middle = results(0.25, 0.875), results(0.5, 0.75)
    rl = write_warm_started(tmp_path / "a/deep/rl", baseline=before, warm_start=middle, model=results(0.75, 0.25))
    sft = write_warm_started(tmp_path / "b/sft", 0, baseline=before, warm_start=middle, model=middle)
    found = compared(rl, sft)
    assert [
        (
            row["name"],
            row["settings"]["algorithm.name"],
            row["seconds"],
            row["tokens"],
            row["scores"]["Gain from RL"][0],
        )
        for row in found["rows"]
    ] == [("rl", "warm start + grpo", 180, 34, 0.25), ("sft", "supervised", 60, 14, None)]
    assert "RL trained for 3.0 min, and the best supervised one for 1.0 min" in sentences(found)
    [table] = found["val_sets"]
    assert [[one.value for one in scores] for _, scores in table.rows] == [
        [0.875, 0.25, -0.625, -0.5],
        [0.875, 0.75, -0.125, None],
    ]
    page = write_report([rl, sft], tmp_path / "page.html")
    assert "Validation set &lt;b&gt;ocr" in html_of(page)
    curves = data_of(page)["curves"]
    assert [line["x"] for line in curves["main"][1]["lines"]] == [[0, 1, 3], [0, 1]]
    assert [(mark["step"], mark["colour"]) for mark in curves["boundaries"]] == [(2, 0)]


def test_training_time_leaves_out_evaluations_and_pauses(tmp_path):
    """Step 2 follows an evaluation of 100 seconds, and step 3 a resume."""
    times = [(10, 1010), (110, 1120), (10, 9000)]
    folder = write_run(tmp_path / "run", [{"time/step": step, "time/unix": unix} for step, unix in times])
    ends = {0: 1000, 1: 1110, 2: 1200}
    evaluations = [{"step": step, "name": "model", "time/unix": end, "results": {}} for step, end in ends.items()]
    write_lines(folder / "evaluations.jsonl", evaluations)
    assert Run.read(folder).seconds_by_step == {0: 0, 1: 10, 2: 20, 3: 30}
    assert training_seconds(folder, 2) == 20  # what trainer.max_minutes counts on resuming


def test_a_warm_start_is_never_credited_to_the_algorithm(tmp_path):
    results = {"baseline": {"reward": 0.25}, "model": {"reward": 0.75}}
    older, supervised = (write_warm_started(tmp_path / str(steps), steps, **results) for steps in (2, 0))
    assert "not measured apart" in html_of(refresh(older))
    assert "not measured apart" in sentences(compared(older, supervised))
    page = html_of(refresh(supervised)).partition('id="settings"')[0]
    assert "Supervised, step 2" in page and "no RL step" in page and "grpo" not in page


def test_an_evaluation_from_within_the_warm_start_is_not_called_rl(tmp_path):
    folder = write_warm_started(tmp_path / "run", finished=False)
    names = ["baseline", "model", "warm_start"]
    history = [{"step": step, "name": name, "results": {"reward": step}} for step, name in enumerate(names)]
    write_lines(folder / "evaluations.jsonl", history)
    page = html_of(refresh(folder))
    assert "Warm start, step 2" in page and "RL, step" not in page


def test_a_run_that_its_time_limit_ended_is_finished(tmp_path):
    folder = write_run(tmp_path / "run", [{}], {"trainer": {"total_steps": 9, "max_minutes": 1}}, model={"reward": 1})
    found = compared(folder)
    assert found["rows"][0]["status"].endswith("at its time limit") and found["settings"] and not found["missing"]


@pytest.mark.parametrize(("subdir", "started"), [("${hydra.job.num}", "0123"), ("${seed}_${optim.lr}", "dcba")])
def test_an_unfinished_sweep_lists_its_missing_jobs_and_names_no_winner(tmp_path, subdir, started):
    overrides = ["seed=range(2)", "+env.labels=[a,b]", "+env.prompt='a,b'", "+env.key=(hidden)"]
    write_sweep_file(tmp_path, overrides, subdir, params={"optim.lr": "1,2,3"})
    rates = [1, 1, 2, 2] if started.isdigit() else [1, 1, 3, 3]
    for place, (name, rate) in enumerate(zip(started, rates, strict=True)):
        config = {"optim": {"lr": rate}, "seed": place % 2}
        write_run(tmp_path / name, [{}], config, model={"reward": rate / 4 + place / 1000})
    folders = [tmp_path / name for name in started]
    assert compared(*folders)["verdict"][0]["level"] == "good"

    found, left = compared(*folders, sweeps=[tmp_path]), 5 - rates[-1]
    assert [job["overrides"] for job in found["missing"]] == [f"optim.lr={left} seed={seed}" for seed in (0, 1)]
    assert "2 of the 6 jobs have not finished" in sentences(found) and "ahead" not in sentences(found)


def test_a_sweep_whose_jobs_cannot_be_listed_says_so(tmp_path):
    write_sweep_file(tmp_path, ["algorithm=glob(*)"])
    write_run(tmp_path / "0", [{}], model={"reward": 0.5})
    assert "some may not have started" in html_of(refresh(tmp_path))


def test_a_warning_names_the_run_whose_figures_it_gives(tmp_path):
    def run(seed):
        verdict = [{"check": "truncated", "level": "warning", "text": f"{seed}0% were cut off."}] * (seed > 0)
        return write_run(tmp_path / f"s{seed}", [{}], {"seed": seed}, model={"reward": 0.5, "verdict": verdict})

    assert "In run s1: 10% were cut off. This check flags 2 of the 3 seeds" in sentences(compared(*map(run, range(3))))


def test_names_stay_short_however_much_the_runs_differ(tmp_path):
    def run(name, **config):
        return write_run(tmp_path / name, [{}], config, model={"reward": 0.5})

    paths = [run(f"{name}/0", model={"path": f"/{'long/' * 20}{name}"}) for name in "ab"]
    assert [row["label"] for row in compared(*paths)["rows"]] == ["a/0 (path=a)", "b/0 (path=b)"]
    many = [run(name, **{f"setting_{number}": name for number in range(9)}) for name in "xy"]
    assert [one.label for one in compared(*many)["settings"]] == ["run x", "run y"]
