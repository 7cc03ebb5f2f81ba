import json

import pytest

from tests.report.folders import episode, write_episodes, write_pictures, write_run
from tests.report.pages import texts
from vlm_rl.report import refresh
from vlm_rl.tracking.episodes import step_file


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
