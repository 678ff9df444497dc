"""Settings of a whole process. Commands and workers apply them; the Python functions leave their caller's alone."""

import atexit
import ctypes
import gc
import os
import platform
import sys

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h


def tune_gc() -> None:
    """The garbage collector would spend a second on torch's modules: during the imports, and again at exit."""
    gc.set_threshold(20_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Triton's bindings would then list all that was left as leaks, and have no switch for that."""
    gc.freeze()
    if "triton" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def tune_process() -> None:
    """For a command, before torch is imported. It does what `placement.CPU_ALLOCATOR` does for Ray's CPU workers."""
    tune_gc()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((M_MXFAST, 0), (M_TRIM_THRESHOLD, 2**31 - 1), (M_MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(setting, value)
