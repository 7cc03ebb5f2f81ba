import pyarrow.parquet as pq
import pytest
from PIL import Image
from vlm_rl.data_prep.table import convert_table

from vlm_rl.errors import UserError


def photos(root, *names):
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (20 * shade, 0, 0)).save(root / name)
    return root


def labels_of(source, out, **options):
    paths = convert_table(source, out, env="classify", **options)
    return {
        split: [row["ground_truth"] for row in pq.read_table(path)["reward_model"].to_pylist()]
        for split, path in paths.items()
    }


@pytest.mark.parametrize("header", ["image,label", "File Name,Class", "photo,category"])
def test_a_table_needs_no_question(tmp_path, header):
    photos(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "labels.csv").write_text(f"{header}\na.png,hot dog\nb.png,007\nc.png,None\n")
    assert labels_of(tmp_path / "labels.csv", tmp_path / "out") == {"train": ["hot dog", "007", "None"]}


def test_class_folders_take_turns_and_other_files_are_passed_over(tmp_path):
    root = photos(tmp_path / "set", "bus/1.JPG", "bus/old/2.bmp", "train/1.png", "cafe\u0301/1.png", "bus/._1.png")
    (root / "bus/Thumbs.db").touch()
    assert labels_of(root, tmp_path / "out") == {"train": ["bus", "café", "train", "bus"]}


def test_folders_named_for_splits_are_splits(tmp_path):
    root = photos(tmp_path / "set", "Training/cat/1.png", "Training/dog/1.png", "val/dog/1.png")
    assert labels_of(root, tmp_path / "out") == {"train": ["cat", "dog"], "val": ["dog"]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.png", "dog/1.png", "loose.png"], r"loose\.png, row 2: .*no class"),
        (["train/cat/1.png", "train/dog/1.png", "extra/cat/1.png"], r"extra/cat/1\.png.*no class"),
        (["set/cat/1.png", "set/dog/1.png"], "1 class folder"),
    ],
)
def test_a_photo_without_a_class_is_named(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        labels_of(photos(tmp_path / "photos", *names), tmp_path / "out")
