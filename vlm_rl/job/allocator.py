"""By default each large CPU tensor is mapped and zeroed anew, a small page at a time, which slows an update."""

import ctypes
import os
import platform
import resource
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def tune_allocator() -> None:
    """Keep freed memory, and, if torch is not imported yet, have it ask for huge pages."""
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 1 << 25)  # keeping larger blocks too fragments the heap
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def share_one_heap() -> None:
    """Otherwise each thread that decodes images keeps the most memory that it has ever held."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
