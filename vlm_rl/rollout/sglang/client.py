"""SGLang's HTTP interface."""

from vlm_rl.rollout.server.client import ServerClient


class Client(ServerClient):
    title, ready_path = "SGLang", "ready"
    key_variable, key_flag = "SGLANG_ADMIN_API_KEY", "--admin-api-key"

    def weight_version(self) -> str:
        return self.call("model_info")["weight_version"]

    def abort_all(self) -> None:
        self.call("abort_request", {"abort_all": True})

    def flush(self) -> None:
        """Drop every cached prefix, once the server is idle."""
        self.call("flush_cache?timeout=60", {})
