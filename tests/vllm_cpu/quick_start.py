"""Imported by every interpreter of this environment. Importing is nearly all that a tiny server's start costs."""

import gc
import multiprocessing
import sys

sys.dont_write_bytecode = False  # so only what is imported gets compiled, and only once
gc.set_threshold(200_000)
# vLLM spawns its engine and workers, which import everything again. Without CUDA they can be forked.
_get_context = multiprocessing.get_context
multiprocessing.get_context = lambda method=None: _get_context("fork")
