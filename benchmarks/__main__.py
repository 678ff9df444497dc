"""Prints each group of benchmarks as Markdown table rows. Run nothing else meanwhile."""

import argparse
import os
import sys
from importlib import import_module

from cluster.placement import CPU_ALLOCATOR

GROUPS = ("steps", "layers", "evaluation", "loading", "scale", "sharding")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    if not CPU_ALLOCATOR.items() <= os.environ.items():  # what training workers get; read only at a process's start
        os.execve(sys.executable, sys.orig_argv, os.environ | CPU_ALLOCATOR)
    for group in parser.parse_args().groups or GROUPS:
        import_module(f"benchmarks.{group}").main()
