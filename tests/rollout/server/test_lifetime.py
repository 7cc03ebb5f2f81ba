"""Servers that a run starts are restarted when they die, and never outlive it."""

import json
import multiprocessing
import shutil
from functools import partial

import psutil
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import read_metrics
from tests.rollout.server.servers import all_gone, largest_gap, server_of, train_mixed, wait_for
from vlm_rl.errors import LastingFault
from vlm_rl.rollout.server.client import ServerClient
from vlm_rl.rollout.server.engine import ServerEngine


def test_a_killed_server_is_survived_and_a_lost_one_stops_at_a_checkpoint(launched, tiny, tmp_path, monkeypatch):
    model, generate, call = tiny("idefics3"), ServerEngine.generate, ServerClient.call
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

    monkeypatch.setattr(ServerEngine, "generate", with_kills)
    monkeypatch.setattr(ServerClient, "call", lambda *given, **more: paths.append(given[1]) or call(*given, **more))
    own = (*launched, "trainer.total_steps=5", "model.lora.rank=4")
    with pytest.raises(LastingFault, match=r"(?s)rollout.retries=0.*The end of .*server_0.log"):
        train_mixed(model, tmp_path, *own, "model.max_pixels=null")
    assert len(metrics := read_metrics(tmp_path)) == 3 and largest_gap(metrics) < 1e-3
    assert (tmp_path / "checkpoints" / "step_3").is_dir()
    sleeps = sum(path in ("release_memory_occupation", "sleep?level=1") for path in paths)
    assert sleeps == sum(path in ("resume_memory_occupation", "wake_up?tags=weights") for path in paths) == 3
    wait_for(lambda: all(map(all_gone, servers)))


def with_three_deepstack_levels(model, folder):
    """SGLang takes three for granted, as real models have."""
    config = json.loads((shutil.copytree(model, folder) / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [0, 1, 2]
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(stored := folder / "model.safetensors")
    third = {name.replace("list.1.", "list.2."): one.clone() for name, one in weights.items() if "list.1." in name}
    save_file(weights | third, stored, {"format": "pt"})
    return str(folder)


def test_a_worker_killed_while_it_runs_ahead_loses_nothing_and_no_server_outlives_a_killed_trainer(
    kind, launched, tiny, tmp_path
):
    experts = tiny("qwen3_vl_moe", moe_intermediate_size=64)  # on a CPU, vLLM pads any other size and cannot reload it
    model, run = with_three_deepstack_levels(experts, tmp_path / "model"), tmp_path / "run"
    worker_name, staleness = {"sglang": ("scheduler", 1), "vllm": ("EngineCor", 2)}[kind]
    own = f"rollout.max_staleness={staleness} trainer.total_steps=1000 optim.lr=1e-5 sampling.max_new_tokens=10"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vlm_rl.job.build"])
    job = context.Process(target=partial(train_mixed, model, run, *launched, *own.split()))
    job.start()

    def steps():
        assert job.is_alive()
        return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0

    try:
        wait_for(lambda: steps() >= 2)
        first = server_of(psutil.Process(job.pid), model)
        [worker] = [process for process in first if worker_name in process.name()]
        worker.kill()
        killed_at = steps()
        wait_for(lambda: steps() >= killed_at + 3 + staleness)
        second = server_of(psutil.Process(job.pid), model)
    finally:
        job.kill()
    assert first[0] != second[0] and len(second) >= 3
    wait_for(lambda: all_gone(first + second))
    metrics = read_metrics(run)
    assert largest_gap(metrics) < 1e-3
    # The policy hardly moves in a step, so samples from any other weights would show.
    assert all(step["policy/importance_weight"] == pytest.approx(1, abs=0.05) for step in metrics)
    for path in sorted((run / "episodes").glob("*.parquet"))[: len(metrics)]:
        episodes = pq.read_table(path).to_pylist()
        assert sorted(one["index"] for one in episodes if one["reward"] is not None) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
