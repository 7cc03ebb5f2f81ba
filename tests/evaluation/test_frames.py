import json

from PIL import Image

from tests.evaluation.shades import player, record, rows_in, shades_of
from tests.evaluation.test_controls import compared, levels, says
from tests.helpers import train_colours
from tests.report.folders import data_of


def clip(*shades):
    row = record(*shades)
    return row | {"images": [], "videos": [{"video": row["images"]}], "prompt": [{"role": "user", "content": "Which?"}]}


def test_only_a_model_that_needs_the_order_is_said_to_read_it(evaluator_of, tmp_path):
    evaluator = evaluator_of([*(clip(n, n + 20, n + 40) for n in range(12)), record(99)])
    in_order = compared(evaluator, tmp_path / "a", player(), says("no"))
    assert (in_order["shuffled_frames"]["reward"], in_order["shuffled_frames"]["episodes"]) == (0, 12)
    assert levels(in_order)["frames"] == "good" and in_order["differences"]["gain_without_order"]["reward"]["mean"] == 0
    assert len(rows_in(tmp_path / "a/evaluations/step_00000000_model_shuffled_frames.parquet")) == 12

    as_a_set = compared(evaluator, tmp_path / "b", player(lambda task: str(sorted(shades_of(task)))), says("no"))
    assert (levels(as_a_set)["images"], levels(as_a_set)["frames"]) == ("good", "warning")
    assert "shuffled_frames" not in evaluator_of([record(1), record(2)]).run(player(), True).results


def test_a_run_on_clips_reports_them_and_counts_each_as_its_own(tiny, tmp_path):
    data = [f"data.{split}='drawn://video/{split}?rows=6'" for split in ("train", "val")]
    train_colours(
        tiny("qwen3_vl"), run := tmp_path / "run", *data, "eval.num_episodes=-1", "model.video.max_pixels=4096"
    )
    assert "clusters" not in json.loads((run / "eval.json").read_text())["model"]["differences"]["baseline"]["reward"]
    browser = data_of(run / "report.html")["browser"]
    card = browser["cards"][0]
    assert card["columns"][-1]["title"] == "With the frames shuffled" and card["prompt"].startswith("<video>")
    assert len(card["images"]) == 2 and set(card["images"]) <= browser["images"].keys()
    assert Image.open(run / "thumbnails" / f"{card['images'][0]}.jpg").size == (128, 64)
