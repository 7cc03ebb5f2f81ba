import json

import pytest

from tests.helpers import colour_overrides
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.eval import evaluate
from vlm_rl.utils.disk import locked


def test_a_model_against_itself_gains_nothing_and_its_folder_is_held(tiny, tmp_path):
    model, out = tiny("qwen2_vl"), tmp_path / "out"
    keys = ["eval.num_episodes=4", "eval.samples_per_row=2", "eval.temperature=1", f"eval.baseline={model}"]
    settings = compose(colour_overrides(model, out, *keys))
    with locked(out), pytest.raises(UserError, match="another job is using"):
        evaluate(settings)
    objective = evaluate(settings)
    results = json.loads((out / "eval.json").read_text())["model"]
    assert objective == results["reward"] == results["pass@1"] < results["pass@2"]
    assert results["differences"]["baseline"]["reward"] == {"mean": 0, "interval": [0, 0], "p_value": 1, "rows": 4}
    assert (out / "report.html").exists()
