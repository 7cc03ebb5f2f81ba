"""What the tests' fork server does once, so that no rank or command that is forked from it has to."""

import gc
from contextlib import suppress
from importlib import import_module

from vlm_rl.models.ops import native

LIBRARIES = ["pandas", "pytest", "megatron.core"]
OURS = ["tests.helpers", "vlm_rl.job.tasks", "vlm_rl.report.pages"]

for name in LIBRARIES + OURS:
    with suppress(ImportError):
        import_module(name)
native.library()
gc.freeze()
