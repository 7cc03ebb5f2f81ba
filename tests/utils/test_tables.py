"""The writers of tables."""

import pandas as pd
from openpyxl import load_workbook

from vlm_rl.utils.tables import WRITERS


def test_no_reply_becomes_a_formula(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "-5", "007", 'a,"b"\nc', "é"]
    for suffix, writer in WRITERS.items():
        with writer(tmp_path / f"out{suffix}", ["reply"]) as write:
            for text in texts:
                write([text])
    assert list(pd.read_csv(tmp_path / "out.csv", dtype=str).reply) == [f"'{one}" for one in texts[:4]] + texts[4:]
    assert list(pd.read_parquet(tmp_path / "out.parquet").reply) == texts
    assert list(pd.read_json(tmp_path / "out.jsonl", lines=True, dtype=False).reply) == texts
    cells = [(cell.value, cell.data_type) for [cell] in load_workbook(tmp_path / "out.xlsx").active.iter_rows(2)]
    assert cells == [(text, "s") for text in texts]
