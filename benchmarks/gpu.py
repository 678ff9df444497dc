"""Checks and times the GPU path within a time budget. It needs no Ray and no network, and runs small on a CPU.

Most of the time goes to compiling, on CPU cores. So the checks run side by side, which also fills Inductor's cache,
and then each table has the machine to itself. For another budget: `python -m benchmarks.gpu --minutes 20`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import gpu_checks, gpu_tables
from benchmarks.timing import DEVICE, heading, row

ROOT = Path(__file__).resolve().parents[1]
MINUTES = 8
CHECKS_SHARE = 0.55  # of the budget
START_UP = 15  # seconds that are kept back for this process's own imports and exit
CORES_A_CHECK, BYTES_A_CHECK = 2, 9e9


class Jobs:
    """Python processes that are stopped at a deadline, so that neither a hang nor a crash costs the others."""

    def __init__(self) -> None:
        self.skipped: list[str] = []
        self.failed: dict[str, str] = {}  # name -> the end of its output
        self.interrupted = False

    def run(self, name: str, arguments: list[str], deadline: float) -> str:
        """What the job printed."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            status = None
            if self._has_time(deadline):
                environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
                command = [sys.executable, *arguments]
                process = subprocess.Popen(
                    command, cwd=ROOT, env=environment, stdout=out, stderr=errors, start_new_session=True
                )
                status = self._wait(process, deadline)
            out.seek(0)
            errors.seek(0)
            printed = out.read()
            if status is None:
                self.skipped.append(name)
            elif status:
                self.failed[name] = f"{printed[-2000:]}{errors.read()[-3000:]}"
        return printed

    def _has_time(self, deadline: float) -> bool:
        return time.monotonic() < deadline and not self.interrupted

    def _wait(self, process: subprocess.Popen[bytes], deadline: float) -> int | None:
        try:
            while process.poll() is None and self._has_time(deadline):
                time.sleep(0.1)
            return process.poll()
        finally:
            with suppress(ProcessLookupError):  # with the compilers and loader processes that it started
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def call(module: str, function: str, *arguments: str) -> list[str]:
    return ["-c", f"from benchmarks.{module} import {function}; {function}(*{arguments!r})"]


def cuda_tests() -> dict[str, list[str]]:
    """Without tests/conftest.py, which needs the development extras."""
    files = (file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text())
    pytest = ["-m", "pytest", "--noconftest", "-p", "tests.cuda_fixtures", "-q", "--tb=short", "-m", "cuda"]
    return {str(file.relative_to(ROOT)): [*pytest, str(file)] for file in files}


def checks_at_once() -> int:
    by_memory = torch.cuda.get_device_properties(DEVICE).total_memory // BYTES_A_CHECK if DEVICE.type == "cuda" else 1
    return max(1, min(gpu_tables.CORES // CORES_A_CHECK, int(by_memory)))


def check(jobs: Jobs, deadline: float) -> None:
    tests = cuda_tests()
    models = {name: call("gpu_checks", "check", name) for name in gpu_checks.MODELS}
    queue = {name: models[name] for name in gpu_checks.TIMED} | tests | models
    with ThreadPoolExecutor(checks_at_once()) as pool:
        try:
            printed = {name: pool.submit(jobs.run, name, arguments, deadline) for name, arguments in queue.items()}
            heading("CUDA tests", "Outcome")
            for name in tests:
                lines = printed[name].result().splitlines()
                row(name, "out of time" if name in jobs.skipped or not lines else lines[-1])
            heading(*gpu_checks.COLUMNS)
            for name in models:
                print(printed[name].result(), end="", flush=True)
        except KeyboardInterrupt:
            jobs.interrupted = True
            raise


def main(minutes: float = MINUTES) -> None:
    began, seconds, jobs = time.monotonic(), 60 * minutes - START_UP, Jobs()
    device = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "No GPU, so tiny models, not compiled"
    print(f"{device}; {gpu_tables.CORES} cores; torch {torch.__version__}; a budget of {minutes:g} minutes.")
    check(jobs, began + CHECKS_SHARE * seconds)
    with tempfile.TemporaryDirectory() as folder:
        for name, function in gpu_tables.TABLES.items():
            print(jobs.run(name, call("gpu_tables", function.__name__, folder), began + seconds), end="", flush=True)
    for name, output in jobs.failed.items():
        print(f"\n{name} failed:\n{output}")
    print(f"\nTook {time.monotonic() - began:.0f} s. Skipped for lack of time: {'; '.join(jobs.skipped) or 'nothing'}.")
    if jobs.failed:
        sys.exit(f"Failed: {'; '.join(jobs.failed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the time budget (default: %(default)s)")
    main(parser.parse_args().minutes)
