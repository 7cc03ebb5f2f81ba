"""Servers that a run starts are restarted when they die, and never outlive it."""

import psutil
import pytest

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
