import re
from pathlib import Path

from tests.data.samples import noise
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.images import MAX_PIXELS
from vlm_rl.data.references import MAX_BYTES
from vlm_rl.envs import BaseEnv
from vlm_rl.settings import DataSettings, SamplingSettings

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "data.md").read_text(encoding="utf-8")


def test_the_writing_example_gives_a_file_that_training_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "b.jpg"):
        noise().save(name)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    row = Dataset("shelves/train.parquet", DataSettings(), "data.train").row(1)
    assert (row.ground_truth, row.images[0].size) == ("5", noise().size)


def test_the_stated_limits_are_the_real_ones():
    assert f"| {MAX_PIXELS:,} pixels" in PAGE and f"| {MAX_BYTES >> 20} MB |" in PAGE
    assert f"`data.max_prompt_tokens` ({DataSettings().max_prompt_tokens:,})" in PAGE
    assert f"`sampling.max_turns` ({SamplingSettings().max_turns})" in PAGE
    assert f"has {BaseEnv.call_timeout:g} seconds" in (DOCS / "envs.md").read_text(encoding="utf-8")
