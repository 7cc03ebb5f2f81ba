import datetime
import json

import openpyxl
import pandas as pd
import pytest
from vlm_rl.data_prep.table import convert_table

from tests.data_prep.samples import picture, records, save, truths
from vlm_rl.errors import UserError

TRUTH = {"shop": "Café", "id": "007", "items": [{"price": "12.00"}]}


@pytest.fixture
def convert(tmp_path):
    for number in range(2):
        save(tmp_path / f"in/{number}.jpg", picture(number))
    return lambda name, env, **options: convert_table(tmp_path / "in" / name, tmp_path / "out", env=env, **options)


def prompts(path):
    return [record["prompt"][0]["content"] for record in records(path)]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("cell", [TRUTH, json.dumps(TRUTH), json.dumps({"gt_parse": TRUTH, "meta": {"size": 1}})])
def test_the_truth_is_an_object_or_its_text(tmp_path, convert, kind, cell):
    frame, path = pd.DataFrame([{"image": "0.jpg", "question": "Read it.", "ground_truth": cell}]), tmp_path / "in/t"
    frame.to_json(path, orient="records", lines=True) if kind == "jsonl" else getattr(frame, f"to_{kind}")(path)
    out = convert("t", "extract")["train"]
    assert (truths(out), prompts(out)) == ([json.dumps(TRUTH, ensure_ascii=False)], ["<image>Read it."])


def test_rows_with_no_question_are_all_asked_for_the_same_keys(tmp_path, convert):
    save(tmp_path / "in/t.json", [{"image": "0.jpg", "answer": TRUTH}, {"image": "1.jpg", "answer": {"tax": 1}}])
    first, second = prompts(convert("t.json", "extract")["train"])
    assert first == second and first.endswith('{"shop": "...", "id": "...", "items": [{"price": "..."}], "tax": "..."}')


def test_a_column_for_each_field_keeps_its_spelling(tmp_path, convert):
    save(tmp_path / "in/t.csv", "file,id,total,notes\n0.jpg,007,12.00,x\n1.jpg,008,,x\n")
    out = convert("t.csv", "extract", fields=["id", "total"])["train"]
    assert truths(out) == ['{"id": "007", "total": "12.00"}', '{"id": "008", "total": null}']


def test_a_workbooks_numbers_are_read_as_shown_and_its_dates_are_asked_for_in_iso_format(tmp_path, convert):
    book = openpyxl.Workbook()
    book.active.append(["image", "no", "total", "date"])
    book.active.append(["0.jpg", 7, 12, datetime.date(2018, 3, 5)])
    book.active["B2"].number_format, book.active["C2"].number_format = "000", "0.00"
    book.save(tmp_path / "in/t.xlsx")
    out = convert("t.xlsx", "extract", fields=["no", "total", "date"])["train"]
    assert truths(out) == ['{"no": "007", "total": "12.00", "date": "2018-03-05"}']
    assert '"date": "YYYY-MM-DD"' in prompts(out)[0]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("extract", {}, "name a column for each field with --fields"),
        ("extract", {"column": {"answer": "total"}}, r"row 0 \(line 2\).*not a JSON object"),
        ("extract", {"fields": ["tax"]}, "has no column 'tax'"),
        ("extract", {"fields": ["total"], "column": {"answer": "total"}}, "leave one out"),
        ("ocr", {}, "all others are empty"),
        ("ocr", {"fields": ["total"]}, "--fields is for --env extract"),
    ],
)
def test_mistakes_are_refused_with_the_fix(tmp_path, convert, env, options, message):
    save(tmp_path / "in/t.csv", "image,total,text\n0.jpg,12.00,\n1.jpg,5.00,\n")
    with pytest.raises(UserError, match=message):
        convert("t.csv", env, **options)


def test_a_transcript_stays_text(tmp_path, convert, capsys):
    texts = ["007", "12.00", '["a", "b"]', "NA", "two\nlines", ""]
    pd.DataFrame({"file_name": "0.jpg", "text": texts}).to_csv(tmp_path / "in/t.csv")
    assert truths(convert("t.csv", "ocr")["train"]) == texts
    assert "1 row(s) have an empty text" in capsys.readouterr().err


@pytest.mark.parametrize(("env", "suffix"), [("ocr", ".txt"), ("ocr", ".gt.txt"), ("extract", ".json")])
def test_images_are_labelled_by_files_of_the_same_name(tmp_path, convert, env, suffix):
    save(tmp_path / f"in/0{suffix}", '{"no": "007"}\r\n')
    with pytest.raises(UserError, match=r"1\.jpg, row 1: it has no label: add 1\.(txt|json)"):
        convert("", env)
    save(tmp_path / f"in/1{suffix}", '{"no": 1.50}')
    save(tmp_path / "in/val/2.jpg", picture(2))
    save(tmp_path / f"in/val/2{suffix}", "{}")
    found = {split: truths(path) for split, path in convert("", env).items()}
    assert found == {"train": ['{"no": "007"}', '{"no": 1.50}'], "val": ["{}"]}
