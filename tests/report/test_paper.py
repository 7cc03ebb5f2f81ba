"""Results and curves as CSV and PDF."""

import pandas as pd
import pytest
from scipy import stats

from tests.report.folders import episode, write_episodes, write_run
from vlm_rl.errors import UserError
from vlm_rl.report import figures, write_report
from vlm_rl.report.comparison import comparison_of
from vlm_rl.tracking.episodes import step_file

RIGHT = {"grpo": [6, 7, 9], "ppo": [3, 4, 4]}  # of ten rows, by seed


@pytest.fixture
def sweep(tmp_path):
    for name, counts in RIGHT.items():
        for seed, right in enumerate(counts):
            before, after = ({"reward": own / 10, "episodes": 10, "median_km": 5.0 + seed} for own in (2, right))
            config, metrics = {"algorithm": {"name": name}, "seed": seed}, [{"reward/mean": right / 20}] * 3
            run = write_run(tmp_path / "sweep" / f"{name}{seed}", metrics, config, baseline=before, model=after)
            for step, which, own in ((0, "baseline", 2), (3, "model", right)):
                rows = [episode(index, reward=float(index < own)) for index in range(10)]
                write_episodes(step_file(run / "evaluations", step, which), rows)
    stopped = {"algorithm": {"name": "ppo"}, "seed": 3}
    write_run(tmp_path / "sweep/stopped", [{"reward/mean": 9.0}], stopped, finished=False)
    return tmp_path / "sweep"


def test_the_table_has_a_row_for_each_setting_with_the_pages_intervals(sweep, caplog):
    table = pd.read_csv(write_report([sweep], sweep / "results.csv")).set_index("algorithm.name")
    for setting in comparison_of(sorted(filter(lambda one: one.is_dir(), sweep.iterdir())), sweep)["settings"]:
        row = table.loc[name := setting.label.partition("=")[2]]
        assert [row.reward_low, row.reward_high] == pytest.approx(setting.reward.interval, rel=1e-5)
        assert (row.seeds, row.baseline_reward) == (3, 0.2)
        assert [row.reward, row.gain_reward + 0.2] == pytest.approx([sum(RIGHT[name]) / 30] * 2, rel=1e-5)
    assert len(table) == 2 and "stopped is left out" in caplog.text

    # Nothing tells how much a median varies with the rows, so no interval is claimed.
    table = pd.read_csv(write_report([sweep], sweep / "table.csv", ["median_km"]))
    assert list(table.median_km) == [6, 6] and table.median_km_low.isna().all()
    with pytest.raises(UserError, match=r"acc is not in these runs: choose from .*reward"):
        write_report([sweep], sweep / "table.csv", ["acc"])


def test_curves_are_means_over_the_finished_seeds(sweep):
    curves = pd.read_csv(write_report([sweep], sweep / "curves.csv"))
    training = curves.query("data == 'training' and setting == 'algorithm=ppo'")
    rewards = [right / 20 for right in RIGHT["ppo"]]
    expected = stats.t.interval(0.95, 2, sum(rewards) / 3, stats.sem(rewards))
    assert list(training.step) == [1, 2, 3] and list(training.iloc[0][["low", "high"]]) == pytest.approx(expected, 1e-5)
    table = pd.read_csv(write_report([sweep], sweep / "results.csv"))
    assert list(curves.query("data == 'validation' and step == 3").low) == list(table.reward_low)


def test_the_figures_show_those_numbers_in_embedded_fonts(sweep, monkeypatch):
    drawn, save = [], figures.save
    monkeypatch.setattr(figures, "save", lambda figure, path: (drawn.append(figure), save(figure, path)))
    for name in ("curves.pdf", "results.pdf"):
        content = write_report([sweep], sweep / name).read_bytes()
        assert content.startswith(b"%PDF") and b"/FontFile2" in content and b"/Type3" not in content
    (validation, training), [results] = (figure.axes for figure in drawn)
    assert list(validation.lines[0].get_ydata()) == pytest.approx([0.2, 22 / 30])
    assert training.get_ylabel() == "Training reward" and len(validation.collections) == 2
    dots = [line.get_xdata()[0] for line in results.lines if line.get_marker() == "o"]
    assert dots == pytest.approx([0.2, 0.2, 22 / 30, 11 / 30])
