import os
from functools import cache

import pytest

from tests.rollout.sglang.servers import KEY, start_server
from vlm_rl.settings import RolloutSettings


@pytest.fixture(scope="session")
def sglang_python():
    python = os.environ.get("VLM_RL_SGLANG_PYTHON")
    if not python:
        pytest.skip("needs SGLang: run tests/sglang_cpu/install DIR, and set VLM_RL_SGLANG_PYTHON=DIR/bin/python")
    RolloutSettings(name="sglang", python=python).check_installed()
    return python


@pytest.fixture(scope="session")
def served(sglang_python, tiny, tmp_path_factory):
    """served(family) is the overrides that attach a run to the one server of that family."""
    processes = []

    @cache
    def overrides(family):
        process, url = start_server(sglang_python, tiny(family), tmp_path_factory.mktemp("server"))
        processes.append(process)
        return "rollout=sglang", f"rollout.url={url}", "rollout.request_timeout=120"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_ADMIN_API_KEY", KEY)
        yield overrides
    for process in processes:
        process.stop()
