"""glibc malloc settings for CPU training, which allocates and frees the same large tensors in every step."""

import ctypes
import os
import sys
from contextlib import suppress

MALLOC_CACHE_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
# Parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def restart_without_malloc_caches() -> None:
    """Re-execute this process with malloc's tcache and fastbins disabled. Call it before any other work.

    glibc reads `GLIBC_TUNABLES` only at startup. Aligning a tensor leaves a small free chunk on each side. While a
    cache holds those chunks, the freed block cannot hold another tensor of the same size, and the heap grows by 10%.
    """
    tunables = os.environ.get("GLIBC_TUNABLES")
    if tunables == MALLOC_CACHE_TUNABLES:
        del os.environ["GLIBC_TUNABLES"]  # tokenizer and compiler subprocesses are faster with the caches
    elif tunables is None and sys.platform == "linux" and not os.path.exists("/dev/nvidiactl"):
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"GLIBC_TUNABLES": MALLOC_CACHE_TUNABLES})


def disable_heap_trimming() -> None:
    """Keep glibc from returning freed tensors to the kernel, which would cause page faults in every step."""
    with suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)  # -1 disables trimming; a step can free over INT_MAX bytes
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


def limit_onednn_caches() -> None:
    """Shrink oneDNN's cache of 1,024 kernels, whose stale entries fragment the heap. Call it before any matmul."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # torch's cache in front of oneDNN's
