"""Servers that a run starts are restarted when they die, and never outlive it."""

import json
import multiprocessing
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import read_metrics
from tests.rollout.sglang.servers import largest_gap, train_mixed, wait_for
from vlm_rl.errors import LastingFault
from vlm_rl.rollout.sglang import SglangEngine
from vlm_rl.rollout.sglang.client import Client


def server_of(trainer, model):
    """The server's processes, the first of them its root."""
    [root] = [child for child in trainer.children() if model in child.cmdline()]
    return [root, *root.children(recursive=True)]


def all_gone(processes):
    try:
        return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False


def test_a_killed_server_is_survived_and_a_lost_one_stops_at_a_checkpoint(sglang_python, tiny, tmp_path, monkeypatch):
    model, generate, call = tiny("idefics3"), SglangEngine.generate, Client.call
    servers, paths = [], []

    def with_kills(engine, *arguments):
        servers.append(server_of(psutil.Process(), model))
        listening = {
            link.laddr.ip for each in servers[-1] for link in each.net_connections() if link.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"} and engine._clients[0].key not in " ".join(servers[-1][0].cmdline())
        if len(servers) in (2, 5):  # in step 2, which is then played again, and in step 4
            servers[-1][0].kill()
            engine._settings.retries = 1 if len(servers) == 2 else 0
        return generate(engine, *arguments)

    monkeypatch.setattr(SglangEngine, "generate", with_kills)
    monkeypatch.setattr(Client, "call", lambda *given, **more: paths.append(given[1]) or call(*given, **more))
    own = ("rollout=sglang", f"rollout.python={sglang_python}", "trainer.total_steps=5", "model.lora.rank=4")
    with pytest.raises(LastingFault, match=r"(?s)rollout.retries=0.*The end of .*server_0.log"):
        train_mixed(model, tmp_path, *own, "model.max_pixels=null")
    assert len(metrics := read_metrics(tmp_path)) == 3 and largest_gap(metrics) < 1e-3
    assert (tmp_path / "checkpoints" / "step_3").is_dir()
    assert paths.count("release_memory_occupation") == paths.count("resume_memory_occupation") == 3
    wait_for(lambda: all(map(all_gone, servers)))


def test_overlap_survives_a_killed_scheduler_and_no_server_outlives_a_killed_trainer(sglang_python, tiny, tmp_path):
    model, run = str(shutil.copytree(tiny("qwen3_vl_moe"), tmp_path / "model")), tmp_path / "run"
    config = json.loads(Path(model, "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [0, 1, 2]  # SGLang takes three for granted, as in real ones
    Path(model, "config.json").write_text(json.dumps(config))
    weights = load_file(stored := Path(model, "model.safetensors"))
    third = {name.replace("list.1.", "list.2."): one.clone() for name, one in weights.items() if "list.1." in name}
    save_file(weights | third, stored, {"format": "pt"})
    own = ("rollout=sglang", f"rollout.python={sglang_python}", "rollout.max_staleness=1", "trainer.total_steps=1000")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vlm_rl.job.build"])
    job = context.Process(target=partial(train_mixed, model, run, *own, "optim.lr=1e-5"))
    job.start()

    def steps():
        assert job.is_alive()
        return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0

    try:
        wait_for(lambda: steps() >= 2)
        first = server_of(psutil.Process(job.pid), model)
        [scheduler] = [process for process in first if "scheduler" in process.name()]
        scheduler.kill()
        killed_at = steps()
        wait_for(lambda: steps() >= killed_at + 3)
        second = server_of(psutil.Process(job.pid), model)
    finally:
        job.kill()
    assert first[0] != second[0] and len(second) >= 3
    wait_for(lambda: all_gone(first + second))
    metrics = read_metrics(run)
    assert largest_gap(metrics[:1]) < 1e-3
    # The policy hardly moves in a step, so samples from any other weights would show.
    assert all(step["policy/importance_weight"] == pytest.approx(1, abs=0.05) for step in metrics)
