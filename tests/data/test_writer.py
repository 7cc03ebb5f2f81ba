import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import encoded, noise, open_dataset, record
from vlm_rl.data import writer
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.errors import UserError


def test_datasets_loads_the_file_with_its_images(tmp_path):
    import datasets

    noise().save(tmp_path / "a.png")
    images = [noise(), {"bytes": encoded(noise()), "path": "name.png"}, {"bytes": None, "path": tmp_path / "a.png"}]
    assert write_parquet([record(0, images), record(1)], tmp_path / "a.parquet") == 2
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=str(tmp_path / "hf"))
    assert [image.tobytes() for image in loaded[0]["images"]] == [noise().tobytes()] * 3
    assert loaded[1] == record(1)


def test_row_groups_are_capped_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 50_000)
    sizes = [4] * 20 + [70] * 20  # the first rows are no guide to the later ones
    write_parquet((record(i, [noise(size, size, i)]) for i, size in enumerate(sizes)), tmp_path / "a.parquet")
    metadata = pq.read_metadata(tmp_path / "a.parquet")
    assert metadata.num_rows == 40
    assert max(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)) < 51_000


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 2)
    path = tmp_path / "a.parquet"
    write_parquet([record(0)], path)
    before = path.read_bytes()

    def interrupted():
        yield from map(record, range(9))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_parquet(interrupted(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_extra_info_may_show_its_types_late(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 2)
    records = [
        record(i, city=None if i < 3 else "Lyon", lat=1 if i < 5 else 0.5, tags=["a"] * (i > 6), region=None)
        for i in range(9)
    ]
    write_parquet(records, tmp_path / "a.parquet", extra_info_types={"region": str})
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.to_pylist() == records
    assert table.schema.field("extra_info").type.field("region").type == pa.string()
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward_model": {"style": "rule", "ground_truth": 3}}, "make ground_truth text"),
        ({"extra_info": {"index": "one"}}, "values of one type"),
        ({"answer": "3"}, r"row 1 has the unknown keys \['answer'\]"),
    ],
)
def test_records_outside_the_schema_are_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        write_parquet([record(0), record(1) | change], tmp_path / "a.parquet")


@pytest.mark.parametrize("text", ["What is <image>?", r"<\image> <\\image> <<image>> <image", "<image>"])
@pytest.mark.parametrize("count", [0, 2])
def test_a_quoted_marker_stays_text(tmp_path, text, count):
    write_parquet([record(0, [noise()] * count) | {"prompt": user_prompt(text, count)}], tmp_path / "a.parquet")
    (message,) = open_dataset(tmp_path / "a.parquet").row(0).messages
    assert message.content[count:] == (text,)


def test_a_newer_format_is_refused(tmp_path):
    write_parquet([record(0)], tmp_path / "a.parquet")
    assert pq.read_metadata(tmp_path / "a.parquet").metadata[writer.VERSION_KEY] == b"1"
    newer = pq.read_table(tmp_path / "a.parquet").replace_schema_metadata({writer.VERSION_KEY: "3"})
    pq.write_table(newer, tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"format version 3.*upgrade"):
        open_dataset(tmp_path / "a.parquet")
