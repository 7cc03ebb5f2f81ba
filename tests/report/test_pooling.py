import numpy as np
import pytest

from tests.report.folders import episode, html_of, write_episodes, write_run
from vlm_rl.report import refresh
from vlm_rl.report.comparison import comparison_of
from vlm_rl.report.pooling import Noise, Pool
from vlm_rl.tracking.episodes import step_file


def sweep(folder, shares, **more):
    """`shares` has, for each rate, the rows of 100 that each seed gets right."""
    for rate, own in shares.items():
        for seed, right in enumerate(own):
            config = {"optim": {"lr": rate}, "seed": seed, **{key: values[rate] for key, values in more.items()}}
            run = write_run(folder / f"{rate}-{seed}", [{}], config, model={"reward": right / 100})
            rows = [episode(row, reward=float(row < right)) for row in range(100)]
            write_episodes(step_file(run / "evaluations", 1, "model"), rows)
    return comparison_of(sorted(folder.iterdir()), folder / "report.html")


def test_the_luckiest_run_does_not_win(tmp_path):
    found = sweep(tmp_path, {1: [90, 40, 50], 2: [62, 63, 64]})
    assert [(one.label, len(one.places), round(one.reward.value, 3)) for one in found["settings"]] == [
        ("optim.lr=2", 3, 0.63),
        ("optim.lr=1", 3, 0.6),
    ]
    assert found["verdict"] == [{"level": "warning", "text": "No winner: optim.lr=2 is within noise of optim.lr=1."}]
    assert html_of(refresh(tmp_path)).partition('id="pooled"')[2].partition("</table>")[0].count("<tr>") == 3


def test_seeds_with_their_own_feature_caches_are_one_setting(tmp_path):
    for seed in range(2):
        config = {"seed": seed, "model": {"vision_cache_dir": f"features_{seed}"}}
        write_run(tmp_path / str(seed), [{}], config, model={"reward": 0.5})
    [setting] = comparison_of(sorted(tmp_path.iterdir()), tmp_path / "report.html")["settings"]
    assert setting.places == [0, 1]


def test_pairing_finds_a_gain_that_the_two_intervals_hide(tmp_path):
    found = sweep(tmp_path, {1: [50, 51, 49], 2: [62, 63, 61]})
    best, other = found["settings"]
    assert other.reward.interval[1] > best.reward.interval[0] and other.behind.interval[1] < 0
    assert found["verdict"][0]["level"] == "good" and found["verdict"][0]["text"].startswith("optim.lr=2 is ahead")


@pytest.mark.parametrize(
    ("shares", "more", "words"),
    [
        ({1: [20], 2: [90]}, {}, "one seed does not tell"),
        ({1: [20, 21], 2: [90, 91]}, {"env": {1: {"a": 1}, 2: {"a": 2}}}, "on another task"),
        ({1: [20, 90]}, {}, "0.550 over 2 seeds"),
    ],
)
def test_no_winner_is_named_without_grounds(tmp_path, shares, more, words):
    first = sweep(tmp_path, shares, **more)["verdict"][0]
    assert words in first["text"] and first["level"] != "good"


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_equal_settings_are_seldom_told_apart(seeds):
    random = np.random.default_rng(seeds)

    def pool(difficulty):
        rewards = 1.0 * (random.random((seeds, 60)) < difficulty + random.normal(0, 0.1, (seeds, 1)))
        rows = [dict(enumerate(own)) for own in rewards]
        return Pool(rewards.mean(axis=1).tolist(), rows, dict.fromkeys(range(60), ()), Noise(0, 1))

    intervals = [pool(own).minus(pool(own)).interval for own in random.uniform(0.2, 0.8, (200, 60))]
    assert np.mean([low > 0 or high < 0 for low, high in intervals]) <= 0.05
