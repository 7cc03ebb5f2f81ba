"""Run folders and checkpoints that released commits wrote."""

import json
import zipfile
import zlib

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.compat.make_released_runs import COLUMNS, HERE, MADE_IN, RUNS, STEPS, overrides
from vlm_rl.config import compose
from vlm_rl.export import export
from vlm_rl.main import train
from vlm_rl.models.trained import checkpoints_in
from vlm_rl.report import refresh


@pytest.fixture
def root(tmp_path):
    """The runs, as if they had been made here."""
    zipfile.ZipFile(HERE / "released_runs.zip").extractall(tmp_path)
    for path in (*tmp_path.glob("*/checkpoints/*/*.json"), *tmp_path.glob("*/config.yaml")):
        path.write_text(path.read_text().replace(str(MADE_IN), str(tmp_path)))
    for path in tmp_path.glob("*/checkpoints/*/state.json"):
        state = json.loads(path.read_text())
        if checksums := state.pop("checksums", None):
            checksums["state.json"] = zlib.crc32(json.dumps(state).encode())
            path.write_text(json.dumps(state | {"checksums": checksums}))
    return tmp_path


def resume(root, commit, *more):
    train(compose([*overrides(root, commit), f"trainer.total_steps={STEPS}", f"output_dir={root / commit}", *more]))


@pytest.mark.parametrize(("commit", "ranks"), [("0a3f7df", 1), ("3a01650", 1), ("3a01650", 2)])
def test_it_resumes_with_the_tasks_and_samples_that_it_would_have_had(root, commit, ranks):
    resume(root, commit, f"nproc={ranks}")
    episodes = pq.read_table(root / commit / "episodes", columns=COLUMNS).to_pylist()
    assert episodes == json.loads((root / "expected.json").read_text())[commit]


@pytest.mark.parametrize("commit", RUNS)
def test_it_exports_its_trained_weights(root, commit):
    checkpoint = export(root / commit, root / "exported")
    assert checkpoint.name == f"step_{RUNS[commit][0]}"
    before, after = (load_file(root / name / "model.safetensors") for name in ("model", "exported"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith("q_proj.weight")} != set()


@pytest.mark.parametrize("commit", RUNS)
def test_its_report_shows_its_training_episodes(root, commit):
    page = refresh(root / commit).read_text()
    assert "Which?" in page and f'"step":{RUNS[commit][0]}' in page.replace(" ", "")


def test_resuming_keeps_the_checkpoints_of_a_release_that_pruned_none(root):
    before = list(checkpoints_in(root / "0a3f7df"))
    resume(root, "0a3f7df")
    assert len(before) == 6 and list(checkpoints_in(root / "0a3f7df"))[:6] == before
