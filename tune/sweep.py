"""`pacfno sweep` as a file, for `ray job submit -- python tune/sweep.py`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Run as a file, Python puts this folder on the path where the project's root belongs.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from pacfno.cli import run

    run("sweep", sys.argv[1:])
