"""The newer families and video, on two real ranks against one process, over two turns."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from tests.backends.fsdp.test_fsdp import weight_change
from tests.helpers import Jobs, colour_overrides, read_metrics, relative_error
from tests.multimodal import write_rows
from tests.screens import ended_replies
from vlm_rl.config import compose
from vlm_rl.job.launch import launch

VISION, LORA = "model.freeze_vision=false", "model.lora.rank=2"
CASES = {  # whether its rows have video, and its overrides
    "qwen3_5": (True, [VISION, "backend.gradient_checkpointing=true"]),
    "qwen3_5_moe": (True, [LORA]),
    "internvl": (False, [VISION, LORA]),
    "gemma3": (False, [VISION, "backend.max_tokens_per_pack=150"]),
    "qwen2_5_vl": (True, [VISION, "algorithm=papo"]),
    "smolvlm": (True, ["model.train_projector=true"]),
}


class WithEndedReplies(Jobs):
    def __call__(self, settings):
        with ended_replies():
            super().__call__(settings)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def settings(family, ranks):
        with_video, own = CASES[family]
        data = root / f"{with_video}.parquet"
        common = ["env._target_=tests.multimodal.LookAgain", "optim.eps=1e-3"]
        common += [
            "algorithm=grpo",
            "algorithm.group_size=3",
            f"data.train={data if data.exists() else write_rows(data, with_video)}",
        ]
        return compose(colour_overrides(tiny(family), root / f"{family}_{ranks}", *common, *own))

    WithEndedReplies(settings(family, 1) for family in CASES)(None)
    launch(jobs := WithEndedReplies(settings(family, 2) for family in CASES), replace(jobs[0], nproc=2))
    return root


@pytest.mark.parametrize("family", CASES)
def test_two_ranks_equal_one_process(tiny, runs, family):
    alone, shared = runs / f"{family}_1", runs / f"{family}_2"
    for expected, actual in zip(read_metrics(alone), read_metrics(shared), strict=True):
        assert expected["grad_norm"] > 0 and actual["reply/turns"] == 2
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
        assert actual["parity/logprob_max_abs"] < 1e-4
    replies = [pq.read_table(folder / "episodes")["reply_token_ids"].to_pylist() for folder in (alone, shared)]
    assert replies[0] == replies[1]
    assert relative_error(*(weight_change(folder, tiny(family), 2) for folder in (shared, alone))) < 1e-3
