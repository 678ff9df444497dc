"""Prints each group of benchmarks as Markdown table rows. Run nothing else meanwhile."""

import argparse
import os
import subprocess
import sys

from cluster.distributed.placement import CPU_ALLOCATOR

GROUPS = (
    "steps",
    "models",
    "front",
    "wavelets",
    "training",
    "commands",
    "sweeps",
    "evaluation",
    "prediction",
    "results",
    "loading",
    "handover",
    "latency",
    "scale",
    "sharding",
)
ON_REQUEST = ("accuracy", "gpu")  # hours on a CPU; 8 minutes of checks and tables for a CUDA host

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"by default {', '.join(GROUPS)}; or {', '.join(ON_REQUEST)}")
    for group in parser.parse_args().groups or GROUPS:
        # A process each, so that one's memory is not counted in the next, with the allocator that workers get.
        code = f"from benchmarks.{group} import main; main()"
        if status := subprocess.run([sys.executable, "-c", code], env=os.environ | CPU_ALLOCATOR).returncode:
            sys.exit(status)
