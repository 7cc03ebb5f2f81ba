"""What the tests' fork server does once, so that no rank or command that is forked from it has to."""

import gc
from contextlib import suppress
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tests.helpers import FAST_FAMILIES, PLAIN_FAMILIES
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.models.ops import native

LIBRARIES = ["pandas", "pytest", "peft", "torch._inductor.compile_fx"]  # bitsandbytes imports the last one
LIBRARIES += [f"transformers.models.{name}.modeling_{name}" for name in FAST_FAMILIES + PLAIN_FAMILIES]
OURS = ["vlm_rl.job.tasks", "vlm_rl.report.pages", "vlm_rl.backends.megatron"]

for name in LIBRARIES + OURS:
    with suppress(ImportError, UserError):  # an extra may be missing
        import_module(name)
native.library()
get_checkpoint_conversion_mapping("llava")  # it compiles the patterns of every model
compose([])
gc.freeze()
