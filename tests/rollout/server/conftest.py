import os
from contextlib import closing
from functools import cache

import pytest

from tests.rollout.server.servers import KEY, opened, start_server
from vlm_rl.job.build import SERVER_ENGINES
from vlm_rl.settings import RolloutSettings


@pytest.fixture(params=[pytest.param(kind, marks=pytest.mark.xdist_group(kind)) for kind in SERVER_ENGINES])
def kind(request):
    """The server's name. A file of tests for one of them has its own."""
    return request.param


@pytest.fixture
def python(kind):
    variable = f"VLM_RL_{kind.upper()}_PYTHON"
    if not os.environ.get(variable):
        pytest.skip(f"needs {kind}: run tests/{kind}_cpu/install DIR, and set {variable}=DIR/bin/python")
    RolloutSettings(name=kind, python=os.environ[variable]).check_installed()
    return os.environ[variable]


@pytest.fixture
def launched(kind, python):
    """The overrides with which a run starts its own server."""
    return f"rollout={kind}", f"rollout.python={python}"


@pytest.fixture(scope="session")
def url_of(tiny, tmp_path_factory):
    processes = []

    @cache
    def url(kind, python, family):
        process, url = start_server(kind, python, tiny(family), tmp_path_factory.mktemp("server"))
        processes.append(process)
        return url

    yield url
    for process in processes:
        process.stop()


@pytest.fixture
def served(kind, python, url_of, monkeypatch):
    """served(family) is the overrides that attach a run to the one server of that family."""
    monkeypatch.setenv(SERVER_ENGINES[kind].client_type.key_variable, KEY)
    return lambda family: (
        f"rollout={kind}",
        f"rollout.url={url_of(kind, python, family)}",
        "rollout.request_timeout=120",
    )


@pytest.fixture
def sampler(tiny, served, tmp_path):
    policy, engine = opened(tiny("qwen2_5_vl"), tmp_path, *served("qwen2_5_vl"), "model.min_pixels=30000")
    with closing(engine):
        engine.sync_weights()
        yield policy, engine
