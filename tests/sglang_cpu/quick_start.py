"""Imported by every interpreter of this environment. Importing is nearly all that a tiny server's start costs."""

import gc
import multiprocessing
import sys

sys.dont_write_bytecode = False  # so only what is imported gets compiled, and only once
gc.set_threshold(200_000)
# SGLang spawns its two helper processes, which import everything again. Without CUDA they can be forked.
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *arguments, **keywords: None
