import json

import pytest

from tests.report.folders import episode, write_episodes, write_lines, write_pictures, write_run
from tests.report.pages import centre, drawn, texts
from vlm_rl.config import command as config
from vlm_rl.envs.geospot.gazetteer import gazetteer
from vlm_rl.eval import evaluate
from vlm_rl.report import refresh
from vlm_rl.tracking.episodes import step_file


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
