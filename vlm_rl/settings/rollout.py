"""The `rollout` section: the engine that samples."""

from dataclasses import dataclass

from vlm_rl.errors import refuse_any


@dataclass(slots=True)
class RolloutSettings:
    name: str = "embedded"
    kv_cache_mb: int | None = None  # None: a quarter of the GPU's memory, or 4 GB on a CPU
    cuda_graphs: bool = True
    max_staleness: int = 0  # 1: the next batch is sampled while this one trains

    def validate(self) -> None:
        refuse_any(
            (self.name != "embedded", f"rollout.name={self.name} is unknown: choose one of embedded"),
            (self.max_staleness not in (0, 1), "rollout.max_staleness takes 0, or 1 to overlap sampling and training"),
            (
                self.max_staleness > 0 and self.name == "embedded",
                "rollout.max_staleness=1 needs an engine with weights of its own: set rollout=sglang",
            ),
        )
