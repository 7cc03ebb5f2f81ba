import json

import pyarrow.parquet as pq
import pytest
from vlm_rl.data_prep.grounding import main

from tests.helpers import noise
from vlm_rl.config import compose
from vlm_rl.eval import evaluate

OBJECTS = [{"label": "café", "box": [10, 20, 40, 60]}, {"label": "dog", "box": [0, 0, 50, 40]}]


def write_coco(folder, **changes):
    (folder / "annotations").mkdir(parents=True)
    (folder / "val2017").mkdir()
    for number in (1, 2):
        noise(100, 80, number).save(folder / "val2017" / f"{number}.jpg")
    content = {
        "images": [{"id": number, "file_name": f"{number}.jpg", "width": 100, "height": 80} for number in (1, 2)],
        "categories": [{"id": 5, "name": "café"}, {"id": 7, "name": "dog"}],
        "annotations": [
            {"image_id": 1, "category_id": 5, "bbox": [10, 20, 30, 40]} | changes,
            {"image_id": 1, "category_id": 7, "bbox": [0, 0, "50", 40]},
            {"image_id": 2, "category_id": 7, "bbox": [0, 0, 99, 79], "iscrowd": 1},
        ],
    }
    (folder / "annotations" / "instances_val2017.json").write_text(json.dumps(content), "utf-8-sig")
    return folder


def write_voc(folder, xmax=40):
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)

    def marked(label, *box):
        edges = "".join(
            f"<{edge}>{at}</{edge}>" for edge, at in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        return f"<object><name>{label}</name><part><name>head</name></part><bndbox>{edges}</bndbox></object>"

    for number, objects in enumerate([marked("café", 10, 20, xmax, 60) + marked("dog", 0, 0, 50.0, 40), ""], 1):
        noise(100, 80, number).save(folder / "JPEGImages" / f"{number}.jpg")
        text = f"<annotation><filename>old.jpg</filename>{objects}</annotation>"
        (folder / "Annotations" / f"{number}.xml").write_text(text, "utf-8")
    (folder / "ImageSets/Main/val.txt").write_text("1\r\n2\r\n\r\n", "utf-8-sig")
    return folder


def converted(source, *flags):
    main(["--source", str(source), "--out", str(source.parent / "out"), *flags])
    rows = pq.read_table(source.parent / "out" / "val.parquet").to_pylist()
    return [(row["prompt"][0]["content"], json.loads(row["reward_model"]["ground_truth"])) for row in rows]


@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_both_layouts_give_the_same_rows(write, tmp_path):
    prompt = "<image>Find each of these in the image: {}."
    source, both = write(tmp_path / "set"), prompt.format("café, dog")
    assert converted(source) == [(both, OBJECTS), (both, [])]
    assert converted(source, "--per-label") == [(prompt.format(one["label"]), [one]) for one in OBJECTS] + [(both, [])]


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (write_coco, {"bbox": [1, 2, 0, 4]}, "val2017.json, image 0: the box [1, 2, 1, 6] of 'café' has no area"),
        (write_coco, {"category_id": 9}, "the category 9 has no name"),
        (write_coco, {"image_id": 9}, "the image 9 has boxes, but is not listed"),
        (write_voc, {"xmax": "wide"}, "1.xml: the <bndbox> of 'café'"),
        (write_voc, {"xmax": "<"}, "1.xml: it is not XML"),
    ],
)
def test_a_bad_box_is_named(write, changes, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        converted(write(tmp_path / "set", **changes))
    assert message in capsys.readouterr().err + str(stop.value)


def test_stored_replies_are_read_in_the_models_convention(tiny, tmp_path):
    converted(write_coco(tmp_path / "set"))
    boxes = [{"box_2d": [250, 100, 750, 400], "label": "Café"}, {"box_2d": [0, 0, 500, 500], "label": "dog"}]
    (tmp_path / "replies.jsonl").write_text(json.dumps({"index": 0, "reply": json.dumps(boxes)}))
    own = ["env=grounding", f"data.val={tmp_path}/out/val.parquet", f"eval.replies={tmp_path}/replies.jsonl"]
    rewards = [
        evaluate(compose([*own, f"model.path={tiny(name)}", f"output_dir={tmp_path / name}"]))
        for name in ("gemma3", "qwen3_vl")
    ]
    assert rewards == [1, 0.5]
