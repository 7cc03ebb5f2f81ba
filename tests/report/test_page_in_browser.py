import io
import json
import shutil
import sys

import pytest
from PIL import Image

from tests.helpers import colour_overrides
from tests.report.folders import episode, write_episodes, write_lines, write_run
from tests.report.pages import centre, chart, drawn, texts
from vlm_rl.config import command as config
from vlm_rl.main import train
from vlm_rl.report import refresh
from vlm_rl.tracking.episodes import step_file
from vlm_rl.utils.disk import locked

MARKUP = '<b>bold</b></script><!--<script><img src=x onerror="alert(1)"> &amp; {{ 7 * 7 }} %{y}'


def test_the_verdict_comes_first_and_curves_mark_the_stages(visit, report):
    page = visit(report)
    assert page.locator("section").first.get_attribute("id") == "verdict"
    assert texts(page, "#verdict .sentences li") == ["It looks."]
    figures = [" ".join(text.split()) for text in texts(page, ".tile strong")]
    assert figures == ["0.250", "0.750 0.500 to 0.900", "0.125", "0.375"]

    assert drawn(page, chart("Reward")) == {"training": [0.1, 0.2, 0.3], "held out": [0.25, 0.75]}
    assert page.locator(f"{chart('Reward')} .stage").evaluate_all("all => all.map(one => one.dataset.step)") == [
        "1",
        "3",
    ]
    assert "hard from step 3" in page.text_content(".stages")
    page.get_by_role("button", name="training").click()
    assert list(drawn(page, chart("Reward"))) == ["held out"]


def test_whatever_a_run_holds_stays_text(visit, tmp_path):
    results = {
        "reward": 0.5,
        "by_category": {MARKUP: {"reward": 0.5, "episodes": 1}},
        "constant_answer": {"reward": 0.1, "reply": "<b>\ud83d</b>"},
        "verdict": [{"level": '"><b>', "text": MARKUP}],
    }
    metrics = [{"reward/format": 0.5, f"reward/{MARKUP}": 0.5, "curriculum/stage": stage} for stage in (0, 1)]
    settings = {"curriculum": {"stages": [{"name": MARKUP}] * 2}, "env": {MARKUP: MARKUP, "api_key": "sk-private"}}
    folder = write_run(tmp_path / "<b>run", metrics, settings, model=results)
    write_lines(folder / "events.jsonl", [{"step": 1, "kind": "collapse", "text": MARKUP}])
    replies = [MARKUP, "", "\u202eשלום עולם\u2028\x00", "x" * 1_000_000 + "the answer"]
    labels = {"category": MARKUP, "prompt": MARKUP, "ground_truth": json.dumps(MARKUP), "image_digests": ["toString"]}
    episodes = [episode(row, reply, **labels) for row, reply in enumerate(replies + ["more"] * 8)]
    write_episodes(step_file(folder / "evaluations", 2, "model"), episodes)

    page = visit(refresh(folder), width=360)
    page.select_option("[name=category]", MARKUP)
    shown = texts(page, ".reply")
    assert shown[:3] == replies[:3]
    assert "characters left out" in shown[3] and shown[3].endswith("the answer")
    page.click("#show-more")
    assert (len(shown), page.locator(".card").count()) == (10, 12)
    assert texts(page, ".card:first-child > div > .labelled .text") == [MARKUP, MARKUP]
    assert texts(page, "#verdict > .sentences li") == [MARKUP]
    assert MARKUP in page.text_content("#warnings") and MARKUP in texts(page, ".results th")
    assert page.text_content("h1") == "<b>run"
    assert page.locator("img, b:not(.stages b)").count() == 0
    assert "sk-private" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    parts = chart("Reward parts")
    assert list(drawn(page, parts)) == [MARKUP, "format"]
    page.hover(f"{parts} .plot")
    assert "<b>bold</b>" in page.text_content("#tooltip")


def test_a_curve_zooms_to_a_dragged_range_and_back(visit, report):
    page, labels = visit(report), f"{chart('Reward')} text"
    plot = page.locator(f"{chart('Reward')} .plot")
    whole, (x, y) = texts(page, labels), centre(plot)
    page.mouse.move(x - 40, y)
    page.mouse.down()
    page.mouse.move(x + 20, y)
    page.mouse.up()
    assert texts(page, labels) != whole
    plot.dblclick()
    assert texts(page, labels) == whole


