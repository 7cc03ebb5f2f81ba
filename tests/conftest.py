import gc
import multiprocessing
import os
import runpy
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest

# Tiny models gain nothing from threads, and lose much to them on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")

MOST_WORKERS, WORKER_BYTES = 8, 3 << 30  # with its fork server and ranks
QUICK_START = Path(__file__).with_name("quick_start")
runpy.run_path(str(QUICK_START / "sitecustomize.py"))


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """As many as memory allows. None for one file or with -s, where they would only be in the way. -n overrides it."""
    cores, files = (yield), {argument.partition("::")[0] for argument in config.args}
    if config.option.capture == "no" or (len(files) == 1 and files.pop().endswith(".py")):
        return 0
    return max(1, min(cores, MOST_WORKERS, psutil.virtual_memory().total // WORKER_BYTES))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def group_of(item):
    """Tests that share the GPU or a file's fixtures stay on one worker."""
    return "gpu" if item.get_closest_marker("gpu") else f"{item.path.parent.name}.{item.path.stem}"


def pytest_unconfigure():
    gc.unfreeze()  # or triton reports its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """One for all workers, so that the gazetteer and the drawn sets are made once."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLM_RL_CACHE", folder)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def processes_start_quickly():
    preload = forkserver.set_forkserver_preload
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "set_forkserver_preload", lambda names: preload([*names, "tests.preloaded"]))
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(QUICK_START)])))
        yield


@pytest.fixture(scope="session", autouse=True)
def hydra_composes_quickly():
    """Each time, Hydra copies its store with every recipe in it, and then only reads from the copy."""
    from hydra.core.config_store import ConfigStore

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConfigStore, "__deepcopy__", lambda store, _: store, raising=False)
        yield


@pytest.fixture(autouse=True)
def frozen_heap():
    """Every training job collects garbage, and need not walk through the libraries' objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def no_reward_worker_is_left():
    """Those of envs that a test has built by hand would live on, and hold copies of this process's memory and pipes."""
    yield
    for child in multiprocessing.active_children():
        if isinstance(child, multiprocessing.context.ForkProcess):
            child.kill()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **text_config) is the folder of a tiny random checkpoint."""
    from vlm_rl.testing.random_models import write_tiny_model

    @cache
    def folder(family, **overrides):
        return str(write_tiny_model(family, tmp_path_factory.mktemp(family), **overrides))

    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        import torch

        torch.backends.cudnn.allow_tf32 = False  # the patch embedding is a convolution
    return request.param
