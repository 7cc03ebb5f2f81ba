import pytest

from tests.evaluation.shades import ShadeEnv
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.router import Route, Router
from vlm_rl.data.writer import write_parquet
from vlm_rl.evaluation.evaluator import Evaluator
from vlm_rl.settings import DataSettings, EvalSettings


@pytest.fixture
def evaluator_of(tmp_path):
    def build(records, on_bad_row="error", check=lambda task: None, seed=0, **settings):
        write_parquet(records, tmp_path / "val.parquet")
        dataset = Dataset(tmp_path / "val.parquet", DataSettings(), "data.val")
        envs = {record["data_source"]: ShadeEnv() for record in records}
        router = Router(dataset, [Route(env, sources=(env,)) for env in envs])
        return Evaluator(dataset, router, envs, EvalSettings(**settings), on_bad_row, seed, check)

    return build