def test_the_page_follows_the_systems_theme(visit, report):
    page, brightness = visit(report), {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shot = Image.open(io.BytesIO(page.locator(chart("Reward")).screenshot())).convert("L")
        brightness[scheme] = shot.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    assert brightness["dark"] < 60 and brightness["light"] > 200


def test_a_sweep_over_algorithm_and_learning_rate_ends_in_one_page(visit, tiny, tmp_path, monkeypatch, capsys):
    folder, grid = tmp_path / "sweep", ["algorithm=ppo,grpo", "optim.lr=0.01,0.001", "eval.num_episodes=2"]
    fixed = colour_overrides(tiny("smolvlm"), folder)
    fixed = [item for item in fixed if not item.startswith(("optim.lr", "eval.num_episodes"))]
    monkeypatch.setattr(sys, "argv", ["main", "--multirun", *fixed, *grid])
    monkeypatch.setattr(config, "log_to_console", lambda: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    config.run_command(train, "")
    shown = capsys.readouterr().out
    assert str(folder / "3" / "report.html") in shown and shown.endswith(f"{folder / 'report.html'}\n")

    page = visit(folder / "report.html")
    heading, *rows = (texts(row, "th, td") for row in page.locator("#runs tr").all())
    assert heading[1:6] == ["algorithm.name", "optim.lr", "Training time", "Reply tokens", "Held-out reward"]
    assert [row[1:3] for row in rows] == [["ppo", "0.01"], ["ppo", "0.001"], ["grpo", "0.01"], ["grpo", "0.001"]]
    rewards = [json.loads((folder / f"{job}/eval.json").read_text())["model"]["reward"] for job in range(4)]
    assert [float(row[5].split()[0]) for row in rows] == pytest.approx(rewards, abs=1e-3)
    curves = drawn(page, chart("Training reward"))
    assert [len(curve) for curve in curves.values()] == [2] * 4
    assert "3 (algorithm=grpo, optim.lr=0.001)" in curves
    assert page.locator("#missing").count() == 0 and "cannot be listed" not in page.text_content("#verdict")

    shutil.rmtree(folder / "3")
    (folder / "2/summary.json").unlink()
    page = visit(refresh(folder))
    assert texts(page, "#verdict li")[0].startswith("No winner yet: 2 of the 4 jobs have not finished.")
    assert [texts(row, "th, td") for row in page.locator("#missing tr").all()][1:] == [
        ["2", "algorithm=grpo optim.lr=0.01", "unfinished: stopped or killed at step 2 of 2"],
        ["3", "algorithm=grpo optim.lr=0.001", "not started"],
    ]


def test_the_warm_start_stands_between_the_untrained_model_and_rl(visit, warm_started):
    page = visit(warm_started)
    assert "warm start + grpo" in page.text_content("header")
    assert [" ".join(text.split()) for text in texts(page, ".tile")] == [
        "Untrained 0.250",
        "Warm start, step 2 0.625",
        "After RL, step 4 0.750",
        "RL minus warm start +0.125 0.050 to 0.200 reward, paired on 80 rows, p = 0.004",
    ]
    assert drawn(page, chart("Reward"))["held out"] == [0.25, 0.625, 0.75]
    assert list(drawn(page, chart("Supervised loss")).values()) == [[2.0, 1.0]]
    marks = page.locator("#curves > .charts .boundary").evaluate_all("all => all.map(one => one.dataset.step)")
    assert marks == ["2"] * page.locator("#curves > .charts figure").count()
    assert texts(page, ".card:first-child .reply") == ["baseline", "warm_start", "model"]


def test_a_tap_shows_a_curves_values_until_the_next_one(visit, warm_started):
    page = visit(warm_started, width=360)
    page.tap(f"{chart('Reward')} .plot")
    assert page.is_visible("#tooltip") and "0.625 at step 2: held out" in page.text_content("#tooltip")
    page.tap("#curves h2")
    assert page.is_hidden("#tooltip")


def test_a_page_says_whether_its_run_is_running_silent_or_stopped(visit, tmp_path, monkeypatch):
    unfinished = write_run(tmp_path / "run", [{}], finished=False)
    with locked(unfinished):
        page = visit(refresh(unfinished))
        assert "running, at step 1 of 3" in page.text_content("header") and "killed" not in page.text_content(
            "#progress"
        )
        monkeypatch.setattr("vlm_rl.report.pages.QUIET_SECONDS", 0)
        assert "probably killed" in visit(refresh(unfinished)).text_content("#progress")
    assert "stopped or killed at step 1 of 3" in (page := visit(refresh(unfinished))).text_content("header")
    assert "no checkpoint" in page.text_content("#progress") and "resumes" not in page.text_content("#progress")
    (unfinished / "checkpoints/step_1").mkdir(parents=True)
    assert "resumes it from its checkpoint of step 1" in visit(refresh(unfinished)).text_content("#progress")
