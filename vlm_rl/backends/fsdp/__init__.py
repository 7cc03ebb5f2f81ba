"""Training in one process, or across ranks with FSDP2."""

from vlm_rl.backends.fsdp.backend import FsdpBackend

__all__ = ["FsdpBackend"]
