import io
import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.helpers import colour_overrides
from tests.report.folders import episode, write_episodes, write_lines, write_pictures, write_run, write_warm_started
from vlm_rl.config import command as config
from vlm_rl.envs.geospot.gazetteer import gazetteer
from vlm_rl.eval import evaluate
from vlm_rl.main import train
from vlm_rl.report import refresh
from vlm_rl.tracking.episodes import step_file
from vlm_rl.utils.disk import locked

MARKUP = '<b>bold</b></script><!--<script><img src=x onerror="alert(1)"> &amp; {{ 7 * 7 }} %{y}'


def drawn(page, selector):
    """Each trace's name and y."""
    return dict(page.locator(f"{selector} .trace").evaluate_all("all => all.map(one => [one.line.name, one.line.y])"))


def chart(title):
    return f'figure:has(figcaption:text-is("{title}"))'


def texts(page, selector):
    return page.locator(selector).all_text_contents()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Three steps of two groups. A reply names its step, row and reward."""
    metrics = [
        {"reward/mean": step / 10, "policy/entropy": 1.0, "curriculum/stage": step // 3, "episodes/count": 6}
        for step in (1, 2, 3)
    ]
    model = {
        "reward": 0.75,
        "episodes": 2,
        "intervals": {"reward": [0.5, 0.9]},
        "shuffled_images": {"reward": 0.125},
        "constant_answer": {"reward": 0.375, "reply": "yes"},
        "verdict": [{"level": "good", "text": "It looks."}],
    }
    stages = {"curriculum": {"stages": [{"name": "easy"}, {"name": "hard"}]}}
    folder = write_run(tmp_path_factory.mktemp("page") / "run", metrics, stages, baseline={"reward": 0.25}, model=model)
    for step in (1, 2, 3):
        episodes = [
            episode(row, f"{step} {row} {reward}", reward, category=category, advantage=reward and reward - 0.5)
            for row, category in enumerate(["count", "colour"])
            for reward in (None, 0.25, 1.0)
        ]
        write_episodes(step_file(folder / "episodes", step), episodes)
    zoomed = {
        "turn_observations": ["", "<image>Closer."],
        "turn_image_digests": [[], ["crop"]],
        "turn_replies": ["zoom", "coat"],
        "turn_rewards": [0.0, 1.0],
    }
    evaluations = folder / "evaluations"
    write_episodes(step_file(evaluations, 0, "baseline"), [episode(1, "hat", 0.5), episode(0, "dog", 0.0)])
    write_episodes(step_file(evaluations, 3, "model"), [episode(0, **zoomed), episode(1, "cap", 0.5)])
    write_episodes(step_file(evaluations, 3, "model_shuffled_images"), [episode(0, "cap", image_digests=["picture1"])])
    write_pictures(folder, ["picture0", "picture1", "crop"])
    return refresh(folder)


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


def test_episodes_are_paired_and_filtered_on_a_phone(visit, report):
    page = visit(report, width=360)
    card = page.locator(".card").first
    assert [texts(column, ".text.reply, .text.shown") for column in card.locator(".column").all()] == [
        ["dog"],
        ["zoom", "<image>Closer.", "coat"],
        ["cap"],
    ]
    assert card.locator("img").evaluate_all("all => Promise.all(all.map(one => one.decode()))") == [None] * 3
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.select_option("[name=step]", "2")
    assert [text[0] for text in texts(page, ".reply")] == ["2"] * 6
    page.select_option("[name=category]", "colour")
    assert texts(page, ".reply") == ["2 1 None", "2 1 0.25", "2 1 1.0"]
    assert texts(page, ".reward") == ["failed", "reward 0.250", "reward 1.000"]
    assert texts(page, ".advantage") == ["advantage -0.250", "advantage +0.500"]
    page.fill("[name=highest]", "0.25")
    assert texts(page, ".reply") == ["2 1 0.25"]
    page.fill("[name=lowest]", "0.3")
    assert texts(page, ".reply") == []
    page.fill("[name=highest]", "")
    page.select_option("[name=step]", "training")
    assert texts(page, ".reply") == ["1 1 1.0", "2 1 1.0", "3 1 1.0"]
    page.select_option("[name=category]", "")
    page.select_option("[name=step]", "")
    page.fill("[name=text]", "HAT")
    assert texts(page, ".reply") == ["hat", "cap"]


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


def test_geospot_guesses_are_joined_to_the_truth_on_a_map(visit, tmp_path):
    replies = [{"index": 0, "reply": "Coordinates: 48.85, 2.35"}, {"index": 1, "reply": "<b>?</b>"}]
    write_lines(tmp_path / "replies.jsonl", replies)
    overrides = ["+recipe=geospot_ppo", f"eval.replies={tmp_path}/replies.jsonl", f"output_dir={tmp_path}/graded"]
    evaluate(config.compose(overrides))
    results = json.loads((tmp_path / "graded/eval.json").read_text())["model"]

    page = visit(refresh(tmp_path / "graded"))
    assert drawn(page, "#within")["Model"] == [results[f"within_{km}km"] for km in (1, 25, 200, 750, 2500)]
    assert (page.locator("#map .guess").count(), page.locator("#map .truth").count()) == (1, 2)
    assert page.get_attribute("#map .miss", "d").startswith("M2.35,-48.85L")
    assert "1 naming no place" in page.text_content("#map")


def placed(row, truth, guess, km=1.0, **columns):
    info = {"_truth_position": truth, "_guess_position": guess, "distance_km": km}
    return episode(row, f"guess {guess[0]}", info=json.dumps(info), **columns)


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    """Held-out row 0 and training row 0 are different places."""
    folder = write_run(tmp_path_factory.mktemp("map") / "run", [{}], finished=False, baseline={"reward": 0.2})
    write_episodes(step_file(folder / "evaluations", 0, "baseline"), [placed(0, [47, 19], [10, 10])])
    groups = [placed(row, [-20, 10 * row], [30, 10 * row], slot=11 - row) for row in range(12)]
    write_episodes(step_file(folder / "episodes", 1), groups)
    return folder


def test_the_map_keeps_every_truth_and_leads_from_a_guess_to_its_episode(visit, unfinished):
    page = visit(refresh(unfinished))
    assert page.locator("#map .truth").count() == 13
    for layer, place, shown in [
        ("baseline", 0, ["Held out", "row 0"]),
        *(("model", n, ["Step 1", f"row {n}"]) for n in range(12)),
    ]:
        page.locator("#map .plot").scroll_into_view_if_needed()
        page.mouse.click(*centre(page.locator(f"#map .{layer} .guess").nth(place)))
        assert texts(page, ".card > div > .tags > *")[:2] == shown and page.locator(".card").count() == 1
    page.get_by_role("button", name="Show all").click()
    assert page.locator(".card").count() == 10


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_map_zooms_and_has_every_country(visit, unfinished):
    page = visit(refresh(unfinished))

    def view():
        return [float(number) for number in page.get_attribute("#map svg", "viewBox").split()]

    page.get_by_role("button", name="Zoom in").click()
    zoomed = view()
    page.locator("#map .plot").evaluate("node => node.scrollIntoView()")
    x, y = centre(page.locator("#map svg"))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 100, y, steps=2)
    page.mouse.up()
    assert zoomed[2] == 180 and view()[0] > zoomed[0] + 10
    page.get_by_role("button", name="Whole world").click()
    assert view()[2] == 360

    biggest = {}
    for city in gazetteer().cities():
        if city.country and city.population > 20_000:
            biggest.setdefault(city.country.name, city.position)
    near_land = """([places, land]) => places.filter(([, [lat, lon]]) =>
        !land.isPointInFill(new DOMPoint(lon, -lat)) &&
        !data.geospot.land.some(line => line.some(([x, y]) => Math.hypot(x - lon, y - lat) < 0.7)))"""
    assert {"Hungary", "Myanmar", "Serbia", "Singapore"} <= biggest.keys()
    assert page.evaluate(near_land, [list(biggest.items()), page.query_selector("#map .land")]) == []


def test_a_page_says_whether_its_run_is_running_silent_or_stopped(visit, unfinished, monkeypatch):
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


def test_episodes_are_sorted_and_the_filters_survive_going_back(visit, report):
    page = visit(report)

    def rows():
        return texts(page, ".card > div > .tags > :nth-child(2)")

    page.select_option("[name=step]", "held out")
    for order, expected in {"worst": [1, 0], "best": [0, 1], "change": [0, 1]}.items():
        page.select_option("[name=order]", order)
        assert rows() == [f"row {row}" for row in expected]
    assert texts(page, ".change") == ["change +1.000"]
    page.fill("[name=text]", "hat")
    for leave, come_back in ((lambda: page.goto("data:text/html,"), page.go_back), (lambda: None, page.reload)):
        leave()
        come_back()
        assert (page.input_value("[name=text]"), page.input_value("[name=order]"), rows()) == (
            "hat",
            "change",
            ["row 1"],
        )


def test_an_image_or_a_crop_is_enlarged(visit, report):
    page = visit(report)
    for selector in (".card > .images img", ".turn img"):
        small = page.locator(selector).first
        small.click()
        assert page.get_attribute("#enlarged img", "src") == small.get_attribute("src")
        assert page.locator("#enlarged img").bounding_box()["height"] > 600
        page.keyboard.press("Escape")
        page.wait_for_selector("#enlarged", state="hidden")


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


def test_a_clip_is_one_strip_and_plays_in_order(visit, tmp_path):
    folder, digests = write_run(tmp_path / "run", [{}]), ["frame-a", "frame-b", "frame-c", "still"]
    write_episodes(step_file(folder / "episodes", 1), [episode(image_digests=digests)])
    write_pictures(folder, digests)
    page = visit(refresh(folder))
    assert (page.locator(".card .clip img").count(), page.locator(".card .images button").count()) == (3, 2)
    page.click(".clip")
    page.wait_for_selector("#enlarged :text('3 of 3')")


def test_boxes_and_points_are_drawn_where_they_lie(visit, tmp_path):
    drawing = {"truth": [["<b>cat</b>", 0.25, 0.5, 0.75, 1.0]], "found": [["cat", 0.5, 0.5]]}
    folder = write_run(tmp_path / "run", [{}])
    write_episodes(step_file(folder / "episodes", 1), [episode(info=json.dumps({"_drawing": drawing}))])
    write_pictures(folder, ["picture0"], side=200)
    page = visit(refresh(folder))
    page.locator(".drawing").scroll_into_view_if_needed()
    picture, box = (page.locator(f".drawing {name}").bounding_box() for name in ("img", "rect.truth"))
    assert (box["x"] - picture["x"], box["y"] - picture["y"], box["width"]) == pytest.approx((50, 100, 100), abs=5)
    assert page.locator(".drawing circle.found").count() == 1 and page.locator(".drawing b").count() == 0
    page.click(".boxes button")
    assert page.locator("#enlarged rect.truth").is_visible()


@pytest.fixture(scope="module")
def warm_started(tmp_path_factory):
    """In step 3, one episode gets its first turn right and its second wrong, and another fails."""
    paired = {"reward": {"mean": 0.125, "interval": [0.05, 0.2], "p_value": 0.004, "rows": 80}}
    results = {"baseline": {"reward": 0.25}, "warm_start": {"reward": 0.625}}
    results["model"] = {"reward": 0.75, "differences": {"warm_start": paired}}
    folder = write_warm_started(tmp_path_factory.mktemp("warm") / "run", **results)
    for step, name in [(0, "baseline"), (2, "warm_start"), (4, "model")]:
        write_episodes(step_file(folder / "evaluations", step, name), [episode(reply=name, reward=0.5)])
    turns = {"turn_observations": ["", "A wall is ahead."], "turn_image_digests": [[], []], "advantage": -0.25}
    turns |= {"turn_replies": ["left", "up"], "turn_rewards": [0.25, 0.0]}
    failed = episode(1, "down", None, info=json.dumps({"padding": "x" * 900, "error": "Timeout", "more": "x" * 900}))
    episodes = [episode(reward=0.25, **turns, turn_advantages=[0.5, -1.0]), failed]
    write_episodes(step_file(folder / "episodes", 3), episodes)
    write_episodes(path := step_file(folder / "episodes", 4), [episode(reward=0.25, **turns)])
    pq.write_table(pq.read_table(path).drop_columns("turn_advantages"), path)  # as in formats 1 and 2
    write_pictures(folder, ["picture0"])
    return refresh(folder)


def test_the_warm_start_stands_between_the_untrained_model_and_rl(visit, warm_started):
    page = visit(warm_started)
    assert "warm start + grpo" in page.text_content("header")
    assert [" ".join(text.split()) for text in texts(page, ".tile")] == [
        "Untrained 0.250",
        "Warm start, step 2 0.625",
        "RL, step 4 0.750",
        "RL minus warm start +0.125 0.050 to 0.200 reward, paired on 80 rows, p = 0.004",
    ]
    assert drawn(page, chart("Reward"))["held out"] == [0.25, 0.625, 0.75]
    assert list(drawn(page, chart("Supervised loss")).values()) == [[2.0, 1.0]]
    marks = page.locator("#curves > .charts .boundary").evaluate_all("all => all.map(one => one.dataset.step)")
    assert marks == ["2"] * page.locator("#curves > .charts figure").count()
    assert texts(page, ".card:first-child .reply") == ["baseline", "warm_start", "model"]


def test_each_turn_has_its_own_advantage_and_says_who_wrote_what(visit, warm_started):
    page = visit(warm_started)
    page.select_option("[name=step]", "3")
    assert texts(page, ".card:first-child .advantage") == ["advantage +0.500", "advantage -1.000"]
    assert (texts(page, ".ahead .reply"), texts(page, ".behind .reply")) == (["left"], ["up"])
    assert texts(page, ".card:first-child .turn .labelled") == ["Modelleft", "EnvA wall is ahead.", "Modelup"]
    page.select_option("[name=step]", "4")
    assert texts(page, ".advantage") == ["mean advantage -0.250"] and page.locator(".ahead, .behind").count() == 0


def test_demonstrations_stay_apart_and_search_finds_observations_and_errors(visit, warm_started):
    page = visit(warm_started)
    for order in ("best", "worst"):
        page.select_option("[name=order]", order)
        assert texts(page, ".reply")[-2:] == ["demonstrated"] * 2
    page.select_option("[name=step]", "demonstrations")
    assert texts(page, ".reply") == ["demonstrated"] * 2 and page.locator(".advantage, .ahead").count() == 0
    page.select_option("[name=step]", "")
    page.fill("[name=lowest]", "1")
    assert texts(page, ".reply") == []
    page.fill("[name=lowest]", "")
    for words, replies in {"a wall": ["left", "up"] * 2, "timeout": ["down"]}.items():
        page.fill("[name=text]", words)
        assert texts(page, ".reply") == replies
    assert texts(page, ".error") == ["Timeout"]


def test_back_closes_an_enlarged_image_and_keeps_the_readers_place(visit, warm_started):
    page = visit(warm_started)
    card = page.query_selector(".card")
    for close in (page.go_back, lambda: page.keyboard.press("Escape"), lambda: page.click("#enlarged")):
        page.click(".card .images button")
        assert page.is_visible("#enlarged")
        close()
        page.wait_for_selector("#enlarged", state="hidden")
        assert page.url == warm_started.as_uri() and card.evaluate("node => node.isConnected")
    page.go_back()
    assert page.url == "about:blank"


def test_a_tap_shows_a_curves_values_until_the_next_one(visit, warm_started):
    page = visit(warm_started, width=360)
    page.tap(f"{chart('Reward')} .plot")
    assert page.is_visible("#tooltip") and "0.625 at step 2: held out" in page.text_content("#tooltip")
    page.tap("#curves h2")
    assert page.is_hidden("#tooltip")


def test_the_map_has_the_farthest_misses_and_a_shared_dot_lists_its_episodes(visit, tmp_path, monkeypatch):
    for name, limit in {"geospot.MAX_GUESSES": 4, "episodes.MAX_ROWS": 1}.items():
        monkeypatch.setattr(f"vlm_rl.report.{name}", limit)
    monkeypatch.setattr("vlm_rl.evaluation.rows.FARTHEST_MISSES", 2)
    monkeypatch.setattr("vlm_rl.report.episodes.BUDGET_BYTES", 0)
    rows = [placed(row, [0, row], [0, row]) for row in range(30)]
    rows[7], rows[11] = placed(7, [0, 7], [50, -100], km=9000), placed(11, [0, 11], [50, -100], km=9500)
    rows[5] = episode(5, info=json.dumps({"_truth_position": [0, 5], "_guess_position": None, "distance_km": 20_000}))
    folder = write_run(tmp_path / "run", [{}], model={"reward": 1.0})
    write_episodes(step_file(folder / "evaluations", 1, "model"), rows)
    write_pictures(folder, [f"picture{row}" for row in range(30)])

    page, listed = visit(refresh(folder)), "#map-episodes button:has(img) small"
    assert texts(page, listed) == ["After, row 11, 9,500 km off", "After, row 7, 9,000 km off"]
    page.locator("#map .plot").scroll_into_view_if_needed()
    page.mouse.click(*centre(page.locator("#map .guess").nth(1)))
    assert page.text_content("#map-episodes h4") == "2 episodes at this dot"
    page.locator(listed).last.click()
    assert texts(page, ".card > div > .tags > *")[1] == "row 11" and page.locator(".card img").count() == 1
