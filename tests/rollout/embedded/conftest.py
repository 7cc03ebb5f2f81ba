import pytest

from vlm_rl.rollout.embedded.graphs import Graphs


@pytest.fixture
def graphs_anywhere(monkeypatch, device):
    """On a CPU a graph's stand-in keeps the function that it first met, and the host looks as seldom as on a GPU."""

    def switch_on(engine):
        if device == "cpu":
            monkeypatch.setattr(Graphs, "_capture", lambda _, function, buffers: function)
            engine._graphs, engine._looks_each_token, engine._lasting_bytes = Graphs(), False, 1 << 30
        return engine

    return switch_on
